//! Enhanced connection establishment (ECE): the two ends of a librdmacm connection agree on their maker's
//! transport options, such as selective repeat. librdmacm does this only for queue pairs that it made itself.

use super::abi::ibv_ece;
use crate::{Error, Result};

/// The calls on one connection and its queue pair. Each fails with `Unsupported` where there is no ECE.
pub(super) trait EceCalls {
    /// `ibv_query_ece`.
    fn query(&mut self) -> Result<ibv_ece>;
    /// `ibv_set_ece`.
    fn set(&mut self, ece: ibv_ece) -> Result<()>;
    /// `rdma_set_local_ece`.
    fn offer(&mut self, ece: ibv_ece) -> Result<()>;
    /// `rdma_get_remote_ece`.
    fn remote(&mut self) -> Result<ibv_ece>;
    fn move_to_rtr(&mut self) -> Result<()>;
}

fn if_supported<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::Unsupported { .. }) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Leaves out the answer of an end that has no ECE, which names no maker.
fn known(outcome: Result<ibv_ece>) -> Result<Option<ibv_ece>> {
    Ok(if_supported(outcome)?.filter(|ece| ece.vendor_id != 0))
}

/// Puts the queue pair's options into the connection request. Call this before `rdma_connect`.
pub(super) fn propose(calls: &mut impl EceCalls) -> Result<()> {
    known(calls.query())?.map_or(Ok(()), |ours| if_supported(calls.offer(ours)).map(drop))
}

/// Takes the peer's options and moves the queue pair to RTR. An `accepting` end then puts the options that
/// its device kept into the reply.
pub(super) fn agree_and_move_to_rtr(calls: &mut impl EceCalls, accepting: bool) -> Result<()> {
    let (Some(theirs), Some(ours)) = (known(calls.remote())?, known(calls.query())?) else {
        return calls.move_to_rtr();
    };
    // One maker's option bits mean something else to another.
    let same_maker = theirs.vendor_id == ours.vendor_id;
    let shared = |options| ibv_ece { options: if same_maker { options } else { 0 }, ..ours };
    if_supported(calls.set(shared(theirs.options)))?;
    calls.move_to_rtr()?;
    if accepting && let Some(kept) = known(calls.query())? {
        if_supported(calls.offer(shared(kept.options)))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAKER: u32 = 0x15b3;

    /// A device that has the options 0b011, and records the calls that change something.
    struct Recorder {
        options: Option<u32>,
        peer_maker: u32,
        calls: Vec<String>,
    }

    impl EceCalls for Recorder {
        fn query(&mut self) -> Result<ibv_ece> {
            let options = self.options.ok_or(Error::errno("ibv_query_ece", libc::EOPNOTSUPP))?;
            Ok(ibv_ece { vendor_id: MAKER, options, comp_mask: 0 })
        }

        fn set(&mut self, ece: ibv_ece) -> Result<()> {
            assert_eq!(ece.vendor_id, MAKER);
            self.options = Some(ece.options & 0b011);
            self.calls.push(format!("set {}", ece.options));
            Ok(())
        }

        fn offer(&mut self, ece: ibv_ece) -> Result<()> {
            assert_eq!(ece.vendor_id, MAKER);
            self.calls.push(format!("offer {}", ece.options));
            Ok(())
        }

        fn remote(&mut self) -> Result<ibv_ece> {
            Ok(ibv_ece { vendor_id: self.peer_maker, options: 0b110, comp_mask: 0 })
        }

        fn move_to_rtr(&mut self) -> Result<()> {
            self.calls.push("RTR".into());
            Ok(())
        }
    }

    /// The calls of a connecting end and of an accepting end.
    fn calls(options: Option<u32>, peer_maker: u32) -> [String; 2] {
        [false, true].map(|accepting| {
            let mut end = Recorder { options, peer_maker, calls: Vec::new() };
            if !accepting {
                propose(&mut end).unwrap();
            }
            agree_and_move_to_rtr(&mut end, accepting).unwrap();
            end.calls.join(", ")
        })
    }

    #[test]
    fn options_are_set_before_rtr_and_the_reply_has_those_that_the_device_kept() {
        assert_eq!(calls(Some(0b011), MAKER), ["offer 3, set 6, RTR", "set 6, RTR, offer 2"]);
    }

    #[test]
    fn no_option_is_shared_with_another_maker() {
        assert_eq!(calls(Some(0b011), 0x14e4), ["offer 3, set 0, RTR", "set 0, RTR, offer 0"]);
    }

    #[test]
    fn a_device_or_a_peer_without_ece_still_connects() {
        assert_eq!(calls(None, MAKER), ["RTR", "RTR"]);
        assert_eq!(calls(Some(0b011), 0), ["offer 3, RTR", "RTR"]);
    }
}
