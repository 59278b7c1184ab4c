//! `rdmakit key`: prints a new shared key.

use super::Usage;
use crate::peer::key;
use crate::report;
use clap::Args;
use std::fs::{File, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::process::ExitCode;

/// Print a new key for `serve` and its clients
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit key > rdmakit.key    the file is made readable by you alone")]
pub struct Key {}

impl Key {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        let key = key::Key::generate()?;
        // After `> FILE`, the shell has usually made the file readable by others, and `--key-file` would
        // refuse it. If the mode cannot be changed here, that refusal says what to do.
        let _ = std::io::stdout().as_fd().try_clone_to_owned().map(File::from).and_then(|out| {
            let is_new_file = out.metadata().is_ok_and(|file| file.is_file() && file.len() == 0);
            if is_new_file { out.set_permissions(Permissions::from_mode(0o600)) } else { Ok(()) }
        });
        report::print(&format!("{}\n", key.reveal()));
        Ok(report::done())
    }
}
