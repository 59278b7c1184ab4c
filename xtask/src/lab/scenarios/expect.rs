//! Helpers for lab scenarios: run rdmakit on a node, and check its verdict and first finding.

use anyhow::{Result, ensure};
use serde_json::Value;
use std::time::Duration;

use crate::lab::job::Background;
use crate::lab::node::Node;

pub const SERVE_PORT: u16 = 18520;
/// A wrapper that runs a command as a user with no privileges.
pub const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";
const KEY: &str = "rk1-0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
/// An operator in an outage must have an answer within this time, whatever the fault.
const TIMEOUT: Duration = Duration::from_secs(30);

/// An rdmakit command line with the lab's key. `prefix` is a wrapper such as `prlimit`, or empty.
pub fn wrapped(prefix: &str, words: &str) -> String {
    format!("RDMAKIT_KEY={KEY} exec {prefix} rdmakit {words} --json")
}

pub fn rdmakit(words: &str) -> String {
    wrapped("", words)
}

pub fn serve(node: &Node) -> Result<Background> {
    node.serve(rdmakit("serve"), SERVE_PORT)
}

pub fn results(report: &Value) -> &[Value] {
    report["results"].as_array().map_or(&[], Vec::as_slice)
}

pub fn report(node: &Node, command: &str, status: i32) -> Result<Value> {
    node.within(TIMEOUT).run(command)?.exits(status)?.json()
}

/// Runs rdmakit and expects the verdict `pass`, which allows notes but no warnings.
pub fn passes(node: &Node, words: &str) -> Result<Value> {
    let report = report(node, &rdmakit(words), 0)?;
    ensure!(report["verdict"] == "pass", "rdmakit {words}: {report:#}");
    Ok(report)
}

/// A report whose first finding is the expected one.
pub struct Diagnosis(pub Value);

impl Diagnosis {
    pub fn new(report: Value, verdict: &str, id: &str) -> Result<Self> {
        ensure!(
            report["verdict"] == verdict && report["findings"][0]["id"] == id,
            "expected {verdict} for {id}: {report:#}"
        );
        Ok(Self(report))
    }

    /// Fails unless the first finding has `text` in its summary, evidence or fix.
    pub fn says(self, text: &str) -> Result<Self> {
        ensure!(self.0["findings"][0].to_string().contains(text), "expected {text:?}: {:#}", self.0);
        Ok(self)
    }

    pub fn on(self, side: &str) -> Result<Self> {
        ensure!(self.0["findings"][0]["side"] == side, "expected the side {side}: {:#}", self.0);
        Ok(self)
    }
}

pub fn fails(node: &Node, words: &str, status: i32, id: &str) -> Result<Diagnosis> {
    Diagnosis::new(report(node, &rdmakit(words), status)?, "fail", id)
}

pub fn warns(node: &Node, words: &str, id: &str) -> Result<Diagnosis> {
    Diagnosis::new(report(node, &rdmakit(words), 0)?, "warn", id)
}
