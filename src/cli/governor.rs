//! The `--governor` option, which keeps the CPUs at full clock during a test or while `serve` runs.

use super::Usage;
use crate::host::governor::{self, PerformanceGovernor};
use crate::host::tree::Node;
use crate::report::{escape, print_error};
use clap::Args;
use std::io::{Error, ErrorKind};

#[derive(Args)]
pub struct Governor {
    /// Keep this host's CPUs at full clock meanwhile, and restore them afterwards; needs root
    #[arg(long, value_name = "GOVERNOR", value_parser = ["performance"], help_heading = "This host")]
    governor: Option<String>,
}

fn complain(error: &Error) {
    print_error(&format!("warning: cannot restore the CPU governors: {}\n", escape(&error.to_string())));
}

impl Governor {
    /// Raises the CPU governors until the result is dropped. With or without the option, this first restores
    /// any that a killed run left raised.
    pub fn apply(&self) -> Result<Option<PerformanceGovernor>, Usage> {
        let root = Node::this_machine();
        match governor::recover(&root) {
            Ok(true) => {
                print_error("note: restored the CPU governors that a killed run had left at performance\n")
            }
            Ok(false) => {}
            Err(error) => complain(&error),
        }
        if self.governor.is_none() {
            return Ok(None);
        } else if governor::current(&root).is_empty() {
            print_error("note: this host's CPUs have no governor, so --governor changes nothing\n");
            return Ok(None);
        }
        PerformanceGovernor::start(&root, complain).map(Some).map_err(|error| {
            let hint = if error.kind() == ErrorKind::PermissionDenied { "; only root may" } else { "" };
            Usage(format!("--governor cannot change the CPU governors: {error}{hint}"))
        })
    }
}
