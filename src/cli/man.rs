//! `rdmakit man`: writes the manual pages, from the same definitions as `--help`.

use super::{Arguments, Usage};
use crate::host::output;
use crate::report;
use clap::{Args, Command, CommandFactory};
use clap_mangen::roff::{Roff, roman};
use std::path::PathBuf;
use std::process::ExitCode;

/// Write the manual pages, for packagers
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit man share/man/man1")]
pub struct Man {
    /// Where the pages go; it is made if it is missing
    dir: PathBuf,
}

impl Man {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        let mut program = Arguments::command().disable_help_subcommand(true);
        // Building gives each command its full name, such as `rdmakit-check`.
        program.build();
        for command in program.get_subcommands().filter(|one| !one.is_hide_set()).chain([&program]) {
            let path = self.dir.join(format!("{}.1", command.get_display_name().unwrap_or("rdmakit")));
            std::fs::create_dir_all(&self.dir)
                .and_then(|()| output::write(&path, &page(command)?, output::PUBLIC))
                .map_err(|error| Usage(format!("cannot write {}: {error}", path.display())))?;
        }
        Ok(report::done())
    }
}

fn page(command: &Command) -> std::io::Result<Vec<u8>> {
    let mut page = Vec::new();
    // The generator would run the examples together as one paragraph.
    clap_mangen::Man::new(command.clone().after_help(None::<&str>))
        .source(concat!("rdmakit ", env!("CARGO_PKG_VERSION")))
        .render(&mut page)?;
    let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let mut rest = Roff::new();
    rest.control("SH", ["EXAMPLES"]);
    let (examples, notes) = help.split_once("\n\n").unwrap_or((&help, ""));
    for example in examples.lines().skip(1).map(str::trim) {
        let (line, remark) = example.split_once("  ").unwrap_or((example, ""));
        rest.control("TP", []).text([roman(line)]).text([roman(remark.trim())]);
    }
    if !notes.is_empty() {
        rest.control("SH", ["NOTES"]).text([roman(notes)]);
    }
    rest.to_writer(&mut page)?;
    Ok(page)
}
