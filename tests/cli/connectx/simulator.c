// A preloaded library that plays the kernel's uverbs interface and a ConnectX under the real mlx5 provider.
// simulator.rs builds it, and gives each process its SIM_ variables and its sysfs tree. Three are for benchmarks and use by hand:
// SIM_DEAD_RAIL names a device that passes nothing, and SIM_NO_DATA=1 moves no bytes after a queue pair's first 64 requests.
// With that, SIM_SKIM=1 leaves most unsignalled requests unread.
// For GPU memory: SIM_PEER_MEMORY=1 plays a peer-memory module, SIM_GPU_UNREADABLE=1 fails the adapter's reads of such
// memory, and SIM_MOST_PINNED is the largest region that may be pinned.
// All processes share one table of queues and regions; an adapter thread in each runs that process's send queues.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 2048, MAX_FD = 4096, RAILS = 8, FIRST_QPN = 0x100, READS = 16, GRH = 40, WAIT = -1, NOT_ARMED = -1 };

// Each of these starts with its owner's process id, which is 0 in a free slot.
struct mr { pid_t pid; uint32_t key, access; uint64_t start, length, iova; int dmabuf, peer_memory, unreadable; };
struct cq { pid_t pid; int channel; uint32_t size, produced, last_solicited; uint64_t buf, db, user; uint32_t raised; };
struct qp {
	pid_t pid;
	int host, rail, type, state, signal_all, send_cq, recv_cq;
	uint32_t dest_qpn, dest_address, access, sq_done, rq_done;
	uint32_t posted_before, signalled, signal_gap, regular_signals; // for SIM_SKIM
	struct mlx5_ib_create_qp queues;
};
static struct fabric { pthread_mutex_t lock; uint32_t serial; struct mr mr[SLOTS]; struct cq cq[SLOTS]; struct qp qp[SLOTS]; } *fabric;

static int host, dead_rail, infiniband, no_data, skims, own_qps[SLOTS], own_qp_count, own_cqs[SLOTS], own_cq_count;
static int rail_of[MAX_FD], writer_of[MAX_FD]; // rail + 1 for a device's descriptor; a channel's other end
static double link_free_at[RAILS];
static pid_t self;
static char *payload;

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static double now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec * 1e9 + t.tv_nsec; }
static void lock(void) { if (pthread_mutex_lock(&fabric->lock) == EOWNERDEAD) pthread_mutex_consistent(&fabric->lock); }
static void unlock(void) { pthread_mutex_unlock(&fabric->lock); }

// ---- The adapter ----

static int dma(pid_t pid, uint64_t address, void *bytes, size_t length, int store)
{
	struct iovec here = { bytes, length }, there = { (void *)address, length };
	return (store ? process_vm_writev : process_vm_readv)(pid, &here, 1, &there, 1, 0) == (ssize_t)length;
}

static int through_key(pid_t pid, uint32_t key, uint64_t iova, void *bytes, size_t length, int store, uint32_t needs)
{
	struct mr *mr = &fabric->mr[(key >> 9) % SLOTS];
	uint64_t offset = iova - mr->iova;
	if (!length)
		return 1;
	if (mr->pid != pid || mr->key != key || (mr->access & needs) != needs || offset > mr->length || length > mr->length - offset)
		return 0;
	if (mr->unreadable && !store)
		return 0;
	if (mr->dmabuf < 0)
		return dma(pid, mr->start + offset, bytes, length, store);
	char path[64];
	snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, mr->dmabuf);
	int fd = open(path, O_RDWR);
	ssize_t moved = store ? pwrite(fd, bytes, length, mr->start + offset) : pread(fd, bytes, length, mr->start + offset);
	close(fd);
	return moved == (ssize_t)length;
}

static void complete(struct qp *qp, int cq_index, struct mlx5_cqe64 *cqe, int opcode, int wqe_opcode, uint16_t counter, int solicited)
{
	struct cq *cq = &fabric->cq[cq_index];
	char *slot = (char *)cq->buf + (cq->produced & (cq->size - 1)) * 64;
	cqe->srqn_uidx = htobe32(qp->queues.uidx);
	cqe->sop_drop_qpn = htobe32(wqe_opcode << 24 | (FIRST_QPN + (qp - fabric->qp)));
	cqe->wqe_counter = htobe16(counter);
	cqe->op_own |= opcode << 4 | !!(cq->produced & cq->size);
	if (cq->pid != self) {
		dma(cq->pid, (uint64_t)slot, cqe, 63, 1);
		dma(cq->pid, (uint64_t)slot + 63, &cqe->op_own, 1, 1);
	} else {
		if (((cq->produced - be32toh(*(volatile uint32_t *)cq->db)) & 0xffffff) >= cq->size)
			fputs("simulated ConnectX: completion queue overrun\n", stderr), abort();
		memcpy(slot, cqe, 63);
		__atomic_store_n(slot + 63, cqe->op_own, __ATOMIC_RELEASE);
	}
	cq->produced++;
	if (solicited)
		cq->last_solicited = cq->produced;
}

static void fail(struct qp *qp, int sending, uint16_t counter, int syndrome)
{
	struct mlx5_cqe64 cqe = { 0 };
	((struct mlx5_err_cqe *)&cqe)->syndrome = syndrome;
	((struct mlx5_err_cqe *)&cqe)->vendor_err_synd = syndrome == MLX5_CQE_SYNDROME_LOCAL_PROT_ERR ? 0x51 : 0;
	complete(qp, sending ? qp->send_cq : qp->recv_cq, &cqe, sending ? MLX5_CQE_REQ_ERR : MLX5_CQE_RESP_ERR, 0, counter, 1);
	qp->state = IBV_QPS_ERR;
}

static int receive_is_posted(struct qp *qp)
{
	uint32_t record = 0;
	return dma(qp->pid, qp->queues.db_addr, &record, 4, 0) && (uint16_t)be32toh(record) != (uint16_t)qp->rq_done;
}

// Consumes a receive of `to`. As on hardware, the provider's CPU copies a short message out of the completion.
static int deliver(struct qp *from, struct qp *to, struct mlx5_wqe_ctrl_seg *control, int opcode, char *bytes, uint32_t length)
{
	struct mlx5_wqe_data_seg list[32] = { 0 };
	struct mlx5_cqe64 cqe = { .byte_cnt = htobe32(length), .imm_inval_pkey = control->imm,
				  .flags_rqpn = htobe32(FIRST_QPN + (from - fabric->qp)) };
	uint32_t size = 1 << to->queues.rq_wqe_shift, left = opcode == MLX5_CQE_RESP_WR_IMM ? 0 : length;
	int syndrome = 0;
	dma(to->pid, to->queues.buf_addr + (to->rq_done & (to->queues.rq_wqe_count - 1)) * size, list, size, 0);
	if (left && left <= 32 && to->type != IBV_QPT_UD && to->queues.flags & MLX5_QP_FLAG_SCATTER_CQE)
		memcpy(&cqe, bytes, left), cqe.op_own = MLX5_INLINE_SCATTER_32, left = 0;
	for (struct mlx5_wqe_data_seg *s = list; left && s < list + size / 16 && be32toh(s->lkey) != MLX5_INVALID_LKEY; s++) {
		uint32_t part = be32toh(s->byte_count) < left ? be32toh(s->byte_count) : left;
		if (!through_key(to->pid, be32toh(s->lkey), be64toh(s->addr), bytes, part, 1, IBV_ACCESS_LOCAL_WRITE))
			syndrome = MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
		bytes += part, left -= part;
	}
	if (left || syndrome)
		return fail(to, 0, to->rq_done++, syndrome ?: MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR), MLX5_CQE_SYNDROME_REMOTE_OP_ERR;
	complete(to, to->recv_cq, &cqe, opcode, 0, to->rq_done++, control->fm_ce_se & MLX5_WQE_CTRL_SOLICITED);
	return 0;
}

// Moves bytes between a request's data segments and `bytes`, or only counts them. Gives their length, or -1.
static int64_t local_bytes(char *segment, char *end, char *bytes, int store)
{
	int64_t length = 0;
	for (struct mlx5_wqe_data_seg *s = (void *)segment; (char *)s < end; s++) {
		uint32_t count = be32toh(s->byte_count);
		if (count & MLX5_INLINE_SEG)
			return bytes ? memcpy(bytes, (char *)s + 4, count & 0x3ff) : 0, count & 0x3ff;
		if (bytes && !through_key(self, be32toh(s->lkey), be64toh(s->addr), bytes + length, count, store, store))
			return -1;
		length += count;
	}
	return length;
}

static uint32_t address_of(struct qp *qp) { return qp->rail << 8 | qp->host; }

// Runs one request. Gives 0, a syndrome, or WAIT while the peer has no receive.
static int execute(struct qp *qp, char *wqe, char *end, int64_t *length)
{
	struct mlx5_wqe_ctrl_seg *control = (void *)wqe;
	struct mlx5_wqe_raddr_seg *remote = (void *)(wqe + 16);
	int opcode = be32toh(control->opmod_idx_opcode) & 0xff, datagram = qp->type == IBV_QPT_UD, reliable = qp->type == IBV_QPT_RC;
	int send = opcode == MLX5_OPCODE_SEND || opcode == MLX5_OPCODE_SEND_IMM;
	int atomic = opcode == MLX5_OPCODE_ATOMIC_CS || opcode == MLX5_OPCODE_ATOMIC_FA, fetch = atomic || opcode == MLX5_OPCODE_RDMA_READ;
	int consumes = send || opcode == MLX5_OPCODE_RDMA_WRITE_IMM;
	char *data = wqe + (datagram ? 64 : send ? 16 : atomic ? 48 : 32), *bytes = payload + GRH;
	*length = local_bytes(data, end, NULL, 0);
	if (no_data && !consumes && qp->sq_done >= 64)
		return 0;
	if (!fetch && local_bytes(data, end, bytes, 0) < 0)
		return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
	uint32_t qpn = datagram ? be32toh(((struct mlx5_wqe_av *)remote)->dqp_dct) & 0xffffff : qp->dest_qpn;
	struct qp *to = &fabric->qp[(qpn - FIRST_QPN) % SLOTS];
	if (!to->pid || to->rail != qp->rail || qp->rail == dead_rail || (!datagram && address_of(to) != qp->dest_address) ||
	    (to->state != IBV_QPS_RTR && to->state != IBV_QPS_RTS))
		return reliable ? MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR : 0;
	if (consumes && !receive_is_posted(to))
		return !reliable ? 0 : kill(to->pid, 0) ? MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR : WAIT;
	if (send) {
		int kind = opcode == MLX5_OPCODE_SEND ? MLX5_CQE_RESP_SEND : MLX5_CQE_RESP_SEND_IMM;
		int syndrome = deliver(qp, to, control, kind, datagram ? payload : bytes, *length + datagram * GRH);
		return reliable ? syndrome : 0;
	}
	uint32_t key = be32toh(remote->rkey), needs = atomic ? IBV_ACCESS_REMOTE_ATOMIC : fetch ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
	if (!(to->access & needs) || !through_key(to->pid, key, be64toh(remote->raddr), bytes, *length, !fetch, needs))
		return reliable ? MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR : 0;
	if (atomic) {
		struct mlx5_wqe_atomic_seg *operands = (void *)(wqe + 32);
		uint64_t old, operand = be64toh(operands->swap_add);
		memcpy(&old, bytes, 8);
		uint64_t new = opcode == MLX5_OPCODE_ATOMIC_FA ? old + operand : old == be64toh(operands->compare) ? operand : old;
		through_key(to->pid, key, be64toh(remote->raddr), &new, 8, 1, needs);
	}
	if (fetch)
		return local_bytes(data, end, bytes, 1) < 0 ? MLX5_CQE_SYNDROME_LOCAL_PROT_ERR : 0;
	return consumes ? deliver(qp, to, control, MLX5_CQE_RESP_WR_IMM, NULL, *length) : 0;
}

// Gives whether the queue pair had work.
static int run_queue(struct qp *qp, double time)
{
	uint16_t posted = be32toh(__atomic_load_n((uint32_t *)qp->queues.db_addr + MLX5_SND_DBR, __ATOMIC_ACQUIRE));
	char *queue = (char *)qp->queues.buf_addr + (qp->queues.rq_wqe_count << qp->queues.rq_wqe_shift), copy[1024];
	double *free_at = &link_free_at[qp->rail];
	int busy = posted != (uint16_t)qp->sq_done;
	while (qp->state == IBV_QPS_ERR && receive_is_posted(qp))
		fail(qp, 0, qp->rq_done++, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
	int is_posting = posted != qp->posted_before;
	qp->posted_before = posted;
	while (posted != (uint16_t)qp->sq_done && *free_at <= time) {
		uint32_t mask = qp->queues.sq_wqe_count - 1;
		// Reading a request takes its cache line from the program's core, which can cost more than posting it.
		// So once signals come at a regular distance, only the requests in those places are read.
		if (skims && qp->regular_signals >= 4 && qp->sq_done == qp->signalled + 1) {
			uint32_t next = qp->signalled + qp->signal_gap;
			int is_posted = (uint16_t)(posted - qp->sq_done) >= qp->signal_gap;
			if (!is_posted && is_posting)
				break;
			if (is_posted && ((struct mlx5_wqe_ctrl_seg *)(queue + (next & mask) * 64))->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE)
				qp->sq_done = next;
		}
		char *wqe = queue + (qp->sq_done & mask) * 64;
		struct mlx5_wqe_ctrl_seg *control = (void *)wqe;
		uint32_t size = (be32toh(control->qpn_ds) & 0x3f) * 16, blocks = (size + 63) / 64;
		for (uint32_t i = 0; blocks > 1 && i < blocks; i++) // a long request may wrap around the queue's end
			memcpy(copy + i * 64, queue + ((qp->sq_done + i) & mask) * 64, 64), wqe = copy;
		int64_t length = 0;
		int syndrome = qp->state == IBV_QPS_RTS ? execute(qp, wqe, wqe + size, &length) : MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
		if (syndrome == WAIT)
			break;
		if (syndrome)
			fail(qp, 1, qp->sq_done, syndrome);
		else if (qp->signal_all || control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE)
			complete(qp, qp->send_cq, &(struct mlx5_cqe64){ .byte_cnt = htobe32(length) }, MLX5_CQE_REQ,
				 be32toh(control->opmod_idx_opcode) & 0xff, qp->sq_done, 0);
		if (control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE) {
			uint32_t gap = qp->sq_done - qp->signalled;
			qp->regular_signals = gap == qp->signal_gap && blocks == 1 ? qp->regular_signals + 1 : 0;
			qp->signalled = qp->sq_done, qp->signal_gap = gap;
		}
		qp->sq_done += blocks;
		if (!no_data) // a thread that was off its CPU may catch up by 2 ms
			*free_at = (*free_at > time - 2e6 ? *free_at : time - 2e6) + length * 8 / (infiniband ? 7.9 : 9.7);
	}
	return busy;
}

static void raise_event(struct cq *cq)
{
	uint32_t *record = (uint32_t *)cq->db + 1, seen = __atomic_load_n(record, __ATOMIC_ACQUIRE), arm = be32toh(seen);
	uint32_t ahead = ((arm & 1 << 24 ? cq->last_solicited : cq->produced) - arm) & 0xffffff;
	if (cq->channel >= 0 && seen != (uint32_t)NOT_ARMED && ahead && ahead <= cq->size && __sync_bool_compare_and_swap(record, seen, NOT_ARMED))
		cq->raised += write(writer_of[cq->channel], &cq->user, sizeof cq->user) > 0;
}

static void *adapter(void *unused)
{
	for (double last_busy = 0, turn = 0;; turn++) {
		double time = now();
		lock();
		for (int i = 0; i < own_qp_count; i++)
			if (run_queue(&fabric->qp[own_qps[(i + (uint64_t)turn) % own_qp_count]], time))
				last_busy = time;
		for (int i = 0; i < own_cq_count; i++)
			raise_event(&fabric->cq[own_cqs[i]]);
		unlock();
		if (!no_data || time - last_busy > 2e6)
			usleep(no_data ? 500 : 20);
		while (no_data && now() < time + 4000) // reading the doorbell more often would slow the program that rings it
			;
	}
	return unused;
}

// ---- The kernel ----

static void power_on(void)
{
	host = setting("SIM_HOST", 1), dead_rail = setting("SIM_DEAD_RAIL", -1);
	infiniband = setting("SIM_INFINIBAND", 0), no_data = setting("SIM_NO_DATA", 0), self = getpid();
	skims = no_data && setting("SIM_SKIM", 0);
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
	payload = mmap(NULL, (1ul << 30) + GRH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	int fd = open(getenv("SIM_FABRIC"), O_RDWR | O_CREAT, 0600);
	if (flock(fd, LOCK_EX) || ftruncate(fd, sizeof *fabric))
		abort();
	fabric = mmap(NULL, sizeof *fabric, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (!fabric->serial++) {
		pthread_mutexattr_t shared;
		pthread_mutexattr_init(&shared);
		pthread_mutexattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
		pthread_mutexattr_setrobust(&shared, PTHREAD_MUTEX_ROBUST);
		pthread_mutex_init(&fabric->lock, &shared);
	}
	flock(fd, LOCK_UN), close(fd);
	sigset_t all, old;
	sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &old);
	pthread_create(&(pthread_t){ 0 }, NULL, adapter, NULL);
	pthread_sigmask(SIG_SETMASK, &old, NULL);
}

static int claim(void *table, size_t size)
{
	for (int tried = 0; tried < SLOTS; tried++) {
		int index = fabric->serial++ % SLOTS;
		pid_t *owner = (pid_t *)((char *)table + index * size);
		if (!*owner || (kill(*owner, 0) && errno == ESRCH))
			return memset(owner, 0, size), *owner = self, index;
	}
	fputs("simulated ConnectX: out of slots\n", stderr), abort();
}
#define CLAIM(kind) claim(fabric->kind, sizeof *fabric->kind)

static void forget(int *list, int *count, int index)
{
	for (int i = 0; i < *count; i++)
		if (list[i] == index)
			list[i] = list[--*count];
}

static struct mr *register_memory(uint64_t start, uint64_t length, uint64_t iova, uint32_t access, int dmabuf)
{
	int index = CLAIM(mr);
	fabric->mr[index] = (struct mr){ self, (SLOTS + index) << 9 | (fabric->serial / SLOTS & 0xff), access, start, length, iova, dmabuf };
	return &fabric->mr[index];
}

static int create_cq(struct ib_uverbs_ex_create_cq *asked, struct mlx5_ib_create_cq *queue, struct ib_uverbs_create_cq_resp *out, uint32_t *cqn)
{
	int index = CLAIM(cq);
	fabric->cq[index] = (struct cq){ self, asked->comp_channel, asked->cqe + 1, 0, 0,
					 queue->buf_addr, queue->db_addr, asked->user_handle };
	((uint32_t *)queue->db_addr)[1] = NOT_ARMED;
	*cqn = out->cq_handle = own_cqs[own_cq_count++] = index, out->cqe = asked->cqe;
	return queue->cqe_size == 64 ? 0 : EINVAL;
}

// Takes a queue's unread events out of its channel. libibverbs then waits until the rest are acknowledged.
static uint32_t events_read(struct cq *cq)
{
	int waiting = 0;
	if (cq->channel >= 0)
		syscall(SYS_ioctl, cq->channel, FIONREAD, &waiting);
	for (uint64_t event; waiting > 0 && read(cq->channel, &event, sizeof event) > 0; waiting -= sizeof event)
		cq->raised -= event == cq->user || write(writer_of[cq->channel], &event, sizeof event) < 0;
	return cq->raised;
}

static int create_qp(int rail, struct ib_uverbs_ex_create_qp *asked, struct mlx5_ib_create_qp *queues, struct ib_uverbs_create_qp_resp *out)
{
	if (asked->is_srq || asked->qp_type < IBV_QPT_RC || asked->qp_type > IBV_QPT_UD)
		return EOPNOTSUPP;
	int index = own_qps[own_qp_count++] = CLAIM(qp);
	fabric->qp[index] = (struct qp){ self, host, rail, asked->qp_type, IBV_QPS_RESET, asked->sq_sig_all, asked->send_cq_handle,
					 asked->recv_cq_handle, .queues = *queues };
	*out = (struct ib_uverbs_create_qp_resp){ index, FIRST_QPN + index, asked->max_send_wr, asked->max_recv_wr,
						  asked->max_send_sge, asked->max_recv_sge, asked->max_inline_data };
	return 0;
}

static int modify_qp(struct ib_uverbs_modify_qp *asked)
{
	struct qp *qp = &fabric->qp[asked->qp_handle];
	uint8_t *gid = asked->dest.dgid;
	if (asked->attr_mask & IBV_QP_AV) {
		if (!infiniband && !asked->dest.is_global)
			return EINVAL;
		qp->dest_address = infiniband ? asked->dest.dlid : gid[13] << 8 | gid[15];
	}
	if (asked->attr_mask & IBV_QP_MAX_QP_RD_ATOMIC && asked->max_rd_atomic > READS)
		return EINVAL;
	if (asked->attr_mask & IBV_QP_DEST_QPN)
		qp->dest_qpn = asked->dest_qp_num;
	if (asked->attr_mask & IBV_QP_ACCESS_FLAGS)
		qp->access = asked->qp_access_flags;
	if (asked->attr_mask & IBV_QP_STATE && (qp->state = asked->qp_state) == IBV_QPS_RESET)
		qp->sq_done = qp->rq_done = ((uint32_t *)qp->queues.db_addr)[0] = ((uint32_t *)qp->queues.db_addr)[1] = 0;
	return 0;
}

static int open_channel(void)
{
	int ends[2];
	return pipe2(ends, O_CLOEXEC) || ends[0] >= MAX_FD ? -1 : (writer_of[ends[0]] = ends[1], ends[0]);
}

// One command of the write() interface. An older command starts with its reply's address, which `in` leaves out.
static int command(int rail, const struct ib_uverbs_cmd_hdr *header)
{
	const struct ib_uverbs_ex_cmd_hdr *more = (const void *)(header + 1);
	int extended = header->command >> 31;
	char *in = extended ? (char *)(more + 1) : (char *)(header + 1) + (header->out_words ? 8 : 0);
	char *out = header->out_words ? (char *)more->response : NULL;
	char *driver_in = in + header->in_words * 8, *driver_out = out + header->out_words * 8;
	if (out)
		memset(out, 0, extended ? (header->out_words + more->provider_out_words) * 8 : header->out_words * 4);
#define OUT(type) (*(struct ib_uverbs_##type##_resp *)out)
#define IN(type) (*(struct ib_uverbs_##type *)(header + 1))
	switch (header->command & IB_USER_VERBS_CMD_COMMAND_MASK) {
	case IB_USER_VERBS_CMD_GET_CONTEXT:
		OUT(get_context) = (struct ib_uverbs_get_context_resp){ open_channel(), 1 };
		*(struct mlx5_ib_alloc_ucontext_resp *)(&OUT(get_context) + 1) = (struct mlx5_ib_alloc_ucontext_resp){
			.qp_tab_size = 1 << 17, .bf_reg_size = 512, .tot_bfregs = 16, .cache_line_size = 64, .max_sq_desc_sz = 1024,
			.max_rq_desc_sz = 512, .max_send_wqebb = 1 << 15, .max_recv_wr = 1 << 15, .num_ports = 1, .cqe_version = 1,
			.response_length = sizeof(struct mlx5_ib_alloc_ucontext_resp), .log_uar_size = 12, .num_uars_per_page = 1,
			.cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH };
		return 0;
	case IB_USER_VERBS_CMD_QUERY_DEVICE:
		OUT(query_device) = (struct ib_uverbs_query_device_resp){
			.fw_ver = 22ull << 32 | 39 << 16 | 1002, .node_guid = htobe64(0x0002c900ull << 32 | rail << 16 | host),
			.sys_image_guid = htobe64(0x0002c900ull << 32 | rail << 16 | host), .max_mr_size = ~0ull, .page_size_cap = ~0xfffull,
			.vendor_id = 0x2c9, .vendor_part_id = 4125, .max_qp = SLOTS, .max_qp_wr = 1 << 15, .max_sge = 30, .max_sge_rd = 30,
			.max_cq = SLOTS, .max_cqe = (1 << 22) - 1, .max_mr = SLOTS, .max_pd = SLOTS, .max_qp_rd_atom = READS,
			.max_qp_init_rd_atom = READS, .atomic_cap = IBV_ATOMIC_HCA, .max_ah = 1 << 30, .max_pkeys = 1, .phys_port_cnt = 1 };
		if (extended)
			OUT(ex_query_device).response_length = header->out_words * 8;
		return 0;
	case IB_USER_VERBS_CMD_QUERY_PORT:
		OUT(query_port) = (struct ib_uverbs_query_port_resp){
			.max_msg_sz = 1 << 30, .gid_tbl_len = 4, .pkey_tbl_len = 1, .lid = infiniband ? rail << 8 | host : 0, .sm_lid = infiniband,
			.state = IBV_PORT_ACTIVE, .max_mtu = IBV_MTU_4096, .active_mtu = IBV_MTU_4096, .phys_state = 5,
			.active_width = infiniband ? 2 : 1, .active_speed = infiniband ? 1 : 4, .flags = infiniband ? 0 : IBV_QPF_GRH_REQUIRED,
			.link_layer = infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET };
		return IN(query_port).port_num == 1 ? 0 : EINVAL;
	case IB_USER_VERBS_CMD_REG_MR: {
		struct ib_uverbs_reg_mr *asked = &IN(reg_mr);
		void *start = (void *)asked->start;
		int on_gpu = !dma(self, asked->start, payload, 1, 0);
		if (getenv("SIM_MOST_PINNED") && asked->length > setting("SIM_MOST_PINNED", 0))
			return ENOMEM;
		// An old size of 0 makes a second mapping of the stand-in GPU's pages.
		if (on_gpu && (!setting("SIM_PEER_MEMORY", 0) ||
			       mprotect(start = mremap(start, 0, asked->length, MREMAP_MAYMOVE), asked->length, PROT_READ | PROT_WRITE)))
			return EFAULT;
		struct mr *mr = register_memory((uint64_t)start, asked->length, asked->hca_va, asked->access_flags, -1);
		mr->peer_memory = on_gpu;
		OUT(reg_mr) = (struct ib_uverbs_reg_mr_resp){ mr - fabric->mr, mr->key, mr->key };
		return 0;
	}
	case IB_USER_VERBS_CMD_DEREG_MR:
		if (fabric->mr[IN(dereg_mr).mr_handle].peer_memory)
			munmap((void *)fabric->mr[IN(dereg_mr).mr_handle].start, fabric->mr[IN(dereg_mr).mr_handle].length);
		if (fabric->mr[IN(dereg_mr).mr_handle].dmabuf >= 0)
			close(fabric->mr[IN(dereg_mr).mr_handle].dmabuf);
		return fabric->mr[IN(dereg_mr).mr_handle].pid = 0;
	case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
		return OUT(create_comp_channel).fd = open_channel(), 0;
	case IB_USER_VERBS_CMD_CREATE_CQ:
		return extended ? create_cq((void *)in, (void *)driver_in, (void *)out, (void *)driver_out) :
				  create_cq((void *)in, (void *)(&IN(create_cq) + 1), (void *)out, (void *)(&OUT(create_cq) + 1));
	case IB_USER_VERBS_CMD_DESTROY_CQ:
		forget(own_cqs, &own_cq_count, IN(destroy_cq).cq_handle);
		OUT(destroy_cq).comp_events_reported = events_read(&fabric->cq[IN(destroy_cq).cq_handle]);
		return fabric->cq[IN(destroy_cq).cq_handle].pid = 0;
	case IB_USER_VERBS_CMD_CREATE_QP:
		return create_qp(rail, (void *)in, extended ? (void *)driver_in : (void *)(&IN(create_qp) + 1), (void *)out);
	case IB_USER_VERBS_CMD_MODIFY_QP:
		return modify_qp((void *)in);
	case IB_USER_VERBS_CMD_QUERY_QP:
		OUT(query_qp).qp_state = OUT(query_qp).cur_qp_state = fabric->qp[IN(query_qp).qp_handle].state;
		return 0;
	case IB_USER_VERBS_CMD_DESTROY_QP:
		forget(own_qps, &own_qp_count, IN(destroy_qp).qp_handle);
		return fabric->qp[IN(destroy_qp).qp_handle].pid = 0;
	case IB_USER_VERBS_CMD_ALLOC_PD: case IB_USER_VERBS_CMD_DEALLOC_PD:
	case IB_USER_VERBS_CMD_CREATE_AH: case IB_USER_VERBS_CMD_DESTROY_AH:
		return 0;
	}
	return EOPNOTSUPP;
}

// Of the ioctl interface only dma-buf is offered, so libibverbs sends the rest through write().
static int method(struct ib_uverbs_ioctl_hdr *header)
{
	uint64_t value[16] = { 0 };
	if (header->object_id != UVERBS_OBJECT_MR || header->method_id != UVERBS_METHOD_REG_DMABUF_MR)
		return EPROTONOSUPPORT;
	for (struct ib_uverbs_attr *a = header->attrs; a < header->attrs + header->num_attrs; a++)
		value[a->attr_id % 16] = a->data;
#define GIVEN(name) value[UVERBS_ATTR_REG_DMABUF_MR_##name]
	if ((GIVEN(OFFSET) ^ GIVEN(IOVA)) & 0xfff)
		return EINVAL;
	int fd = dup((int)GIVEN(FD));
	if (fd < 0)
		return EBADF;
	struct mr *mr = register_memory(GIVEN(OFFSET), GIVEN(LENGTH), GIVEN(IOVA), GIVEN(ACCESS_FLAGS), fd);
	mr->unreadable = setting("SIM_GPU_UNREADABLE", 0);
	*(uint32_t *)GIVEN(RESP_LKEY) = *(uint32_t *)GIVEN(RESP_RKEY) = mr->key;
	for (struct ib_uverbs_attr *a = header->attrs; a < header->attrs + header->num_attrs; a++) {
		if (a->attr_id == UVERBS_ATTR_REG_DMABUF_MR_HANDLE)
			a->data = mr - fabric->mr;
		if (a->attr_id >= UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY)
			a->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
	}
	return 0;
}

// ---- The C library's calls that reach a device node, which is /dev/zero underneath ----

static int rail_of_path(const char *path) { return strncmp(path, "/dev/infiniband/uverbs", 22) ? -1 : atoi(path + 22); }
static int is_device(int fd) { return fd >= 0 && fd < MAX_FD && rail_of[fd]; }

int open(const char *path, int flags, ...)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	va_list rest;
	va_start(rest, flags);
	int rail = rail_of_path(path), fd = syscall(SYS_openat, AT_FDCWD, rail < 0 ? path : "/dev/zero", flags, va_arg(rest, int));
	va_end(rest);
	if (rail >= 0 && fd >= 0 && fd < MAX_FD)
		pthread_once(&once, power_on), rail_of[fd] = rail + 1;
	return fd;
}
int open64(const char *path, int flags, ...) __attribute__((alias("open")));
int stat(const char *path, struct stat *out) { return fstatat(AT_FDCWD, rail_of_path(path) < 0 ? path : "/dev/zero", out, 0); }
int close(int fd) { return is_device(fd) ? rail_of[fd] = 0 : 0, syscall(SYS_close, fd); }

// libibverbs reads SYSFS_PATH only where RDMA netlink is missing, and would otherwise list the host's real devices.
int socket(int domain, int type, int protocol)
{
	return domain == AF_NETLINK && protocol == NETLINK_RDMA ? errno = EPROTONOSUPPORT, -1 : syscall(SYS_socket, domain, type, protocol);
}

void *mmap(void *at, size_t length, int protection, int flags, int fd, off_t offset)
{
	return (void *)(is_device(fd) ? syscall(SYS_mmap, at, length, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) :
					syscall(SYS_mmap, at, length, protection, flags, fd, offset));
}

ssize_t write(int fd, const void *bytes, size_t length)
{
	if (!is_device(fd))
		return syscall(SYS_write, fd, bytes, length);
	lock();
	int error = command(rail_of[fd] - 1, bytes);
	unlock();
	return error ? errno = error, -1 : (ssize_t)length;
}

int ioctl(int fd, unsigned long request, ...)
{
	va_list rest;
	va_start(rest, request);
	void *argument = va_arg(rest, void *);
	va_end(rest);
	if (!is_device(fd))
		return syscall(SYS_ioctl, fd, request, argument);
	lock();
	int error = method(argument);
	unlock();
	return error ? errno = error, -1 : 0;
}
