//! Parses the hosts and addresses that users give as arguments.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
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
        super::secret::refuse_key("the host", text)?;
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
        if host.contains(['[', ',']) {
            return Err(wrong("this command takes one; `rdmakit mesh` tests a list"));
        } else if !plain(host, if is_ipv6 { "._-:%" } else { "._-" })
            || !user.is_none_or(|user| plain(user, "._-@"))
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

/// An IP address with or without brackets and a port, which may be 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpAndPort {
    pub ip: IpAddr,
    pub port: Option<u16>,
}

impl FromStr for IpAndPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ip = |text: &str| {
            let bracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
            bracketed.unwrap_or(text).parse().ok()
        };
        let with_port = || {
            let (address, port) = text.trim().rsplit_once(':')?;
            let ip = ip(address).filter(|ip: &IpAddr| ip.is_ipv4() || address.ends_with(']'))?;
            Some(Self { ip, port: Some(port.parse().ok()?) })
        };
        let parsed = ip(text.trim()).map(|ip| Self { ip, port: None }).or_else(with_port);
        parsed.ok_or("expected an IP address, such as 10.0.0.2, fd00::2 or [fd00::2]:18520")
    }
}

impl IpAndPort {
    /// Where to listen, from `--bind` and `-p`.
    pub fn with_port(bind: Option<Self>, flag: Option<u16>) -> Result<(Option<IpAddr>, Option<u16>), String> {
        match (bind.and_then(|bind| bind.port), flag) {
            (Some(named), Some(flag)) if named != flag => {
                Err(format!("--bind names port {named}, and -p names {flag}"))
            }
            (named, flag) => Ok((bind.map(|bind| bind.ip), named.or(flag))),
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
    fn addresses_with_and_without_brackets_and_ports() {
        for (text, ip, port) in [
            ("10.0.0.2", "10.0.0.2", None),
            ("[10.0.0.2]:0", "10.0.0.2", Some(0)),
            (" 10.0.0.2:99", "10.0.0.2", Some(99)),
            ("::1:99", "::1:99", None),
            ("[::1]", "::1", None),
            ("[::1]:99", "::1", Some(99)),
        ] {
            assert_eq!(text.parse(), Ok(IpAndPort { ip: ip.parse().unwrap(), port }));
        }
        for text in ["", "node2", "[::1", "[[::1]]", "::1:99999", "10.0.0.2:", "10.0.0.2:65536"] {
            assert!(text.parse::<IpAndPort>().is_err(), "{text}");
        }
        assert!(IpAndPort::with_port("[::1]:1".parse().ok(), Some(2)).is_err());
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
