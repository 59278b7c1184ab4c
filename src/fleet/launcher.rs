//! Reads this process's rank, and where rank 0 is, from the variables that Slurm, MPI or Kubernetes set.

use crate::model::Target;
use crate::model::hostlist::{self, MOST_HOSTS};

/// The variables for rank and size, innermost launcher first: mpirun and torchrun inherit Slurm's.
/// Kubeflow's RANK counts pods and its WORLD_SIZE processes, so its PET variables come before those.
const LAUNCHERS: [(&str, &str); 7] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PET_NODE_RANK", "PET_NNODES"),
    ("RANK", "WORLD_SIZE"),
    (POD_INDEX, "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
];

/// A pod's number in a Kubernetes Indexed Job.
const POD_INDEX: &str = "JOB_COMPLETION_INDEX";

#[derive(Clone, Debug)]
pub struct RankInfo {
    pub rank: u32,
    pub size: u32,
    /// The job's id, which keeps apart two jobs that share a key and a port. It is no secret.
    pub job: String,
    /// What the scheduler calls this host.
    pub node: Option<String>,
    /// The hosts that the launcher started ranks on, if it says.
    pub nodes: Vec<String>,
    /// Rank 0, if the launcher names it.
    pub coordinator: Option<Target>,
}

/// `None` if no launcher started this process.
pub fn rank_info(variable: impl Fn(&str) -> Option<String>) -> Result<Option<RankInfo>, String> {
    let given = |name: &str| variable(name).filter(|value| !value.is_empty());
    let get = |name: &str| match name {
        // torchrun has read the PET variables, and numbers the processes that it starts by itself.
        "PET_NNODES" if given("TORCHELASTIC_RUN_ID").is_some() => None,
        "PET_NNODES" => given(name).map(|nodes| elastic_pod_count(&nodes, given).unwrap_or(nodes)),
        "MASTER_ADDR" | "MASTER_PORT" => given(name).or_else(|| given(&format!("PET_{name}"))),
        _ => given(name),
    };
    let Some((rank_name, size_name)) =
        LAUNCHERS.into_iter().find(|(rank, size)| get(rank).and(get(size)).is_some())
    else {
        return match get(POD_INDEX) {
            Some(_) => Err("in an Indexed Job, set WORLD_SIZE to the Job's number of completions".into()),
            None => Ok(None),
        };
    };
    let number = |name: &str, end: usize| {
        let text = get(name).unwrap_or_default();
        let number = text.trim().parse::<u32>().ok().filter(|&number| (number as usize) < end);
        number.ok_or(format!("{name} is `{text}`, and not a number below {end}"))
    };
    let size = number(size_name, MOST_HOSTS + 1)?;
    let rank = number(rank_name, size as usize)?;
    let list = |name| get(name).and_then(|text| hostlist::parse(&text).ok());
    // mpirun starts its daemons in a step of their own, which leaves out the host that it runs on.
    let step_is_ours = get("SLURM_PROCID") == get(rank_name)
        && !rank_name.starts_with("OMPI")
        && get("SLURM_STEP_NUM_TASKS").or(get("SLURM_NTASKS")) == get(size_name);
    let step = list("SLURM_STEP_NODELIST").filter(|_| step_is_ours).unwrap_or_default();
    let all_here =
        ["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"].iter().any(|name| get(name) == get(size_name));
    // Under other launchers MASTER_ADDR is left over from a training job, and need not be their rank 0.
    let has_master = ["RANK", "PET_NODE_RANK", POD_INDEX].contains(&rank_name);
    let coordinator = match get("MASTER_ADDR").filter(|_| has_master) {
        Some(address) => {
            let target: Target = address.parse().map_err(|why| format!("MASTER_ADDR: {why}"))?;
            // torchrun's own store listens on MASTER_PORT.
            let port = get("MASTER_PORT").filter(|_| get("TORCHELASTIC_RUN_ID").is_none());
            let port = port.map(|_| number("MASTER_PORT", 1 << 16)).transpose()?;
            Some(Target { port: target.port.or(port.map(|port| port as u16)), ..target })
        }
        None if all_here => Some(Target { user: None, host: "127.0.0.1".into(), port: None }),
        None => step
            .first()
            .cloned()
            .or_else(|| list("SLURM_JOB_NODELIST").or(list("SLURM_NODELIST"))?.into_iter().next()),
    };
    Ok(Some(RankInfo {
        rank,
        size,
        job: get("SLURM_JOB_ID").or(get("PMIX_NAMESPACE")).unwrap_or_default(),
        node: get("SLURMD_NODENAME")
            .filter(|_| step_is_ours)
            .or(get("NODE_NAME").filter(|_| rank_name == POD_INDEX)),
        nodes: step.into_iter().map(|target| target.host).collect(),
        coordinator,
    }))
}

/// How many pods an elastic job has now, if `nodes` is such a job's `MIN:MAX`.
fn elastic_pod_count(nodes: &str, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let (least, most) = nodes.split_once(':')?;
    let number = |name| variable(name)?.parse::<u32>().ok();
    // For `auto` and other words, Kubeflow counts one process in each pod.
    let pods =
        number("WORLD_SIZE").and_then(|size| size.checked_div(number("PET_NPROC_PER_NODE").unwrap_or(1)));
    pods.map(|pods| pods.to_string()).or((least == most).then(|| most.into()))
}

#[cfg(test)]
mod tests {
    fn rank_info(variables: &str) -> Result<Option<String>, String> {
        let value =
            |name: &str| variables.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        Ok(super::rank_info(|name| value(name).map(String::from))?.map(|rank_info| {
            let coordinator = rank_info.coordinator.map(|target| (target.host, target.port));
            format!("{}/{} {coordinator:?}", rank_info.rank, rank_info.size)
        }))
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let slurm = "SLURM_PROCID=1 SLURM_NTASKS=3 SLURM_STEP_NODELIST=n[02-04] SLURM_JOB_NODELIST=n[01-04]";
        let mpi = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4";
        for (variables, expected) in [
            (slurm.into(), r#"1/3 Some(("n02", None))"#),
            (format!("{slurm} {mpi}"), r#"2/4 Some(("n01", None))"#),
            (format!("{slurm} MASTER_ADDR=old MASTER_PORT=1"), r#"1/3 Some(("n02", None))"#),
            (format!("{mpi} MASTER_ADDR=old"), "2/4 None"),
            (mpi.into(), "2/4 None"),
            (format!("{mpi} OMPI_COMM_WORLD_LOCAL_SIZE=4"), r#"2/4 Some(("127.0.0.1", None))"#),
            ("PMI_RANK=0 PMI_SIZE=2".into(), "0/2 None"),
            (
                "RANK=1 WORLD_SIZE=2 MASTER_ADDR=job-0 MASTER_PORT=29500".into(),
                r#"1/2 Some(("job-0", Some(29500)))"#,
            ),
        ] {
            assert_eq!(rank_info(&variables).unwrap().unwrap(), expected, "{variables}");
        }
        assert_eq!(rank_info("RANK=1"), Ok(None));
    }

    #[test]
    fn kubeflow_has_a_rank_for_each_pod() {
        let pod = "RANK=1 WORLD_SIZE=16 PET_NODE_RANK=1 PET_NPROC_PER_NODE=8 MASTER_ADDR=m MASTER_PORT=23";
        for (variables, expected) in [
            (format!("{pod} PET_NNODES=2"), r#"1/2 Some(("m", Some(23)))"#),
            (format!("{pod} PET_NNODES=1:4"), r#"1/2 Some(("m", Some(23)))"#),
            (format!("{pod} PET_NNODES=2 TORCHELASTIC_RUN_ID=x"), r#"1/16 Some(("m", None))"#),
            ("PET_NODE_RANK=2 PET_NNODES=3:3 PET_MASTER_ADDR=m".into(), r#"2/3 Some(("m", None))"#),
        ] {
            assert_eq!(rank_info(&variables).unwrap().unwrap(), expected, "{variables}");
        }
        assert!(rank_info("PET_NODE_RANK=0 PET_NNODES=1:4").unwrap_err().contains("PET_NNODES is `1:4`"));
    }

    #[test]
    fn a_pod_of_an_indexed_job_is_a_rank() {
        let pod = rank_info("JOB_COMPLETION_INDEX=3 WORLD_SIZE=4 MASTER_ADDR=mesh-0.mesh");
        assert_eq!(pod.unwrap().unwrap(), r#"3/4 Some(("mesh-0.mesh", None))"#);
        assert!(rank_info("JOB_COMPLETION_INDEX=3").unwrap_err().contains("set WORLD_SIZE"));
    }

    #[test]
    fn nonsense_is_refused() {
        for variables in [
            "RANK=2 WORLD_SIZE=2",
            "RANK=x WORLD_SIZE=2",
            "RANK=0 WORLD_SIZE=99999999",
            "RANK=0 WORLD_SIZE=2 MASTER_ADDR=-x",
        ] {
            assert!(rank_info(variables).is_err(), "{variables}");
        }
    }
}
