//! The key that a server and its clients share: making one, and reading one from a file or the environment.
//! A key is always generated, never chosen like a password, so there is nothing to guess.

use crate::host::input::{self, Input};
use crate::model::secret::{KEY_PREFIX, KEY_VARIABLE};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

const MAX_FILE_BYTES: u64 = 64 << 10;

#[derive(Clone)]
pub struct Key([u8; 32]);

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("cannot read the key file {}: {}", .0.display(), .1)]
    Unreadable(PathBuf, io::Error),
    #[error(
        "others can read or change the key file {} (mode {:o}); run `chmod 600` on it, and replace the key \
         if anybody may have seen it",
        .0.display(), .1
    )]
    Exposed(PathBuf, u32),
    #[error("{0} does not hold one key as `rdmakit key` prints it: {KEY_PREFIX} and 64 hexadecimal digits")]
    Malformed(String),
}

impl Key {
    pub fn generate() -> io::Result<Self> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes)
            .map_err(|error| io::Error::other(format!("no random numbers: {error}")))?;
        Ok(Self(bytes))
    }

    /// The key in `file` if a file is given, and otherwise the environment's, if it has one.
    pub fn find(file: Option<&Path>) -> Result<Option<Self>, KeyError> {
        if let Some(path) = file {
            return Self::read(path).map(Some);
        }
        let text = std::env::var_os(KEY_VARIABLE).filter(|text| !text.is_empty());
        text.map(|text| text.to_string_lossy().parse().map_err(|()| KeyError::Malformed(KEY_VARIABLE.into())))
            .transpose()
    }

    fn read(path: &Path) -> Result<Self, KeyError> {
        let unreadable = |error| KeyError::Unreadable(path.into(), error);
        let file = Input::open(path).map_err(unreadable)?;
        let mode = file.metadata().map_err(unreadable)?.permissions().mode() & 0o777;
        if mode & 0o066 != 0 {
            return Err(KeyError::Exposed(path.into(), mode));
        }
        let mut text = input::text(file, MAX_FILE_BYTES).map_err(unreadable)?;
        // A key is ASCII, and pasting adds curly quotes and spaces that do not show.
        text.retain(|c| c.is_ascii());
        text.parse().map_err(|()| KeyError::Malformed(path.display().to_string()))
    }

    pub fn bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// The key as text. `Key` has neither `Display` nor `Debug`, so that it cannot reach a log by accident.
    pub fn reveal(&self) -> String {
        self.0.iter().fold(KEY_PREFIX.to_owned(), |text, byte| format!("{text}{byte:02x}"))
    }
}

impl FromStr for Key {
    type Err = ();

    /// Allows blank lines, `#` comments, quotes, and the form of an environment file.
    fn from_str(text: &str) -> Result<Self, ()> {
        let mut lines = text
            .split(['\n', '\r'])
            .filter_map(|line| line.split('#').next().map(str::trim))
            .filter(|line| !line.is_empty());
        let (Some(line), None) = (lines.next(), lines.next()) else { return Err(()) };
        let value = line
            .split_once('=')
            .filter(|(name, _)| name.trim().ends_with(KEY_VARIABLE))
            .map_or(line, |(_, value)| value);
        let value = value.trim().trim_matches(['"', '\'']).to_ascii_lowercase();
        let digits: Vec<u8> = value
            .strip_prefix(KEY_PREFIX)
            .ok_or(())?
            .chars()
            .map(|c| c.to_digit(16).map(|d| d as u8))
            .collect::<Option<_>>()
            .ok_or(())?;
        // A made-up key often uses few of the sixteen digits. A generated one lacks half of them about once
        // in 10^15 times.
        if digits.len() != 64 || (0..16).filter(|digit| digits.contains(digit)).count() <= 8 {
            return Err(());
        }
        Ok(Self(std::array::from_fn(|index| digits[2 * index] << 4 | digits[2 * index + 1])))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from_file(contents: &[u8], mode: u32) -> Result<String, KeyError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, contents).unwrap();
        std::fs::set_permissions(&file, PermissionsExt::from_mode(mode)).unwrap();
        Key::read(file.path()).map(|key| key.reveal())
    }

    #[test]
    fn a_key_file_as_any_editor_saves_it() {
        let key = Key::generate().unwrap().reveal();
        let utf16: Vec<u8> = format!("\u{feff}{key}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            key.clone(),
            format!("\u{feff}{key}\r\n"),
            format!("# rack 7\n\n  {key}  \n"),
            format!("export {KEY_VARIABLE}=\"{key}\"\n"),
        ];
        for contents in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            assert_eq!(from_file(&contents, 0o600).unwrap(), key);
        }
    }

    #[test]
    fn exposed_chosen_and_doubled_keys_are_refused() {
        let key = Key::generate().unwrap().reveal();
        assert!(matches!(from_file(key.as_bytes(), 0o640), Err(KeyError::Exposed(_, 0o640))));
        for text in [
            String::new(),
            "hunter2".into(),
            format!("{KEY_PREFIX}{}", "deadbeef".repeat(8)),
            format!("{key}\n{key}"),
            format!("{key}0"),
        ] {
            assert!(matches!(from_file(text.as_bytes(), 0o600), Err(KeyError::Malformed(_))), "{text}");
        }
    }
}
