//! Recognises the ConnectX functions that only manage the NVSwitches of an HGX B200 or B300 board. They are
//! active InfiniBand ports that lead to no other host.

use super::pci;
use crate::host::tree::Node;

const CONNECTX_7: u16 = 0x1021;

/// Whether the device at `entry` of /sys/class/infiniband is one of the four functions of such a bridge.
///
/// The product data of two of the four says so, but only root may read it. Without it, the shape has to
/// tell: no ConnectX-7 that is sold as an adapter has four InfiniBand functions.
pub(super) fn is_management_function(root: &Node, entry: &Node) -> bool {
    let Some(functions) = four_infiniband_functions(entry) else { return false };
    let mut data_read = false;
    for data in functions.iter().filter_map(|function| function.at("vpd").bytes(1024)) {
        if data.windows(6).any(|word| word == b"SW_MNG") {
            return true;
        }
        data_read |= !data.is_empty();
    }
    let card_guid = |function: &Node| device_of(function)?.at("sys_image_guid").text();
    let same_card = |function: &Node| {
        function.at("device").hex() == Some(CONNECTX_7) && card_guid(function) == card_guid(&functions[0])
    };
    !data_read && functions.iter().all(same_card) && pci::has_nvidia_gpu(root)
}

/// Functions 0 to 3 of the device's PCI slot, if all are physical functions with an InfiniBand port.
fn four_infiniband_functions(entry: &Node) -> Option<[Node; 4]> {
    let own = entry.at("device").ancestry().into_iter().next()?;
    let (slot, _) = own.name().rsplit_once('.')?;
    let functions = [0, 1, 2, 3].map(|number| own.at(format!("../{slot}.{number}")));
    let qualifies = |function: &Node| {
        let link_layer = device_of(function).and_then(|device| device.at("ports/1/link_layer").text());
        link_layer.as_deref() == Some("InfiniBand") && !function.at("physfn").exists()
    };
    // The last function is looked at first, since ordinary cards lack it.
    functions.iter().rev().all(qualifies).then_some(functions)
}

fn device_of(function: &Node) -> Option<Node> {
    function.at("infiniband").children().into_iter().next()
}
