//! `rdmakit link`: makes the symbolic links through which this program stands in for perftest.

use super::Usage;
use crate::{compat, report};
use clap::Args;
use std::path::PathBuf;
use std::process::ExitCode;

/// Make links to this program named as perftest's commands and ibv_rc_pingpong
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit link ~/bin    with that first on PATH, scripts that call ib_write_bw run rdmakit")]
pub struct LinkCommand {
    /// Where the links go; it is made if it is missing. No file in it is ever replaced
    dir: PathBuf,
}

impl LinkCommand {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        let program = std::env::current_exe()?.canonicalize()?;
        let is_ours = |link: &PathBuf| link.canonicalize().is_ok_and(|target| target == program);
        let links = compat::names().map(|name| self.dir.join(name));
        let missing: Vec<_> = links.filter(|link| !is_ours(link)).collect();
        if let Some(taken) = missing.iter().find(|link| link.symlink_metadata().is_ok()) {
            return Err(Usage(format!(
                "{} exists and is not this program, so no link was made",
                taken.display()
            )));
        }
        for link in missing {
            std::fs::create_dir_all(&self.dir)
                .and_then(|()| std::os::unix::fs::symlink(&program, &link))
                .map_err(|error| Usage(format!("cannot make {}: {error}", link.display())))?;
            report::print(&format!("{} -> {}\n", link.display(), program.display()));
        }
        // Without this advice, a script would go on running the original, and nobody would notice.
        if !compat::names().all(|name| on_path(name).is_some_and(|found| is_ours(&found))) {
            let dir = std::path::absolute(&self.dir)?.display().to_string().replace('\'', r"'\''");
            report::print_error(&format!(
                "PATH does not lead to these links yet; for that, run:\n  export PATH='{dir}':\"$PATH\"\n"
            ));
        }
        Ok(report::done())
    }
}

fn on_path(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(name)).find(|file| file.is_file())
}
