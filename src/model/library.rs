//! The communication libraries whose choice of a path `--as` follows, and their settings.

use crate::name::Name;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

/// NCCL's settings that bear on the path, without their `NCCL_`.
const NCCL_SETTINGS: [&str; 13] = [
    "CONF_FILE",
    "NET",
    "IB_DISABLE",
    "IB_HCA",
    "IB_GID_INDEX",
    "IB_ADDR_FAMILY",
    "IB_ADDR_RANGE",
    "IB_ROCE_VERSION_NUM",
    "IB_PKEY",
    "IB_TC",
    "IB_SL",
    "IB_TIMEOUT",
    "IB_RETRY_CNT",
];
/// UCX's, without their `UCX_`.
const UCX_SETTINGS: [&str; 5] = ["CONFIG_DIR", "NET_DEVICES", "TLS", "IB_GID_INDEX", "IB_ROCE_SUBNETS"];
/// Those of UCX that each transport has under its own prefix, as in `UCX_RC_MLX5_SL`.
const UCX_TRANSPORT_SETTINGS: [&str; 5] = ["_TRAFFIC_CLASS", "_SL", "_PKEY", "_TIMEOUT", "_RETRY_COUNT"];
const UCX_TRANSPORTS: [&str; 9] =
    ["IB", "RC", "RC_MLX5", "RC_VERBS", "DC", "DC_MLX5", "UD", "UD_MLX5", "UD_VERBS"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Nccl,
    Ucx,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::Nccl, Self::Ucx];

    /// As `--as` takes it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Nccl => "nccl",
            Self::Ucx => "ucx",
        }
    }

    /// The newest version whose rules are known.
    fn newest(self) -> (u16, u16) {
        match self {
            Self::Nccl => (2, 30),
            Self::Ucx => (1, 22),
        }
    }

    /// Whether `name` is one of the settings that are read. No other variable is ever kept or shown.
    pub fn has_setting(self, name: &str) -> bool {
        let of_transport = |name: &str| {
            let mut transports = UCX_TRANSPORT_SETTINGS.iter().filter_map(|ending| name.strip_suffix(ending));
            transports.any(|transport| UCX_TRANSPORTS.contains(&transport))
        };
        match self {
            Self::Nccl => name.strip_prefix("NCCL_").is_some_and(|name| NCCL_SETTINGS.contains(&name)),
            Self::Ucx => {
                name.strip_prefix("UCX_").is_some_and(|n| UCX_SETTINGS.contains(&n) || of_transport(n))
            }
        }
    }

    /// The setting that says where the library's own file is.
    pub fn file_setting(self) -> &'static str {
        match self {
            Self::Nccl => "NCCL_CONF_FILE",
            Self::Ucx => "UCX_CONFIG_DIR",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Library {
    pub family: Family,
    /// The major and minor number. Without them, the newest version is assumed.
    pub version: Option<(u16, u16)>,
    pub patch: Option<u16>,
}

impl Library {
    pub fn newest(family: Family) -> Self {
        Self { family, version: None, patch: None }
    }

    pub fn version(self) -> (u16, u16) {
        self.version.unwrap_or(self.family.newest())
    }

    /// As `--as` takes it.
    pub fn argument(self) -> String {
        let version = self.version.map(|(major, minor)| format!("@{major}.{minor}"));
        format!("{}{}", self.family.word(), version.unwrap_or_default())
    }

    /// Whether this is at least the release with this minor number. Each library has had one major number.
    pub fn is_from(self, minor: u16) -> bool {
        self.version().1 >= minor
    }
}

impl FromStr for Library {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        let (word, version) = text.split_once('@').map_or((&*text, None), |(word, rest)| (word, Some(rest)));
        let family = Family::ALL.into_iter().find(|family| family.word() == word);
        let family = family.ok_or("expected nccl or ucx, or with a version as in nccl@2.21")?;
        let Some(version) = version else { return Ok(Self::newest(family)) };
        // NCCL prints its version as 2.21.5+cuda12.4, and tags it as v2.21.5-1.
        let numbers = version.trim_start_matches('v').split(['+', '-']).next().unwrap_or_default();
        let numbers: Option<Vec<u16>> = numbers.split('.').map(|number| number.parse().ok()).collect();
        let (newest_major, newest_minor) = family.newest();
        match numbers.as_deref() {
            Some(&[major, minor, ref patch @ ..]) if major == newest_major && patch.len() < 2 => {
                Ok(Self { family, version: Some((major, minor)), patch: patch.first().copied() })
            }
            _ => Err(format!("expected a version such as {word}@{newest_major}.{newest_minor}")),
        }
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = self.version();
        write!(f, "{} {major}.{minor}", self.family.word().to_uppercase())
    }
}

/// Variables by name.
pub type Environment = BTreeMap<String, String>;

/// What `--as` asks of each host: the library, and the settings that a launcher would pass on to the host.
/// They go before the host's own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobEnvironment {
    pub library: Library,
    pub variables: Environment,
}

/// One definition. It may come from a peer or a file, so it is quoted and never put in a fix.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub name: String,
    pub value: String,
    /// `FILE:LINE`, or `None` for the environment.
    pub file: Option<String>,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={} (in {})", self.name, self.value, self.file.as_deref().unwrap_or("the environment"))
    }
}

/// All that one host tells a library. `serve` sends this, so add only optional fields.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// The one definition of each setting that holds.
    pub defined: Vec<Setting>,
    /// Lines of files that are meant to define a setting, and that the library passes over.
    pub passed_over: Vec<Setting>,
    /// The class that the driver forces on a device and port.
    pub forced_classes: Vec<(Name, u8, u8)>,
}

impl Settings {
    /// Drops what no host has, so that a peer's answer cannot keep the rules busy.
    pub fn bounded(mut self) -> Self {
        self.defined.retain(|setting| setting.value.len() <= 16 << 10);
        self.defined.truncate(128);
        self.passed_over.truncate(16);
        self.forced_classes.truncate(1024);
        self
    }
    pub fn get(&self, name: &str) -> Option<&Setting> {
        self.defined.iter().find(|setting| setting.name == name)
    }

    pub fn forced_class(&self, device: &Name, port: u8) -> Option<u8> {
        self.forced_classes.iter().find(|row| (&row.0, row.1) == (device, port)).map(|row| row.2)
    }
}
