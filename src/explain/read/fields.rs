//! Turns the fields of a matched line into the terms of an event: statuses, errors, and the path.

use super::pattern::Fields;
use crate::explain::event::{Errno, Path, What, status};

/// A limit from here up is not what stops a registration.
pub const AMPLE_MEMLOCK_KIB: u64 = 1 << 20;

/// A status, the mlx5 syndrome that stands for it, and words that libibverbs, the kernel or libfabric use.
const STATUSES: [(u8, u8, &[&str]); 8] = [
    (status::FLUSHED, 0x05, &["flush"]),
    (status::RETRY_EXCEEDED, 0x15, &["transport retry", "unreachable remote", "unresponsive re"]),
    (status::RNR_RETRY_EXCEEDED, 0x16, &["rnr retry", "not ready"]),
    (status::LOCAL_LENGTH, 0x01, &["local length"]),
    (status::LOCAL_PROTECTION, 0x04, &["local protection"]),
    (status::REMOTE_INVALID_REQUEST, 0x12, &["invalid request"]),
    (status::REMOTE_ACCESS, 0x13, &["remote access"]),
    (status::REMOTE_OPERATION, 0x14, &["remote operation"]),
];

/// The numbers are Linux's, whatever machine reads the log.
const ERRORS: [(Errno, u8, &str); 8] = [
    (Errno::NoMemory, 12, "Cannot allocate memory"),
    (Errno::BadAddress, 14, "Bad address"),
    (Errno::NoDevice, 19, "No such device"),
    (Errno::Invalid, 22, "Invalid argument"),
    (Errno::NoData, 61, "No data available"),
    (Errno::NetworkUnreachable, 101, "Network is unreachable"),
    (Errno::TimedOut, 110, "Connection timed out"),
    (Errno::TimedOut, 113, "No route to host"),
];

/// The events of `ibv_event_type_str` that matter. The others, such as `SM change`, are routine.
const EVENTS: [(&str, What); 8] = [
    ("port error", What::LinkDown),
    ("port active", What::LinkUp),
    ("local catastrophic error", What::AdapterFault),
    ("GID table change", What::GidChange),
    ("work queue error", What::QueueError),
    ("work queue catastrophic error", What::QueueError),
    ("CQ error", What::QueueError),
    ("SRQ catastrophic error", What::QueueError),
];

pub fn status_of_syndrome(hex: &str) -> Option<u8> {
    let syndrome = u8::from_str_radix(hex, 16).ok().filter(|&syndrome| syndrome != 0)?;
    Some(STATUSES.iter().find(|row| row.1 == syndrome).map_or(status::GENERAL, |row| row.0))
}

/// Goes by the field `status`, `syndrome` or `words`.
pub fn completion(fields: &Fields) -> Option<What> {
    let by_words = || {
        let words = fields.text("words")?.to_ascii_lowercase();
        STATUSES.iter().find(|row| row.2.iter().any(|known| words.contains(known))).map(|row| row.0)
    };
    let by_syndrome = || status_of_syndrome(fields.text("syndrome")?);
    let status = fields.parse("status").or_else(by_syndrome).or_else(by_words);
    (status != Some(0)).then_some(What::Completion(status))
}

/// Goes by the field `errno` or `error`.
fn errno(fields: &Fields) -> Errno {
    let (number, words) = (fields.parse("errno"), fields.text("error"));
    let known = ERRORS.iter().find(|row| Some(row.1) == number || words.is_some_and(|w| w.contains(row.2)));
    known
        .map_or(if number.is_some() || words.is_some() { Errno::Other } else { Errno::NotShown }, |row| row.0)
}

/// Libraries carry on when a query or a clean-up fails, so only the verbs that a transfer needs count.
pub fn call(fields: &Fields) -> Option<What> {
    let verb = fields.text("verb")?;
    let has = |parts: &[&str]| parts.iter().any(|part| verb.contains(part));
    if has(&["dereg", "dealloc"]) {
        None
    } else if has(&["modify", "create_ah"]) {
        Some(What::Connect(errno(fields)))
    } else if has(&["reg"]) {
        Some(What::Register(errno(fields)))
    } else {
        (verb.is_empty() || has(&["create", "alloc_pd"])).then(|| What::Create(errno(fields)))
    }
}

pub fn async_event(fields: &Fields) -> Option<What> {
    let text = fields.text("event")?;
    EVENTS.iter().find(|(words, _)| text.contains(words)).map(|row| row.1)
}

pub fn cm_event(fields: &Fields) -> Option<What> {
    Some(match fields.text("event")? {
        "ADDR_ERROR" | "ROUTE_ERROR" => What::CmAddress(errno(fields)),
        "REJECTED" => What::CmRejected,
        _ => What::CmUnreachable,
    })
}

/// Whether UCX's error gives a limit that is ample, and also above the length that it asked for.
pub fn has_ample_memlock(line: &str) -> bool {
    let number = |before| line.split_once(before)?.1.split([' ', ',']).next()?.parse::<u64>().ok();
    let asked_kib = number("length=").unwrap_or(0) >> 10;
    number("(current: ").is_some_and(|limit| limit >= AMPLE_MEMLOCK_KIB.max(asked_kib))
}

/// Fills in what `path` lacks.
pub fn add_path(path: &mut Path, fields: &Fields) {
    fn fill<T>(known: &mut Option<T>, found: Option<T>) {
        *known = known.take().or(found);
    }
    fill(&mut path.device, fields.name("device"));
    fill(&mut path.port, fields.parse("port").filter(|&port| port > 0));
    fill(&mut path.interface, fields.name("interface"));
    fill(&mut path.function, fields.name("function"));
    fill(&mut path.controller, fields.name("controller"));
    fill(&mut path.is_roce, fields.text("link").map(|link| link == "RoCE"));
    fill(&mut path.local_gid, fields.parse("local_gid"));
    fill(&mut path.gid_index, fields.parse("gid_index"));
    fill(&mut path.peer, fields.host("peer"));
    fill(&mut path.peer_device, fields.name("peer_device"));
    fill(&mut path.remote_gid, fields.parse("remote_gid"));
    fill(&mut path.traffic_class, fields.parse("class"));
    fill(&mut path.service_level, fields.parse("level").filter(|&level| level < 16));
    // On RoCE, UCX puts a UDP source port in the place of the LID, which is above every unicast LID.
    let lid = fields.parse::<u16>("lid").filter(|&lid| lid > 0);
    fill(&mut path.is_roce, lid.map(|lid| lid >= 0xc000));
    fill(&mut path.remote_lid, lid.filter(|_| path.is_roce == Some(false)));
}
