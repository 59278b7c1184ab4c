//! A test in which a C compiler compares the test adapter's structs and constants with the real header.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::Command;

/// A struct's name and size, and each member's name, offset and size.
pub(super) type Layout = (&'static str, usize, &'static [(&'static str, usize, usize)]);

/// EFA's header, which includes `verbs.h`.
const HEADER: &str = "/usr/include/infiniband/efadv.h";
/// rdma-core's releases add members to the end of these structs, so the adapter's may be shorter.
const GROWING: [&str; 6] =
    ["efadv_device_attr", "efadv_qp_init_attr", "ibv_port_attr", "ibv_device_attr_ex", "ibv_qp_ex", "ibv_dm"];

fn claims() -> Vec<String> {
    // EFA's writes came with rdma-core 46.
    let header = std::fs::read_to_string(HEADER).unwrap();
    let known =
        super::constants::ALL.iter().filter(|(name, _)| !name.starts_with("EFADV") || header.contains(name));
    let constants = known.map(|(name, value)| format!("{name} == {value}"));
    let mut claims: Vec<_> = constants.collect();
    for &(name, size, members) in [super::device::LAYOUTS, super::queues::LAYOUTS].concat().iter() {
        let c = format!("{} {name}", if name == "ibv_gid" { "union" } else { "struct" });
        // `verbs_context` grows at its start, so its members are found from its end.
        let from_end = name == "verbs_context";
        let relation = if from_end || GROWING.contains(&name) { ">=" } else { "==" };
        claims.push(format!("sizeof({c}) {relation} {size}"));
        for &(member, offset, len) in members.iter().filter(|(member, ..)| !member.starts_with('_')) {
            let member = member.replace("__", ".");
            claims.push(format!("sizeof((({c} *)0)->{member}) == {len}"));
            claims.push(if from_end {
                format!("sizeof({c}) - offsetof({c}, {member}) == {}", size - offset)
            } else {
                format!("offsetof({c}, {member}) == {offset}")
            });
        }
    }
    claims
}

#[test]
fn the_abi_is_the_headers() {
    if !std::path::Path::new(HEADER).exists() || Command::new("cc").arg("--version").output().is_err() {
        assert!(std::env::var_os("RDMAKIT_NO_SKIP").is_none(), "needs cc and {HEADER}");
        // Written directly to standard error, since the test harness would hide `eprintln!`.
        writeln!(std::io::stderr(), "SKIPPED: the test adapter's ABI check needs cc and {HEADER}").unwrap();
        return;
    }
    let mut source = format!("#include <{HEADER}>\n");
    claims().iter().for_each(|claim| writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap());
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let compiled = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().unwrap();
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
}
