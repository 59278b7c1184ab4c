//! Runs the program on trees in sysfs' own layout.

pub use crate::sysfs::Tree;
use serde_json::Value;
use std::fs;
use std::process::Command;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_rdmakit");
/// The root port, the card, the device and the port of [`Tree::roce`] and [`Tree::infiniband`].
pub const BRIDGE: &str = "sys/devices/pci0000:00/0000:00:01.0";
pub const CARD: &str = "sys/bus/pci/devices/0000:01:00.0";
pub const DEVICE: &str = "sys/class/infiniband/mlx5_0";
pub const PORT: &str = "sys/class/infiniband/mlx5_0/ports/1";

pub struct Ran {
    pub status: i32,
    pub report: Value,
}

pub fn run(command: &mut Command) -> Ran {
    let output = command.arg("--json").output().unwrap();
    let report = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    Ran { status: output.status.code().unwrap(), report }
}

impl Ran {
    /// Checks the findings, each given as a severity and an id, and the exit status that the first implies.
    #[track_caller]
    pub fn finds(self, expected: &[&str]) -> Self {
        let findings = self.report["findings"].as_array().unwrap();
        let name = |finding: &Value| ["severity", "id"].map(|key| finding[key].as_str().unwrap()).join(" ");
        assert_eq!(findings.iter().map(name).collect::<Vec<_>>(), expected, "{findings:#?}");
        assert!(findings.iter().all(|finding| finding["fix"] != ""), "{findings:#?}");
        let status = match expected.first().copied().unwrap_or_default() {
            "error bad-usage" => 2,
            "error no-such-device" | "error unsupported" => 3,
            first => first.starts_with("error").into(),
        };
        assert_eq!(self.status, status);
        self
    }

    #[track_caller]
    pub fn saying(self, text: &str) -> Self {
        assert!(self.report["findings"].to_string().contains(text), "{:#}", self.report["findings"]);
        self
    }

    pub fn port(&self) -> &Value {
        &self.report["devices"][0]["ports"][0]
    }
}

impl Tree {
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        command.args(words.split(' ')).arg("--sysroot").arg(self.0.path()).current_dir(self.0.path());
        command
    }

    pub fn run(&self, words: &str) -> Ran {
        run(&mut self.command(words))
    }

    #[track_caller]
    pub fn finds(&self, expected: &[&str]) -> Ran {
        self.run("doctor").finds(expected)
    }

    /// Audits the tree's snapshot with what only a running machine could have added to it.
    pub fn with(&self, change: impl FnOnce(&mut Value)) -> Ran {
        self.run("doctor --record snapshot.json");
        let mut snapshot = serde_json::from_slice(&fs::read(self.path("snapshot.json")).unwrap()).unwrap();
        change(&mut snapshot);
        self.write("snapshot.json", snapshot.to_string()).replay("snapshot.json")
    }

    pub fn replay(&self, file: &str) -> Ran {
        run(Command::new(PROGRAM).args(["doctor", "--replay"]).arg(self.path(file)))
    }
}
