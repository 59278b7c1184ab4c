//! What stands before a message: the prefixes of launchers and loggers, a library's header, a time stamp.

use super::pattern::{Fields, Pattern};
use crate::explain::event::{HostName, Writer};
use crate::explain::time::Time;
use std::ops::Range;
use std::time::{Duration, UNIX_EPOCH};

const MONTHS: [&str; 12] =
    ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];

/// They stack in any order. The fields are those of [`Writer`], and a `word` is a host if it looks like one.
pub static PREFIXES: [Pattern; 15] = [
    // PyTorch, and torchrun with --tee
    Pattern::new(r"^ *\[rank(?<rank>\d+)\]:"),
    Pattern::new(r"^ *\[[a-z_]+(?<local_rank>\d+)\]:"),
    // srun -l, and MPICH's -prepend-rank
    Pattern::new(r"^ *(?<task>\d{1,6}): "),
    Pattern::new(r"^ *\[(?<task>\d{1,6})\] "),
    // Open MPI
    Pattern::new(r"^ *\[[^\], ]{1,80},(?<task>\d{1,6})\](?:\[(?<host>[\w.-]+):\d+\])? ?<std(?:out|err)>:"),
    Pattern::new(r"^ *\[(?<host>[A-Za-z][\w.-]*):\d+\] "),
    // kubectl logs --prefix, and docker compose
    Pattern::new(r"^ *\[pod/(?<host>[\w.-]+)/[\w.-]+\] "),
    Pattern::new(r"^(?<host>[a-z][\w.-]*[-_]\d+) +\| "),
    // Ray
    Pattern::new(r"^ *\([^()]{0,80}?(?<task>pid=\d{1,8}(?:, ip=(?<host>[\w.:]{1,45}))?)\) "),
    // syslog and journalctl
    Pattern::new(concat!(
        r"^ *(?:[A-Z][a-z]{2} +\d+ [\d:.]{8,}|\d{4}-\d\d-\d\dT[\d:.,+Z-]+|\[ *\d+\.\d+\]) ",
        r"(?<host>[\w.-]+) (?:kernel|[\w./-]+\[\d+\]):",
    )),
    Pattern::new(r"^ *[A-Z][a-z]{2} +\d+ [\d:.]{8,} (?<host>[a-z][\w.-]*) [\w./-]+: "),
    // Time stamps, and the stream that a container's runtime adds
    Pattern::new(r"^ *\[?\d{4}-\d\d-\d\d[T ][\d:.,+Z-]+\]?(?: std(?:out|err) [FP])?"),
    Pattern::new(r"^ *\[(?: *\d+\.\d+|\w{3} \w{3} +\d+ [\d:]{8} \d{4})\]"),
    // pdsh, clush and DeepSpeed
    Pattern::new(r"^ *(?<host>\d+\.\d+\.\d+\.\d+): "),
    Pattern::new(r"^ *(?<word>[A-Za-z0-9][A-Za-z0-9.-]*): "),
];

/// The words before a colon that are programs, levels or files.
static NOT_A_HOST: Pattern = Pattern::new(concat!(
    r"^(?:[A-Z][A-Za-z]*|.*(?:Error|Exception|Warning)|.*\.(?:log|out|err|txt|gz|py|sh|c|cc|cpp)|[\d.]+|",
    r"mlx\d|nvme\w*|kernel|srun|sbatch|slurm\w*|mpirun|mpiexec|libibverbs|librdmacm|libfabric|rping|",
    r"python[\d.]*|bash|sh|error|warning|info|debug|fatal|stdout|stderr|client|server)$",
));

/// The header of NCCL, RCCL and NVSHMEM, or else that of UCX.
static HEADER: Pattern = Pattern::new(concat!(
    r"(?<host>[A-Za-z0-9][\w.-]*):(?<pid>\d+):\d+ \[-?\d+\] ",
    r"|\[(?<ucx_host>[A-Za-z0-9][\w.-]*):(?<ucx_pid>\d+) *:[\w-]+ *(?::\d+ *)?\] ",
));
/// A time of day has the form of a header, with the hour in the place of the host.
static HOUR: Pattern = Pattern::new(r"^(?:[\d-]+[T_])?\d\d?(?:-\d+)*$");

/// Loggers write a place in their source in the form of a host and its process, as in `[launch.py:138:main]`.
static SOURCE_FILE: Pattern = Pattern::new(r"^[\w-]+\.(?:py|sh|c|cc|cpp|cu|h|hpp|go|rs|java)$");

static STAMP: Pattern = Pattern::new(concat!(
    r"(?:\d{4}[-/](?<month>\d\d)[-/](?<day>\d\d)[T ]",
    r"|\b[IWEF](?:20\d\d)?(?<glog_month>\d\d?)(?<glog_day>\d\d) ",
    r"|\b(?<month_name>[A-Z][a-z]{2}) +(?<syslog_day>\d\d?) )(?<clock>\d\d:\d\d:\d\d(?:[.,]\d{1,9})?)",
    r"|\[ *(?<seconds>\d{1,10}\.\d{6})\]",
));

/// Who wrote `line`, as far as its prefixes tell, and what follows them.
pub fn writer(mut line: &str, file: usize) -> (Writer, &str) {
    let mut writer = Writer { file, ..Writer::default() };
    while let Some(prefix) = PREFIXES.iter().find_map(|prefix| prefix.find(line)) {
        let is =
            |field, pattern: &Pattern| prefix.text(field).is_some_and(|text| pattern.find(text).is_some());
        if is("word", &NOT_A_HOST) || is("host", &SOURCE_FILE) {
            break;
        }
        writer.host = writer.host.or_else(|| prefix.host("host").or_else(|| prefix.host("word")));
        writer.task = writer.task.or_else(|| prefix.text("task").map(Into::into));
        writer.rank = writer.rank.or(prefix.parse("rank"));
        writer.local_rank = writer.local_rank.or(prefix.parse("local_rank"));
        line = &line[prefix.range().end..];
    }
    (writer, line.trim_start())
}

pub struct Header {
    pub host: Option<HostName>,
    pub pid: Option<u32>,
    pub range: Range<usize>,
}

/// The libraries' headers in `line`. There are several where processes wrote at the same moment.
pub fn headers(line: &str) -> Vec<Header> {
    let header = |found: Fields| {
        let (host, pid) = if found.has("host") { ("host", "pid") } else { ("ucx_host", "ucx_pid") };
        let name = found.text(host)?;
        let is_host = HOUR.find(name).is_none() && SOURCE_FILE.find(name).is_none();
        is_host.then(|| Header { host: found.host(host), pid: found.parse(pid), range: found.range() })
    };
    HEADER.find_all(line).filter_map(header).collect()
}

/// The first time stamp in `text`. It is the outermost logger's, so all lines of a file have the same clock.
pub fn time(text: &str) -> Option<Time> {
    /// No host stays up this long, and no log is from before it.
    const FIRST_DATE: f64 = 1e9;
    let stamp = STAMP.find(text)?;
    if let Some(seconds) = stamp.parse::<f64>("seconds") {
        let date = || humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_secs_f64(seconds));
        return if seconds < FIRST_DATE { Some(Time::SinceBoot(seconds)) } else { time(&date().to_string()) };
    }
    let named = || Some(MONTHS.iter().position(|name| Some(*name) == stamp.text("month_name"))? + 1);
    let month = stamp.parse("month").or(stamp.parse("glog_month")).or_else(named)?;
    let day = ["day", "glog_day", "syslog_day"].iter().find_map(|field| stamp.parse(field))?;
    Time::on(month, day, stamp.text("clock")?)
}

/// The time since boot, which the kernel puts on its lines whatever other stamp they are given.
pub fn uptime(text: &str) -> Option<f64> {
    STAMP.find_all(text).find_map(|stamp| stamp.parse("seconds"))
}
