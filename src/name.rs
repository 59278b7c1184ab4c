//! Names of hosts, devices and interfaces, made safe to print and to put in a command that a user may paste.

use serde::{Deserialize, Serialize};
use std::fmt;

/// A name in which `_` has replaced whatever a shell or a terminal could act on, also when it is
/// deserialised from a peer or a file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "String")]
pub struct Name(String);

impl Name {
    pub fn new(text: &str) -> Self {
        let safe = |(index, c): (usize, char)| {
            if c.is_ascii_alphanumeric() || index > 0 && "._:-".contains(c) { c } else { '_' }
        };
        let name: String = text.chars().take(255).enumerate().map(safe).collect();
        Self(if name.is_empty() { "_".into() } else { name })
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        Self::new(&text)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_from_outside_cannot_carry_a_command_or_an_option() {
        let parsed: Name = serde_json::from_str(r#""-x; rm $(y)\u001b[0m""#).unwrap();
        assert_eq!(parsed.as_str(), "_x__rm___y___0m");
        assert_eq!(Name::new("eth0.100").as_str(), "eth0.100");
    }
}
