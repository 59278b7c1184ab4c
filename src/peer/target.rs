//! The HOST argument.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

/// `[USER@]HOST[:PORT]`. No part can be taken for an option, or mean anything to a shell.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub user: Option<String>,
    pub host: String,
    pub port: Option<u16>,
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = |why: &str| format!("`{}` is not a host: {why}", text.escape_debug());
        let (user, rest) =
            text.trim().rsplit_once('@').map_or((None, text.trim()), |(user, rest)| (Some(user), rest));
        let (host, port) = if let Some(bracketed) = rest.strip_prefix('[') {
            match bracketed.split_once(']').ok_or_else(|| wrong("the bracket is not closed"))? {
                (host, "") => (host, None),
                (host, after) => (host, Some(after.strip_prefix(':').unwrap_or("?"))),
            }
        } else {
            // Two colons or more make a bare IPv6 address.
            rest.split_once(':')
                .filter(|(_, port)| !port.contains(':'))
                .map_or((rest, None), |(host, port)| (host, Some(port)))
        };
        let plain = |part: &str, extra: &str| {
            !part.is_empty()
                && !part.starts_with('-')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || extra.contains(c))
        };
        let is_ipv6 = host.split('%').next().is_some_and(|address| address.parse::<Ipv6Addr>().is_ok());
        if !plain(host, if is_ipv6 { "._-:%" } else { "._-" }) || !user.is_none_or(|user| plain(user, "._-@"))
        {
            return Err(wrong("expected a name or an IP address"));
        }
        let port = port.map(|port| {
            port.parse()
                .ok()
                .filter(|&port| port > 0)
                .ok_or_else(|| wrong("the port must be from 1 to 65535"))
        });
        Ok(Self { user: user.map(Into::into), host: host.into(), port: port.transpose()? })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.user {
            Some(user) => write!(f, "{user}@{}", self.host),
            None => f.write_str(&self.host),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_with_and_without_brackets_and_ports() {
        for (text, shown, port) in [
            ("node2", "node2", None),
            ("10.0.0.2:99", "10.0.0.2", Some(99)),
            ("::1", "::1", None),
            ("[::1]", "::1", None),
            ("root@[fe80::1%eth0]:22", "root@fe80::1%eth0", Some(22)),
        ] {
            let target: Target = text.parse().unwrap();
            assert_eq!((target.to_string().as_str(), target.port), (shown, port));
        }
    }

    #[test]
    fn nothing_that_ssh_or_a_shell_would_act_on() {
        for text in [
            "",
            "-oProxyCommand=x",
            "-l@node",
            "a@-b",
            "[-x]",
            "a b",
            "a;b",
            "$(x)",
            "a%h",
            "a:0",
            "a:x",
            "[::1",
            "[::1]x",
            "a:b:c",
        ] {
            assert!(text.parse::<Target>().is_err(), "{text}");
        }
    }
}
