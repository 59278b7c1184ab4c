//! `rdmakit completions`: prints the script with which a shell completes commands and options.

use super::{Arguments, Usage};
use crate::{compat, report};
use clap::{Args, Command, CommandFactory, ValueEnum};
use std::process::ExitCode;

/// Print the script with which a shell completes commands and options
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit completions bash > ~/.local/share/bash-completion/completions/rdmakit
  rdmakit completions fish > ~/.config/fish/completions/rdmakit.fish")]
pub struct Completions {
    /// The shell
    shell: Shell,
}

/// The shells that the packages have scripts for. clap knows more, but each would have to be kept working.
#[derive(Clone, Copy, ValueEnum)]
enum Shell {
    Bash,
    Zsh,
    Fish,
}

impl Completions {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        let shell = match self.shell {
            Shell::Bash => clap_complete::Shell::Bash,
            Shell::Zsh => clap_complete::Shell::Zsh,
            Shell::Fish => clap_complete::Shell::Fish,
        };
        // The generator would offer the hidden commands, and does not know perftest's.
        let mut program = Command::new("rdmakit")
            .version(env!("CARGO_PKG_VERSION"))
            .subcommands(Arguments::command().get_subcommands().filter(|one| !one.is_hide_set()).cloned())
            .subcommands(compat::names().map(Command::new));
        // The generator panics if a write fails, so it writes to memory.
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut program, "rdmakit", &mut script);
        report::print(&String::from_utf8_lossy(&script));
        Ok(report::done())
    }
}
