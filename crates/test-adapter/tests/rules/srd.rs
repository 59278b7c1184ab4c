//! Cases for the rules of EFA's SRD, each on a queue pair that sends to itself.

#![allow(unsafe_code)]

use crate::fixture::*;

crate::cases! {
    a_request_is_signalled_unfenced_and_addressed on "efa" => [Srd];
    requests_overtake_each_other on "efa" => [Shuffled];
}

const QKEY: u32 = 7;

struct Loop {
    device: Device,
    qp: *mut ibv_qp_ex,
    ah: *mut ibv_ah,
    mr: ibv_mr,
}

impl Loop {
    fn new() -> Self {
        let device = Device::open(0);
        let mut attr = ibv_qp_init_attr_ex {
            send_cq: device.cq,
            recv_cq: device.cq,
            cap: ibv_qp_cap { max_send_wr: DEPTH, max_recv_wr: DEPTH, ..Default::default() },
            qp_type: IBV_QPT_DRIVER,
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: device.pd,
            send_ops_flags: 1 << IBV_WR_RDMA_WRITE,
            ..Default::default()
        };
        let mut path = ibv_ah_attr { is_global: 1, port_num: 1, ..Default::default() };
        path.grh.dgid = device.gids()[0].gid;
        // SAFETY: every struct is ours, and whole.
        unsafe {
            let qp =
                made(efadv_create_qp_ex(device.context, &mut attr, &mut Default::default(), 16)).unwrap();
            let to_init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
            for (qp_state, mask) in [(IBV_QPS_INIT, to_init), (IBV_QPS_RTR, 0), (IBV_QPS_RTS, IBV_QP_SQ_PSN)]
            {
                let mut attr = ibv_qp_attr { qp_state, port_num: 1, qkey: QKEY, ..Default::default() };
                assert_eq!(ibv_modify_qp(qp, &mut attr, IBV_QP_STATE | mask), 0);
            }
            let (ah, mr) = (ibv_create_ah(device.pd, &mut path), device.register(ALL_ACCESS).unwrap());
            Self { device, qp: qp.cast(), ah, mr: read(mr) }
        }
    }

    /// Posts `count` writes, numbered from 0, in one batch.
    fn write(&self, count: u64, flags: u32, addressed: bool) -> i32 {
        let (qp, calls, address) = (self.qp, read(self.qp), self.mr.addr as u64);
        // SAFETY: the queue pair is alive, and the requests stay within the region.
        unsafe {
            calls.wr_start.unwrap()(qp);
            for id in 0..count {
                ((*qp).wr_id, (*qp).wr_flags) = (id, flags);
                calls.wr_rdma_write.unwrap()(qp, self.mr.rkey, address + 8);
                calls.wr_set_sge.unwrap()(qp, self.mr.lkey, address, 8);
                if addressed {
                    calls.wr_set_ud_addr.unwrap()(qp, self.ah, calls.qp_base.qp_num, QKEY);
                }
            }
            calls.wr_complete.unwrap()(qp)
        }
    }
}

fn a_request_is_signalled_unfenced_and_addressed() {
    let srd = Loop::new();
    let signalled = IBV_SEND_SIGNALED;
    for (flags, addressed) in [
        (0, true),
        (signalled | IBV_SEND_FENCE, true),
        (signalled | IBV_SEND_SOLICITED, true),
        (signalled, false),
    ] {
        assert_eq!(srd.write(1, flags, addressed), EINVAL);
    }
}

fn requests_overtake_each_other() {
    let srd = Loop::new();
    assert_eq!(srd.write(4, IBV_SEND_SIGNALED, true), 0);
    let completions = [(); 4].map(|()| srd.device.poll()).map(|wc| (wc.wr_id, wc.status));
    assert_eq!(completions, [3, 1, 2, 0].map(|id| (id, IBV_WC_SUCCESS)));
}
