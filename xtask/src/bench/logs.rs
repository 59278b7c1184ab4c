//! Makes large job logs, and measures how fast and in how much memory `explain` reads them.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::child::Child;

pub const GB: u64 = 1_000_000_000;
/// `N` stands for a host's number.
const ERROR: &str = "gpu-N:4100:4188 [3] transport/net_ib.cc:2121 NCCL WARN NET/IB: Got completion from \
                     peer 10.0.0.9<44016> with status=12 opcode=0 len=0 vendor err 129 (Send) hca mlx5_3";

/// About a megabyte of a healthy job's output.
fn healthy_lines() -> String {
    let lines = |step: u32| {
        let (host, rank) = (step % 64, step % 512);
        format!(
            "{host}: [2025-03-04 10:11:{:02}] iteration {step}/500000 | consumed samples: {} | elapsed time \
             per iteration (ms): {}.4 | learning rate: 1.2E-04 | lm loss: 2.{step} | grad norm: \
             0.{rank}\n{host}: gpu-{host}:4100:4100 [3] NCCL INFO AllReduce: opCount {step:x} sendbuff \
             0x7f3a5{step:x} count 26214400 datatype 9 op 0 root 0 comm 0x5612f0a41c80 [nranks=512] stream \
             0x5612f0b1\n{host}: gpu-{host}:4100:4188 [3] NCCL INFO Channel 02/0 : {rank}[3] -> 7[7] via \
             P2P/CUMEM\n",
            step % 60,
            step * 2048,
            2000 + step % 97,
        )
    };
    (0..2400).map(lines).collect()
}

/// A folder with a log of healthy lines and a few errors. It is removed on drop.
pub struct Log(PathBuf);

impl Log {
    pub fn write(bytes: u64) -> Result<Self> {
        let log = Self(std::env::temp_dir().join(format!("rdmakit-bench-log-{}", std::process::id())));
        fs::create_dir(&log.0)?;
        let (mut file, block) = (File::create(log.0.join("job.log"))?, healthy_lines());
        for index in 0..bytes.div_ceil(block.len() as u64) {
            file.write_all(block.as_bytes())?;
            if index % 100 == 0 {
                writeln!(file, "{}", ERROR.replacen('N', &index.to_string(), 1))?;
            }
        }
        file.sync_all()?;
        Ok(log)
    }

    /// Runs `script`, in which `explain` is the program under `time`. Gives its seconds and its peak in MB.
    fn run(&self, rdmakit: &Path, script: &str) -> Result<(f64, f64)> {
        let explain = r#"explain() { command time -qf %M "$RDMAKIT" explain --json "$@"; test $? = 1; }"#;
        let mut command = Command::new("bash");
        command.current_dir(&self.0).env("RDMAKIT", rdmakit).env("ERROR", ERROR);
        let ended = Child::start(command.args(["-c", &format!("{explain}; {script}")]))?.wait()?;
        ensure!(ended.stdout.contains("transfer-failed"), "the error was not found: {}", ended.stdout);
        let kib = ended.stderr.lines().last().and_then(|line| line.parse::<f64>().ok());
        Ok((ended.elapsed.as_secs_f64(), kib.context("`time` gave no size")? * 1024.0 / 1e6))
    }

    pub fn explain_seconds(&self, rdmakit: &Path) -> Result<f64> {
        Ok(self.run(rdmakit, "explain job.log")?.0)
    }

    pub fn grep_seconds(&self) -> Result<f64> {
        let mut grep = Command::new("grep");
        grep.args(["-c", "Got completion"]).arg(self.0.join("job.log"));
        Ok(Child::start(&mut grep)?.wait()?.elapsed.as_secs_f64())
    }

    /// The peak memory in MB when what `source` prints, and then one error, is piped in.
    pub fn peak_mb(&self, rdmakit: &Path, source: &str) -> Result<f64> {
        Ok(self.run(rdmakit, &format!(r#"{{ {source}; echo " $ERROR"; }} | explain"#))?.1)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
