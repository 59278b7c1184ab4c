//! Reads the settings of NCCL and UCX as those libraries do: from a process's environment, and from files.

use super::tree::Node;
use crate::model::library::{Environment, Family, Library, Setting, Settings};
use crate::name::Name;
use std::io::{self, Read};
use std::path::Path;

const LONGEST_FILE: u64 = 1 << 20;
/// Above what the kernel lets a process start with, at the usual size of the stack.
const LONGEST_ENVIRONMENT: u64 = 16 << 20;
/// The keys by which a section of ucx.conf holds only on some machines.
const UCX_CONDITIONS: [&str; 3] = ["CPU vendor", "CPU model", "DMI product name"];

/// What a library would see in one process.
pub struct Surroundings {
    /// Only the libraries' settings, and the home directory in which they look for their files.
    environment: Environment,
    user: Option<String>,
    /// The top of the files that the process sees. A replayed snapshot has none.
    root: Option<Node>,
    working_directory: Option<Node>,
    is_own: bool,
}

fn relevant<'a>(variables: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Environment {
    let is_relevant =
        |name: &str| name == "HOME" || Family::ALL.iter().any(|family| family.has_setting(name));
    let kept = variables.filter_map(|(name, value)| {
        let name = str::from_utf8(name).ok().filter(|name| is_relevant(name))?;
        Some((name.to_owned(), String::from_utf8_lossy(value).into_owned()))
    });
    kept.collect()
}

impl Surroundings {
    /// This process's environment, with the files under `root`.
    pub fn own(root: Option<&Node>) -> Self {
        let variables: Vec<_> = std::env::vars_os().collect();
        let bytes = variables.iter().map(|(name, value)| (name.as_encoded_bytes(), value.as_encoded_bytes()));
        let live = root.filter(|root| root.is_this_machine());
        Self {
            environment: relevant(bytes),
            user: live.and_then(|root| super::process::status_in(&root.at("proc/self"), "Uid")),
            root: root.cloned(),
            working_directory: live.map(|root| root.at("proc/self/cwd")),
            is_own: true,
        }
    }

    pub fn here() -> Self {
        Self::own(Some(&Node::this_machine()))
    }

    /// Those of the process whose directory in `root`'s /proc is `process`. It may be in a container. The
    /// error is `InvalidData` if it has overwritten its environment, as a process does to change its title.
    pub fn of_process(root: &Node, process: &Node) -> io::Result<Self> {
        let (environ, mut bytes) = (process.at("environ"), Vec::new());
        if root.is_this_machine() {
            std::fs::File::open(environ.path())?.take(LONGEST_ENVIRONMENT).read_to_end(&mut bytes)?;
        } else {
            bytes = environ.bytes(LONGEST_ENVIRONMENT).ok_or(io::ErrorKind::NotFound)?;
        }
        if !bytes.is_empty() && !bytes.contains(&b'=') {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let variables = bytes.split(|&byte| byte == 0).filter_map(|variable| {
            let equals = variable.iter().position(|&byte| byte == b'=')?;
            Some((&variable[..equals], &variable[equals + 1..]))
        });
        Ok(Self {
            environment: relevant(variables),
            user: super::process::status_in(process, "Uid"),
            root: Some(Some(process.at("root")).filter(Node::exists).unwrap_or_else(|| root.clone())),
            working_directory: Some(process.at("cwd")),
            is_own: false,
        })
    }

    pub fn is_of_other_process(&self) -> bool {
        !self.is_own
    }

    pub fn has_files(&self) -> bool {
        self.root.is_some()
    }

    /// The variables of the environment that are settings of `family`.
    pub fn variables(&self, family: Family) -> Environment {
        self.environment.clone().into_iter().filter(|(name, _)| family.has_setting(name)).collect()
    }

    /// Lets `variables` go before the process's own.
    pub fn with(mut self, variables: &Environment) -> Self {
        let passed_on = variables.iter().filter(|(name, _)| Family::ALL.iter().any(|f| f.has_setting(name)));
        self.environment.extend(passed_on.map(|(name, value)| (name.clone(), value.clone())));
        self
    }

    pub fn settings(&self, library: Library) -> Settings {
        let defined = self.variables(library.family).into_iter();
        let defined = defined.map(|(name, value)| Setting { name, value, file: None }).collect();
        let mut settings =
            Settings { defined, passed_over: Vec::new(), forced_classes: self.forced_classes() };
        for path in self.files(library) {
            let text = self.read(&path).unwrap_or_default();
            let lines = match library.family {
                Family::Nccl => nccl_lines(&text, library),
                Family::Ucx => ucx_lines(&text),
            };
            for (number, name, value) in lines {
                // A file in UTF-16 has a zero beside each letter, and a byte-order mark that is no UTF-8.
                let narrow = |text: &str| text.replace(['\0', '\u{fffd}'], "");
                let setting = Setting {
                    name: narrow(name),
                    value: narrow(value),
                    file: Some(format!("{path}:{number}")),
                };
                let words = setting.name.rsplit([' ', '\t', '\u{feff}']).filter(|word| !word.is_empty());
                let is_comment = setting.name.trim_start().starts_with(['#', ';']);
                let meant = words.take(usize::from(!is_comment)).collect::<String>();
                if library.family.has_setting(name) && settings.get(name).is_none() {
                    settings.defined.push(setting);
                } else if name != meant && library.family.has_setting(&meant) {
                    settings.passed_over.push(setting);
                }
            }
        }
        settings.bounded()
    }

    /// The library's files. A definition in an earlier one wins.
    fn files(&self, library: Library) -> Vec<String> {
        let variable = |name| self.environment.get(name).filter(|value| !value.is_empty()).cloned();
        let named = variable(library.family.file_setting());
        match library.family {
            Family::Nccl => {
                let home = self.home_in_passwd().filter(|_| !library.is_from(30)).or(variable("HOME"));
                let own = named.filter(|_| library.is_from(23)).or(home.map(|home| home + "/.nccl.conf"));
                own.into_iter().chain(["/etc/nccl.conf".into()]).collect()
            }
            Family::Ucx if library.is_from(12) => {
                let folders = [Some(".".into()), named, variable("HOME"), Some("/etc/ucx".into())];
                folders.into_iter().flatten().map(|folder| folder + "/ucx.conf").collect()
            }
            Family::Ucx => Vec::new(),
        }
    }

    fn home_in_passwd(&self) -> Option<String> {
        self.read("/etc/passwd")?.lines().find_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
            [_, _, user, _, _, home, _] if Some(user) == self.user.as_deref() => Some(home.to_owned()),
            _ => None,
        })
    }

    fn read(&self, path: &str) -> Option<String> {
        let (root, path) = (self.root.as_ref()?, Path::new(path));
        let file = match path.strip_prefix(root.path()).or_else(|_| path.strip_prefix("/")) {
            Ok(below_root) => root.at(below_root),
            Err(_) => self.working_directory.as_ref()?.at(path),
        };
        Some(String::from_utf8_lossy(&file.bytes(LONGEST_FILE)?).into_owned())
    }

    /// NVIDIA's driver can put every queue pair of a port in one class.
    fn forced_classes(&self) -> Vec<(Name, u8, u8)> {
        let devices = self.root.iter().flat_map(|root| root.at("sys/class/infiniband").children());
        let of_device = |device: Node| {
            device.at("tc").children().into_iter().filter_map(move |port| {
                let class =
                    port.at("traffic_class").first_line()?.strip_prefix("Global tclass=")?.parse().ok()?;
                Some((Name::new(device.name()), port.name().parse().ok()?, class))
            })
        };
        devices.flat_map(of_device).collect()
    }
}

/// The number, name and value of each line, the one that wins first. NCCL strips nothing from either part.
fn nccl_lines(text: &str, library: Library) -> Vec<(usize, &str, &str)> {
    let lines = (1..).zip(text.split('\n')).filter(|(_, line)| !line.trim_start().starts_with('#'));
    let definitions = lines.filter_map(|(number, line)| {
        let (name, value) = line.split_once('=')?;
        Some((number, name, value.strip_suffix('\r').filter(|_| library.is_from(30)).unwrap_or(value)))
    });
    definitions.collect()
}

/// The same for UCX, whose files are in the INI format. A section that holds only on some machines is left
/// out.
fn ucx_lines(text: &str) -> Vec<(usize, &str, &str)> {
    let (mut definitions, mut is_conditional) = (Vec::new(), false);
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim)) {
        is_conditional &= !line.starts_with('[');
        let Some((name, value)) = line.split_once(['=', ':']).filter(|_| !line.starts_with(['#', ';']))
        else {
            continue;
        };
        is_conditional |= UCX_CONDITIONS.contains(&name.trim());
        let value = value.split(" ;").next().unwrap_or_default().trim();
        definitions.extend((!is_conditional).then_some((number, name.trim(), value)));
    }
    definitions.reverse();
    definitions
}
