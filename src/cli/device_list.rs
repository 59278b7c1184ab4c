//! The value of `-d`: one device, or where a command takes several, a list such as `mlx5_[0-3],mlx5_8`.

use crate::host::inventory::SOFT;
use crate::model::hostlist;
use crate::name::Name;
use clap::Arg;

/// More than a host has.
const MOST_DEVICES: usize = 256;

/// Names of devices, or of their interfaces. There is at least one, and none comes twice.
#[derive(Clone)]
pub struct DeviceList(pub Vec<Name>);

pub fn several(text: &str) -> Result<DeviceList, String> {
    let mut names = Vec::new();
    for word in hostlist::words(text) {
        for text in hostlist::expand(&word)? {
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
        _ => Ok(DeviceList(names)),
    }
}

pub fn one_name(text: &str) -> Result<Name, String> {
    match &several(text)?.0[..] {
        [name] => Ok(name.clone()),
        _ => Err("only one device can be named here; `check`, `ping`, `mesh`, `doctor`, `top` and \
                  `watch` take several in -d"
            .into()),
    }
}

pub fn one(text: &str) -> Result<DeviceList, String> {
    one_name(text).map(|name| DeviceList(vec![name]))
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
        let names = |text| several(text).map(|list| list.0.iter().map(Name::to_string).collect::<Vec<_>>());
        for text in ["a_1,a_2,b", "a_[1-2],b", " a_1, a_2 b,", "a_[1,2],b,a_1"] {
            assert_eq!(names(text).unwrap(), ["a_1", "a_2", "b"], "{text}");
        }
        for text in ["", ",", "mlx5_*", "a_[2-1]", "a_[1-", "a[0-999]", "soft,a", "a;b"] {
            assert!(names(text).is_err(), "{text}");
        }
        assert!(one("a,b").is_err() && one("a_[3]").is_ok());
    }
}
