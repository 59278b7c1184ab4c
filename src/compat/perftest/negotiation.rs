//! The block of settings that perftest's two ends exchange and compare, from version 6.28 on.

use super::options::{CmUse, Options, Size};
use super::wire::Version;
use crate::compat::run_monitor::Length;
use crate::model::{Mode, Op, Service};

/// The block's length without and with its last member, which depends on how the peer was built.
pub(super) const LENGTHS: [usize; 2] = [312, 320];
/// The offset of the device's read depth, in host byte order. The peer uses no other attribute.
const READS_OFFSET: usize = 224;

/// Whether the block is exchanged. Versions after 6.28 negotiate only with a peer that claims 6.28 or more,
/// which only our server ever does.
pub(super) fn takes_place(peer: Version, is_client: bool) -> bool {
    peer == Version::NEGOTIATES || peer > Version::NEGOTIATES && !is_client
}

/// The flag that stops `peer` from placing data out of order, if it may do so on its side alone. From 6.24
/// perftest does that on cards that can, and only the negotiation tells it that rdmakit does not.
pub(super) fn reorder_flag(peer: Version, is_client: bool) -> Option<&'static str> {
    let flag = if peer < Version(627) { "--no_ddp" } else { "--no_enhanced_reorder" };
    (peer >= Version(624) && !takes_place(peer, is_client)).then_some(flag)
}

/// For each setting: the flag that sets it, its offset, its width and its value.
fn fields(options: &Options, largest: u32) -> [(&'static str, usize, usize, u64); 14] {
    let test = &options.test;
    let (method, seconds) = match test.length {
        Length::Count(_) => ((test.size == Size::All).into(), 5),
        Length::Timed { time, .. } => (0, time.as_secs()),
        Length::Endless(period) => (2, period.as_secs()),
    };
    let verb = match test.op {
        Op::Send | Op::Channel => 0,
        Op::Write => 2,
        Op::WriteImm => 3,
        Op::Read => 4,
        Op::FetchAdd | Op::CompareSwap => 5,
    };
    [
        ("-a or --run_infinitely", 0, 4, method),
        ("-c", 4, 4, if test.service == Service::Srd { 6 } else { test.service as u64 }),
        ("the operation", 8, 4, verb),
        ("bandwidth or latency", 12, 4, (test.mode == Mode::Bandwidth).into()),
        ("-A", 16, 4, (test.op == Op::FetchAdd).into()),
        ("-n or -D", 20, 4, test.count().is_none().into()),
        ("--report_gbits", 24, 4, (!options.style.gbits).into()),
        ("-s", 32, 8, largest.into()),
        ("-n", 40, 8, test.count().unwrap_or(0)),
        ("-q", 52, 4, test.qps.into()),
        ("-D", 56, 4, seconds),
        ("-R or -z", 60, 4, (options.path.cm != CmUse::None).into()),
        ("--write_with_imm", 64, 4, (test.op == Op::WriteImm).into()),
        ("--no_enhanced_reorder", 68, 4, test.no_enhanced_reorder.into()),
    ]
}

pub(super) fn encode(options: &Options, largest: u32, reads: u8, len: usize) -> Vec<u8> {
    let mut block = vec![0; len];
    for (_, offset, width, value) in fields(options, largest) {
        block[offset..offset + width].copy_from_slice(&value.to_be_bytes()[8 - width..]);
    }
    block[READS_OFFSET..READS_OFFSET + 4].copy_from_slice(&i32::from(reads).to_ne_bytes());
    block
}

/// Each setting in which `theirs`, a whole block, differs from ours.
pub(super) fn differences(options: &Options, largest: u32, theirs: &[u8]) -> Vec<String> {
    let differs = |(name, offset, width, ours): (&str, usize, usize, u64)| {
        let theirs =
            theirs[offset..offset + width].iter().fold(0, |value, &byte| value << 8 | u64::from(byte));
        (theirs != ours).then(|| format!("{name} (here {ours}, there {theirs})"))
    };
    fields(options, largest).into_iter().filter_map(differs).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_has_each_setting_in_its_place_and_a_difference_is_named() {
        let block = encode(&Options::of("ib_read_bw -q 4 -n 256").unwrap(), 65_536, 16, 320);
        let args: Vec<_> = block[..64].as_chunks().0.iter().map(|word| u32::from_be_bytes(*word)).collect();
        assert_eq!(args, [0, 0, 4, 1, 0, 0, 1, 0, 0, 65_536, 0, 256, 0, 4, 5, 0]);
        assert_eq!(block[224..228], 16i32.to_ne_bytes());
        let other = Options::of("ib_read_bw -q 2 -n 256").unwrap();
        assert_eq!(differences(&other, 65_536, &block), ["-q (here 2, there 4)"]);
    }

    #[test]
    fn either_flag_against_reordering_is_sent_at_offset_68() {
        let plain = Options::of("ib_write_bw").unwrap();
        assert_eq!(encode(&plain, 65_536, 16, 320)[68..72], [0; 4]);
        for line in ["ib_write_bw --no_enhanced_reorder", "ib_write_bw --no_ddp"] {
            let block = encode(&Options::of(line).unwrap(), 65_536, 16, 320);
            assert_eq!(block[68..72], [0, 0, 0, 1]);
            assert_eq!(differences(&plain, 65_536, &block), ["--no_enhanced_reorder (here 0, there 1)"]);
        }
    }

    #[test]
    fn a_peer_may_reorder_alone_from_6_24_unless_it_negotiates() {
        let (old, new) = (Some("--no_ddp"), Some("--no_enhanced_reorder"));
        let flags =
            |is_client| [623, 624, 626, 627, 628, 629].map(|peer| reorder_flag(Version(peer), is_client));
        assert_eq!(flags(true), [None, old, old, new, None, new]);
        assert_eq!(flags(false), [None, old, old, new, None, None]);
    }
}
