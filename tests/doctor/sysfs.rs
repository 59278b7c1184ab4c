//! Builds trees in sysfs' own layout. The benchmarks use it too.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

pub struct Tree(pub tempfile::TempDir);

impl Tree {
    pub fn empty() -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        tree.set("proc/sys/kernel", &[("hostname", "node1"), ("osrelease", "6.8.0")]);
        tree.set("sys/class/net/lo", &[("mtu", "65536")]);
        tree
    }

    /// A healthy 100 Gb/s port, mlx5_0 on eth0 with 10.0.0.1.
    pub fn roce() -> Self {
        let tree = Self::empty();
        tree.add_roce(0, "10.0.0.1");
        tree
    }

    pub fn infiniband(count: u8) -> Self {
        let tree = Self::empty();
        for n in 0..count {
            let port = tree.add_device(n, "InfiniBand");
            tree.set(
                &port,
                &[("lid", "0x1a"), ("sm_lid", "0x1"), ("gids/0", "fe80:0000:0000:0000:0002:c903:0000:0001")],
            );
        }
        tree
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub fn write(&self, path: &str, bytes: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), bytes).unwrap();
        self
    }

    pub fn set(&self, directory: &str, files: &[(&str, &str)]) -> &Self {
        for (name, text) in files {
            self.write(&format!("{directory}/{name}"), format!("{text}\n"));
        }
        self
    }

    pub fn link(&self, path: &str, target: impl AsRef<Path>) -> &Self {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        let _ = fs::remove_file(self.path(path));
        std::os::unix::fs::symlink(self.0.path().join(target), self.path(path)).unwrap();
        self
    }

    pub fn remove(&self, path: &str) -> &Self {
        fs::remove_file(self.path(path)).or_else(|_| fs::remove_dir_all(self.path(path))).unwrap();
        self
    }

    pub fn pcie(&self, function: &str, which: &str, lanes: &str, speed: &str) -> &Self {
        self.set(
            function,
            &[
                (&format!("{which}_link_width"), lanes),
                (&format!("{which}_link_speed"), &format!("{speed} GT/s PCIe")),
            ],
        )
    }

    pub fn add_function(&self, path: &str, class: &str, vendor: &str) -> &Self {
        self.set(path, &[("class", class), ("vendor", vendor), ("numa_node", "0"), ("local_cpulist", "0-7")]);
        self.pcie(path, "current", "16", "16.0").pcie(path, "max", "16", "16.0");
        self.link(&format!("sys/bus/pci/devices/{}", path.rsplit('/').next().unwrap()), path)
    }

    /// mlx5_N, on a card of its own under a root port of its own. Returns its port.
    pub fn add_device(&self, n: u8, link_layer: &str) -> String {
        let bridge = format!("sys/devices/pci0000:00/0000:00:{:02x}.0", n + 1);
        let card = format!("{bridge}/0000:{:02x}:00.0", n + 1);
        self.add_function(&bridge, "0x060400", "0x8086");
        self.add_device_at(&card, n, link_layer)
    }

    pub fn add_device_at(&self, card: &str, n: u8, link_layer: &str) -> String {
        let (device, guid) = (format!("{card}/infiniband/mlx5_{n}"), format!("0002:c903:0000:01{n:02x}"));
        self.add_function(card, "0x020000", "0x15b3")
            .link(&format!("{card}/driver"), "sys/bus/pci/drivers/mlx5_core");
        self.set(
            &device,
            &[
                ("board_id", "MT_0000000359"),
                ("fw_ver", "22.39.1002"),
                ("node_guid", &guid),
                ("sys_image_guid", &guid),
            ],
        );
        self.link(&format!("{device}/device"), card).link(&format!("sys/class/infiniband/mlx5_{n}"), &device);
        self.set(
            &format!("sys/class/infiniband_verbs/uverbs{n}"),
            &[("ibdev", &format!("mlx5_{n}")), ("abi_version", "1")],
        );
        let port = format!("{device}/ports/1");
        self.set(
            &port,
            &[
                ("state", "4: ACTIVE"),
                ("phys_state", "5: LinkUp"),
                ("rate", "100 Gb/sec (4X EDR)"),
                ("link_layer", link_layer),
            ],
        );
        port
    }

    pub fn add_roce(&self, n: u8, address: &str) -> String {
        let (port, netdev) = (self.add_device(n, "Ethernet"), format!("eth{n}"));
        self.add_netdev(&netdev, "9000").gids(&port, &netdev, &["fe80::1", address]);
        self.link(
            &format!("sys/class/net/{netdev}/device"),
            format!("sys/bus/pci/devices/0000:{:02x}:00.0", n + 1),
        );
        self.route(&netdev, &format!("{}.0", address.rsplit_once('.').unwrap().0), 24, "0.0.0.0");
        port
    }

    pub fn add_netdev(&self, name: &str, mtu: &str) -> &Self {
        self.set(
            &format!("sys/class/net/{name}"),
            &[("mtu", mtu), ("flags", "0x1003"), ("carrier", "1"), ("speed", "100000")],
        )
    }

    /// Each address as RoCE v1 and then v2, in a table of eight.
    pub fn gids(&self, port: &str, netdev: &str, addresses: &[&str]) -> &Self {
        for index in 0..8 {
            let gid = match addresses.get(index / 2).map(|address| address.parse().unwrap()) {
                Some(IpAddr::V4(v4)) => v4.to_ipv6_mapped(),
                Some(IpAddr::V6(v6)) => v6,
                None => 0.into(),
            };
            self.write(
                &format!("{port}/gids/{index}"),
                gid.segments().map(|part| format!("{part:04x}")).join(":"),
            );
            for (attribute, value) in [("types", ["IB/RoCE v1", "RoCE v2"][index % 2]), ("ndevs", netdev)] {
                self.write(
                    &format!("{port}/gid_attrs/{attribute}/{index}"),
                    if gid.is_unspecified() { "" } else { value },
                );
            }
        }
        self
    }

    pub fn route(&self, netdev: &str, network: &str, prefix_len: u32, gateway: &str) -> &Self {
        let mask = Ipv4Addr::from_bits(u32::MAX.checked_shl(32 - prefix_len).unwrap_or(0));
        let [network, gateway, mask] = [network.parse().unwrap(), gateway.parse().unwrap(), mask]
            .map(|ip| u32::from_ne_bytes(ip.octets()));
        let heading = "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\tMTU\tWindow\tIRTT\n";
        let table = fs::read_to_string(self.path("proc/net/route")).unwrap_or(heading.into());
        self.write(
            "proc/net/route",
            format!("{table}{netdev}\t{network:08X}\t{gateway:08X}\t0001\t0\t0\t0\t{mask:08X}\t0\t0\t0\n"),
        )
    }

    /// A name may be followed by its taint, as in `ib_core (OE)`.
    pub fn modules(&self, names: &[&str]) -> &Self {
        let line = |name: &&str| {
            let (name, taint) = name.split_once(' ').unwrap_or((name, ""));
            format!("{name} 4096 0 - Live 0x0000000000000000 {taint}\n")
        };
        self.write("proc/modules", names.iter().map(line).collect::<String>())
    }
}
