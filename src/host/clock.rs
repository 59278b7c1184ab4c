//! Reads which clock source the kernel keeps time by, such as `tsc` or `hpet`.

use super::tree::Node;
use crate::name::Name;

pub fn source(root: &Node) -> Option<Name> {
    let text = root.at("sys/devices/system/clocksource/clocksource0/current_clocksource").text()?;
    text.split_whitespace().next().map(Name::new)
}
