//! `cargo xtask bench-watch`: what `rdmakit watch` costs on a tree of 16 ports, and whether that stays flat.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::{cargo, wait};

const PORTS: u32 = 16;
const TIMEOUT: Duration = Duration::from_secs(30);
/// The files of an mlx5 port. The sampler lists them, so those that it does not read cost time too.
const COUNTERS: &str = "port_xmit_data port_rcv_data port_xmit_packets port_rcv_packets port_xmit_wait \
                        port_xmit_discards port_rcv_errors symbol_error link_downed link_error_recovery \
                        local_link_integrity_errors excessive_buffer_overrun_errors VL15_dropped";
const HW_COUNTERS: &str = "packet_seq_err out_of_sequence implied_nak_seq_err local_ack_timeout_err \
                           out_of_buffer rnr_nak_retry_err roce_adp_retrans roce_adp_retrans_to np_cnp_sent \
                           np_ecn_marked_roce_packets rp_cnp_handled rp_cnp_ignored rx_icrc_encapsulated \
                           duplicate_request rx_read_requests rx_write_requests rx_atomic_requests \
                           req_cqe_error resp_cqe_error req_cqe_flush_error resp_cqe_flush_error \
                           roce_slow_restart lifespan";

#[derive(clap::Args)]
pub struct Args {
    /// Samples at one a second, over which the CPU time is taken
    #[arg(long, value_name = "N", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Samples at full speed, over which memory and descriptors must stay flat
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(100..))]
    samples: u32,
    /// Measure this rdmakit instead of building one
    #[arg(long, value_name = "PATH")]
    program: Option<PathBuf>,
}

/// A tree in sysfs' layout, which is removed on drop.
struct Tree(PathBuf);

impl Tree {
    fn build() -> Result<Self> {
        let tree = Self(std::env::temp_dir().join(format!("rdmakit-bench-watch-{}", std::process::id())));
        fs::create_dir(&tree.0)?;
        for n in 0..PORTS {
            let mut card = String::from("sys/devices/pci0000:00");
            for hop in 0..4 {
                card += &format!("/0000:{:02x}:00.0", 4 * n + hop);
                tree.put(&format!("{card}/aer_dev_correctable"), "RxErr 0\nTOTAL_ERR_COR 0")?;
                tree.put(&format!("{card}/aer_dev_nonfatal"), "Undefined 0\nTOTAL_ERR_NONFATAL 0")?;
            }
            let (device, netdev) = (format!("{card}/infiniband/mlx5_{n}"), format!("{card}/net/eth{n}"));
            let facts = [("state", "4: ACTIVE"), ("rate", "400 Gb/sec (4X NDR)"), ("link_layer", "Ethernet")];
            for (file, text) in facts {
                tree.put(&format!("{device}/ports/1/{file}"), text)?;
            }
            for (folder, names) in [("counters", COUNTERS), ("hw_counters", HW_COUNTERS)] {
                names
                    .split(' ')
                    .try_for_each(|name| tree.put(&format!("{device}/ports/1/{folder}/{name}"), "10"))?;
            }
            tree.put(&format!("{netdev}/carrier_changes"), "2")?;
            for (link, target) in [
                (format!("{device}/device"), &card),
                (format!("sys/class/infiniband/mlx5_{n}"), &device),
                (format!("sys/class/net/eth{n}"), &netdev),
            ] {
                let link = tree.0.join(link);
                fs::create_dir_all(link.parent().context("no folder")?)?;
                symlink(tree.0.join(target), link)?;
            }
        }
        Ok(tree)
    }

    fn put(&self, file: &str, text: &str) -> Result<()> {
        let path = self.0.join(file);
        fs::create_dir_all(path.parent().context("no folder")?)?;
        Ok(fs::write(path, format!("{text}\n"))?)
    }

    /// Gives one port traffic and loss, so that findings start and end, and takes another away or brings it
    /// back.
    fn stir(&self, round: u32) -> Result<()> {
        let port = format!("sys/class/infiniband/mlx5_{}/ports/1", round % (PORTS - 1));
        self.put(&format!("{port}/counters/port_xmit_data"), &(u64::from(round) << 20).to_string())?;
        self.put(&format!("{port}/hw_counters/packet_seq_err"), &(100 * (round + 1)).to_string())?;
        let [here, away] =
            [format!("sys/class/infiniband/mlx5_{}", PORTS - 1), "away".into()].map(|to| self.0.join(to));
        Ok(if here.exists() { fs::rename(here, away) } else { fs::rename(away, here) }?)
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// A running `watch`, which is killed on drop.
struct Watch {
    child: Child,
    lines: Receiver<std::io::Result<String>>,
    address: String,
}

impl Watch {
    fn start(program: &Path, tree: &Tree, interval: &str) -> Result<Self> {
        let mut command = Command::new(program);
        command
            .args(["watch", "--json", "--listen", "127.0.0.1:0", "--interval", interval, "--sysroot"])
            .arg(&tree.0);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("no pipes")?;
        let (sender, lines) = mpsc::sync_channel(64);
        std::thread::spawn(move || {
            let first = BufReader::new(stderr).lines().take(1);
            first.chain(BufReader::new(stdout).lines()).try_for_each(|line| sender.send(line))
        });
        let mut watch = Self { child, lines, address: String::new() };
        let line = watch.line()?;
        watch.address = line.strip_prefix("listening on ").with_context(|| line.clone())?.into();
        let ports = watch.line()?.matches(r#""rx_gbps":0.0"#).count();
        ensure!(ports == PORTS as usize, "only {ports} ports were sampled");
        Ok(watch)
    }

    fn line(&self) -> Result<String> {
        ensure!(!wait::interrupted(), "interrupted");
        Ok(self.lines.recv_timeout(TIMEOUT).context("watch fell silent")??)
    }

    fn scrape(&self) -> Result<()> {
        let (mut stream, mut answer) = (TcpStream::connect(&self.address)?, String::new());
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n")?;
        stream.read_to_string(&mut answer)?;
        ensure!(answer.contains("rdmakit_port_up"), "no metrics in {answer}");
        Ok(())
    }

    fn entries(&self, folder: &str) -> Result<Vec<PathBuf>> {
        Ok(fs::read_dir(format!("/proc/{}/{folder}", self.child.id()))?
            .flatten()
            .map(|entry| entry.path())
            .collect())
    }

    /// The CPU time of the threads that run now. The scheduler counts it in nanoseconds.
    fn cpu_seconds(&self) -> Result<f64> {
        let of = |task: &PathBuf| -> Result<f64> {
            Ok(fs::read_to_string(task.join("schedstat"))?
                .split(' ')
                .next()
                .unwrap_or_default()
                .parse::<f64>()?
                / 1e9)
        };
        self.entries("task")?.iter().map(of).sum()
    }

    fn megabytes(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let kib = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
        Ok(kib.context("no such field")?.parse::<f64>()? * 1024.0 / 1e6)
    }

    /// The descriptors that are held between samples. A sample opens more for a moment.
    fn descriptors(&self) -> Result<usize> {
        let look = |_| {
            self.line()?;
            Ok(self.entries("fd")?.len())
        };
        Ok((0..20).map(look).collect::<Result<Vec<_>>>()?.into_iter().min().unwrap_or(0))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

pub fn main(args: Args) -> Result<ExitCode> {
    let (program, tree) = (args.program.map_or_else(cargo::build_rdmakit, Ok)?, Tree::build()?);
    let watch = Watch::start(&program, &tree, "1s")?;
    let before = watch.cpu_seconds()?;
    for second in 0..args.seconds {
        if second.is_multiple_of(15) {
            watch.scrape()?;
        }
        watch.line()?;
    }
    let (cpu, peak) = ((watch.cpu_seconds()? - before) / f64::from(args.seconds), watch.megabytes("VmHWM:")?);
    drop(watch);

    let (watch, mut sizes) = (Watch::start(&program, &tree, "1ms")?, Vec::new());
    for sample in 1..=args.samples {
        watch.line()?;
        if sample.is_multiple_of(50) {
            tree.stir(sample / 50).and_then(|()| watch.scrape())?;
        }
        // The first tenth fills the allocator's caches.
        if [args.samples / 10, args.samples].contains(&sample) {
            sizes.push((watch.megabytes("VmRSS:")?, watch.descriptors()?));
        }
    }
    let [(first_mb, first_fds), (last_mb, last_fds)] = sizes[..] else { unreachable!("there are two marks") };
    let (seconds, samples) = (args.seconds, args.samples);
    let rows = [
        (
            format!("CPU for each of {seconds} samples"),
            format!("{:.2} ms, or {:.2}% of a core", 1e3 * cpu, 1e2 * cpu),
            "under 1%",
            cpu < 0.01,
        ),
        ("Peak memory".into(), format!("{peak:.1} MB"), "under 20 MB", peak < 20.0),
        (
            format!("Memory over {samples} samples"),
            format!("{first_mb:.1} to {last_mb:.1} MB"),
            "within 1 MB",
            last_mb < first_mb + 1.0,
        ),
        (
            format!("Descriptors over {samples} samples"),
            format!("{first_fds} to {last_fds}"),
            "flat",
            last_fds <= first_fds,
        ),
    ];
    println!("| `watch --json --listen`, {PORTS} ports | Measured | Target | Met |\n|---|---|---|---|");
    for (what, figure, target, met) in &rows {
        println!("| {what} | {figure} | {target} | {} |", if *met { "yes" } else { "no" });
    }
    println!(
        "\nThe ports are files of a tree. On an adapter each standard counter costs a firmware command too."
    );
    Ok(if rows.iter().all(|row| row.3) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
