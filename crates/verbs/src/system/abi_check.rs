//! A test in which a C compiler compares the sizes, offsets and constants of `abi.rs` with the real headers.

use super::abi;
use crate::{CompletionKind, Mtu, Status};
use std::fmt::Write;
use std::io::Write as _;
use std::mem::offset_of;
use std::process::Command;

pub(super) struct Layout {
    pub(super) name: &'static str,
    pub(super) size: usize,
    pub(super) fields: &'static [Field],
}

pub(super) struct Field {
    /// The field's name in Rust, then the C member's if that differs.
    pub(super) names: &'static [&'static str],
    pub(super) offset: usize,
    pub(super) size: usize,
}

const HEADER: &str = "/usr/include/infiniband/verbs.h";
const CM_HEADER: &str = "/usr/include/rdma/rdma_cma.h";
const EFA_HEADER: &str = "/usr/include/infiniband/efadv.h";

/// Pairs of a C expression and the value that it must have.
fn claims(header: &str) -> Vec<(String, i64)> {
    // EFA's writes came with rdma-core 46.
    let is_known = |name: &str| !name.starts_with("EFADV") || header.contains(name);
    let constants = abi::CONSTANTS.iter().filter(|(name, _)| is_known(name));
    let mut claims: Vec<_> = constants.map(|&(name, value)| (name.to_owned(), value)).collect();
    let mut claim = |expression: String, value: usize| claims.push((expression, value as i64));
    for Layout { name, size, fields } in abi::STRUCTS {
        // These sizes may differ: the library is told the size of the first three, and allocates the others
        // itself.
        let told = ["ibv_port_attr", "efadv_device_attr", "efadv_qp_init_attr"];
        let allocated = ["ibv_qp_ex", "ibv_cq_ex", "ibv_dm", "rdma_cm_id", "rdma_cm_event"];
        if !told.contains(name) && !allocated.contains(name) {
            claim(format!("sizeof(struct {name})"), *size);
        }
        for field in *fields {
            let member = field.names[field.names.len() - 1];
            if !member.starts_with('_') && (member != "active_speed_ex" || header.contains(member)) {
                claim(format!("offsetof(struct {name}, {member})"), field.offset);
                claim(format!("sizeof(((struct {name} *)0)->{member})"), field.size);
            }
        }
    }
    for (member, offset) in [
        ("rdma.rkey", offset_of!(abi::rdma_operands, rkey)),
        ("atomic.compare_add", offset_of!(abi::atomic_operands, compare_add)),
        ("ud.remote_qpn", offset_of!(abi::ud_operands, remote_qpn)),
        ("ud.remote_qkey", offset_of!(abi::ud_operands, remote_qkey)),
        ("atomic.swap", offset_of!(abi::atomic_operands, swap)),
        ("atomic.rkey", offset_of!(abi::atomic_operands, rkey)),
    ] {
        claim(
            format!("offsetof(struct ibv_send_wr, wr.{member})"),
            offset_of!(abi::ibv_send_wr, wr) + offset,
        );
    }
    for (member, distance) in [
        ("sz", abi::before_context::SZ),
        ("create_qp_ex", abi::before_context::CREATE_QP_EX),
        ("create_cq_ex", abi::before_context::CREATE_CQ_EX),
        ("alloc_td", abi::before_context::ALLOC_TD),
        ("dealloc_td", abi::before_context::DEALLOC_TD),
        ("alloc_parent_domain", abi::before_context::ALLOC_PARENT_DOMAIN),
        ("free_dm", abi::before_context::FREE_DM),
        ("alloc_dm", abi::before_context::ALLOC_DM),
        ("reg_dm_mr", abi::before_context::REG_DM_MR),
        ("advise_mr", abi::before_context::ADVISE_MR),
        ("query_port", abi::before_context::QUERY_PORT),
    ] {
        let context = "offsetof(struct verbs_context, context)";
        claim(format!("{context} - offsetof(struct verbs_context, {member})"), distance);
    }
    claim(
        "offsetof(struct ibv_qp_init_attr, sq_sig_all)".into(),
        offset_of!(abi::ibv_qp_init_attr_ex, sq_sig_all),
    );
    for mtu in Mtu::ALL {
        claim(format!("IBV_MTU_{mtu}"), mtu.code() as usize);
    }
    for (name, kind) in [
        ("SEND", CompletionKind::Send),
        ("RDMA_WRITE", CompletionKind::Write),
        ("RDMA_READ", CompletionKind::Read),
        ("COMP_SWAP", CompletionKind::CompareSwap),
        ("FETCH_ADD", CompletionKind::FetchAdd),
        ("RECV", CompletionKind::Receive),
        ("RECV_RDMA_WITH_IMM", CompletionKind::ReceiveWrite),
    ] {
        claim(format!("IBV_WC_{name}"), kind as usize);
    }
    for (name, status) in [
        ("LOC_LEN", Status::LOCAL_LENGTH),
        ("LOC_PROT", Status::LOCAL_PROTECTION),
        ("WR_FLUSH", Status::FLUSHED),
        ("BAD_RESP", Status::BAD_RESPONSE),
        ("REM_INV_REQ", Status::REMOTE_INVALID_REQUEST),
        ("REM_ACCESS", Status::REMOTE_ACCESS),
        ("REM_OP", Status::REMOTE_OPERATION),
        ("RETRY_EXC", Status::RETRY_EXCEEDED),
        ("RNR_RETRY_EXC", Status::RNR_RETRY_EXCEEDED),
        ("RESP_TIMEOUT", Status::RESPONSE_TIMEOUT),
    ] {
        claim(format!("IBV_WC_{name}_ERR"), status.code() as usize);
    }
    claims
}

#[test]
fn layouts_and_constants_match_the_real_headers() {
    let header = std::fs::metadata(CM_HEADER)
        .and_then(|_| Ok(std::fs::read_to_string(HEADER)? + &std::fs::read_to_string(EFA_HEADER)?));
    let (Ok(header), Ok(_)) = (header, Command::new("cc").arg("--version").output()) else {
        assert!(std::env::var_os("RDMAKIT_NO_SKIP").is_none(), "needs cc, {HEADER} and {CM_HEADER}");
        // Written directly to standard error, since the test harness hides what a passing test prints.
        writeln!(std::io::stderr(), "SKIPPED: the ABI check needs cc, {HEADER} and {CM_HEADER}").unwrap();
        return;
    };
    let mut source = String::new();
    for header in ["stddef.h", HEADER, CM_HEADER, EFA_HEADER] {
        writeln!(source, "#include <{header}>").unwrap();
    }
    for (expression, value) in claims(&header) {
        writeln!(source, "_Static_assert(({expression}) == {value}, \"{expression} is not {value}\");")
            .unwrap();
    }
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let compiled = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().unwrap();
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
}
