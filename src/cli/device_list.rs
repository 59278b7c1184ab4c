//! The value of `-d`: one device, or where a command takes several, a list such as `mlx5_[0-3],mlx5_8`.

use crate::host::inventory::SOFT;
use crate::model::hostlist;
use crate::name::Name;
use clap::Arg;

/// More than a host has.
const MOST_DEVICES: usize = 256;

#[derive(Clone)]
pub struct DeviceList {
    /// Names of devices, or of their interfaces or addresses. There is at least one, and none comes twice.
    pub names: Vec<Name>,
    /// The port, if every name came with that one.
    pub port: Option<u8>,
}

/// Splits `mlx5_0/1`, as this program writes a port, and `mlx5_0:1`, as NCCL and UCX do.
fn without_port(word: &str) -> (&str, Option<u8>) {
    let split = word.split_once(['/', ':']).filter(|_| word.parse::<std::net::Ipv6Addr>().is_err());
    let split = split.and_then(|(name, port)| Some((name, port.parse().ok().filter(|&port| port > 0)?)));
    split.map_or((word, None), |(name, port)| (name, Some(port)))
}

pub fn several(text: &str) -> Result<DeviceList, String> {
    let (mut names, mut ports) = (Vec::new(), Vec::new());
    for word in hostlist::words(text) {
        let (word, port) = without_port(&word);
        ports.extend((!ports.contains(&port)).then_some(port));
        for text in hostlist::expand(word)? {
            let name = Name::new(&text);
            if name.as_str() != text {
                return Err("expected a device or an interface, such as mlx5_0; several are written \
                            mlx5_0,mlx5_1 or 'mlx5_[0-7]'"
                    .into());
            } else if names.len() == MOST_DEVICES {
                return Err(format!("at most {MOST_DEVICES} devices can be named"));
            }
            names.extend((!names.contains(&name)).then_some(name));
        }
    }
    match &names[..] {
        [] => Err("expected a device or an interface, such as mlx5_0".into()),
        [_, _, ..] if names.iter().any(|name| name.as_str() == SOFT) => {
            Err("soft cannot be named beside other devices".into())
        }
        _ if ports.len() > 1 => Err("give all the devices the same port number, or none".into()),
        _ => Ok(DeviceList { names, port: ports[0] }),
    }
}

pub fn one(text: &str) -> Result<DeviceList, String> {
    match several(text)? {
        list if list.names.len() == 1 => Ok(list),
        _ => Err("only one device can be named here; `check`, `ping`, `mesh`, `doctor`, `top` and \
                  `watch` take several in -d"
            .into()),
    }
}

/// Lets a command's `-d` name several devices.
pub fn take_several(device: Arg) -> Arg {
    device.value_parser(several).help(
        "The RDMA devices or their interfaces, as mlx5_0,mlx5_1 or 'mlx5_[0-7]'; or `soft` for the built-in \
         one [default: all]",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_as_people_type_them() {
        let names = |text| several(text).map(|list| Vec::from_iter(list.names.iter().map(Name::to_string)));
        for text in
            ["a_1,a_2,b", "a_1:1,a_2:1,b:1", "a_[1-2]/2,b/2", "a_[1-2],b", " a_1, a_2 b,", "a_[1,2],b,a_1"]
        {
            assert_eq!(names(text).unwrap(), ["a_1", "a_2", "b"], "{text}");
        }
        for text in ["", ",", "mlx5_*", "a_[2-1]", "a_[1-", "a[0-999]", "soft,a", "a;b", "a:1,b:2", "a/0"] {
            assert!(names(text).is_err(), "{text}");
        }
        assert!(one("a,b").is_err() && one("a_[3]").is_ok());
        let ports = ["a:2", "a/1", "a", "fd00::1"].map(|text| one(text).unwrap().port);
        assert_eq!(ports, [Some(2), Some(1), None, None]);
    }
}
