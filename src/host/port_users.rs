//! Finds who holds queue pairs on a port: processes, with their Slurm job or Kubernetes pod, and kernel
//! modules. This needs no root. A process in a PID namespace that this one cannot see has no id and no name.

use super::netlink::rdma::{self, QpOwner};
use super::timeout::{DEVICE_TIMEOUT, run_one};
use super::tree::Node;
use crate::name::Name;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

/// One holder of queue pairs on one port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortUser {
    /// `None` for a kernel module, and for processes that are out of sight.
    pub pid: Option<u32>,
    /// The process's name, or a kernel module's in brackets. The process chooses it, so escape it to show
    /// it.
    pub command: String,
    pub queue_pairs: u32,
    #[serde(flatten)]
    pub workload: Option<Workload>,
}

/// What a scheduler started a process for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Workload {
    SlurmJob(u64),
    /// `NAMESPACE/NAME`, or the pod's UID where the kubelet's log folders cannot be listed.
    Pod(String),
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SlurmJob(id) => write!(f, "Slurm job {id}"),
            Self::Pod(name) => write!(f, "pod {name}"),
        }
    }
}

/// The users of one of this machine's ports, the one with most queue pairs first. `None` means that the
/// kernel did not tell. The kernel queries each queue pair to answer, so do not ask often.
pub fn of(device: &Name, port: u8) -> Option<Vec<PortUser>> {
    let device = device.clone();
    let read = move || Some(users(&Node::this_machine(), rdma::qp_owners(device.as_str(), port)?));
    run_one(read, DEVICE_TIMEOUT)?
}

fn users(root: &Node, owners: Vec<QpOwner>) -> Vec<PortUser> {
    let mut by_owner = BTreeMap::<_, u32>::new();
    owners.into_iter().for_each(|owner| *by_owner.entry(owner).or_default() += 1);
    let mut users = Vec::<PortUser>::new();
    for (owner, queue_pairs) in by_owner {
        let nameless = |command| PortUser { pid: None, command, queue_pairs, workload: None };
        let user = match owner {
            QpOwner::Thread(id) => process(root, id, queue_pairs),
            QpOwner::Module(name) => nameless(format!("[{name}]")),
            QpOwner::OutOfSight => nameless("(out of sight)".into()),
        };
        match users.iter_mut().find(|known| known.pid.is_some() && known.pid == user.pid) {
            Some(known) => known.queue_pairs += queue_pairs,
            None => users.push(user),
        }
    }
    users.sort_by_key(|user| std::cmp::Reverse(user.queue_pairs));
    users
}

/// The kernel names the thread that made a queue pair, which in NCCL is not the main one.
fn process(root: &Node, thread: u32, queue_pairs: u32) -> PortUser {
    let status = root.at(format!("proc/{thread}/status")).text().unwrap_or_default();
    let pid = status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok());
    let pid = pid.unwrap_or(thread);
    let entry = root.at(format!("proc/{pid}"));
    let command = entry.at("comm").first_line().unwrap_or_else(|| "?".into());
    let groups = entry.at("cgroup").text().unwrap_or_default();
    let job = slurm_job(&groups, &entry).map(Workload::SlurmJob);
    PortUser { pid: Some(pid), command, queue_pairs, workload: job.or_else(|| pod(root, &groups)) }
}

/// Anybody may read a process's cgroups. Where Slurm uses none, only its owner and root can see the job.
fn slurm_job(groups: &str, process: &Node) -> Option<u64> {
    let parts = groups.lines().filter(|line| line.contains("slurm")).flat_map(|line| line.split('/'));
    parts.filter_map(|part| part.strip_prefix("job_")).find_map(|id| id.parse().ok()).or_else(|| {
        let variables = process.at("environ").text()?;
        variables.split('\0').find_map(|variable| variable.strip_prefix("SLURM_JOB_ID=")?.parse().ok())
    })
}

/// A pod's cgroup is `podUID`, or `kubepods-CLASS-podUID.slice` with underscores for the UID's dashes.
fn pod(root: &Node, groups: &str) -> Option<Workload> {
    let is_uid = |text: &&str| text.len() >= 32 && text.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    let groups = groups.replace('_', "-");
    let parts = groups.lines().flat_map(|line| line.split('/'));
    let uid =
        parts.filter_map(|part| Some(part.trim_end_matches(".slice").rsplit_once("pod")?.1)).find(is_uid)?;
    // The kubelet keeps a folder NAMESPACE_NAME_UID for each pod.
    let named = root.at("var/log/pods").children().into_iter().find_map(|folder| {
        let (namespace, name) = folder.name().strip_suffix(uid)?.strip_suffix('_')?.split_once('_')?;
        Some(format!("{}/{}", Name::new(namespace), Name::new(name)))
    });
    Some(Workload::Pod(named.unwrap_or_else(|| uid.into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_are_grouped_into_processes_with_their_job_or_pod() {
        const UID: &str = "0a1b2c3d-0000-4000-8000-123456789abc";
        let tree = tempfile::tempdir().unwrap();
        let slice =
            format!("0::/kubepods.slice/kubepods-burstable-pod{}.slice/c.scope", UID.replace('-', "_"));
        for (path, text) in [
            ("proc/11/status", "Name:\tNCCL Service\nTgid:\t10\n"),
            ("proc/10/comm", "python\n"),
            ("proc/10/cgroup", "0::/system.slice/slurmstepd.scope/job_77/step_0/user/task_0\n"),
            ("proc/20/cgroup", "4:memory:/slurm/uid_1000/job_78/step_batch\n"),
            ("proc/30/environ", "MY_SLURM_JOB_ID=1\0SLURM_JOB_ID=79\0"),
            ("proc/40/cgroup", &slice),
            (&format!("var/log/pods/ml_trainer-0_{UID}/log"), ""),
            ("proc/50/cgroup", "3:cpu:/kubepods/besteffort/podffffffff-0000-4000-8000-123456789abc/c\n"),
            ("proc/60/cgroup", "0::/user.slice/job_5/podman-1.scope\n"),
        ] {
            let path = tree.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let threads = [20, 11, 10, 11, 30, 40, 50, 60].map(QpOwner::Thread);
        let owners = threads.into_iter().chain([QpOwner::Module("nvme_rdma".into()), QpOwner::OutOfSight]);
        let line = |user: PortUser| {
            let workload = user.workload.map(|workload| format!(" {workload}")).unwrap_or_default();
            format!("{} {} {}{workload}", user.pid.unwrap_or(0), user.command, user.queue_pairs)
        };
        assert_eq!(
            users(&Node::root(tree.path()), owners.collect()).into_iter().map(line).collect::<Vec<_>>(),
            [
                "10 python 3 Slurm job 77",
                "20 ? 1 Slurm job 78",
                "30 ? 1 Slurm job 79",
                "40 ? 1 pod ml/trainer-0",
                "50 ? 1 pod ffffffff-0000-4000-8000-123456789abc",
                "60 ? 1",
                "0 [nvme_rdma] 1",
                "0 (out of sight) 1"
            ]
        );
    }
}
