//! A table of the adapter families that Linux supports: their PCI drivers, RDMA modules and providers.

use super::{Device, DeviceKind};

pub struct DriverFamily {
    /// The drivers that bind to the PCI function.
    pub pci_drivers: &'static [&'static str],
    /// The module that makes the RDMA device.
    pub module: &'static str,
    /// libibverbs' name for the provider.
    pub provider: &'static str,
}

const fn family(
    pci_drivers: &'static [&'static str],
    module: &'static str,
    provider: &'static str,
) -> DriverFamily {
    DriverFamily { pci_drivers, module, provider }
}

pub(super) const FAMILIES: &[DriverFamily] = &[
    family(&["mlx5_core"], "mlx5_ib", "mlx5"),
    family(&["mlx4_core"], "mlx4_ib", "mlx4"),
    family(&["ice", "i40e", "idpf"], "irdma", "irdma"),
    family(&["bnxt_en"], "bnxt_re", "bnxt_re"),
    family(&["ionic"], "ionic_rdma", "ionic"),
    family(&["qede"], "qedr", "qedr"),
    family(&["cxgb4"], "iw_cxgb4", "cxgb4"),
    family(&["hns3"], "hns_roce_hw_v2", "hns"),
    family(&["hfi1"], "hfi1", "hfi1verbs"),
    family(&["ib_qib"], "ib_qib", "ipathverbs"),
    family(&["efa"], "efa", "efa"),
    family(&["erdma"], "erdma", "erdma"),
    family(&["mana"], "mana_ib", "mana"),
    family(&[], "rdma_rxe", "rxe"),
    family(&[], "siw", "siw"),
];

impl DriverFamily {
    pub fn of_driver(driver: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|family| family.pci_drivers.contains(&driver))
    }

    pub fn of(device: &Device) -> Option<&'static Self> {
        if device.kind == DeviceKind::Kernel {
            let provider = if device.iwarp { "siw" } else { "rxe" };
            return FAMILIES.iter().find(|family| family.provider == provider);
        }
        let driver = device.function.as_ref().and_then(|function| function.driver.as_ref());
        let by_name = || FAMILIES.iter().find(|family| device.name.as_str().starts_with(family.provider));
        driver.map_or_else(by_name, |driver| Self::of_driver(driver.as_str()))
    }
}
