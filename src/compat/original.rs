//! Finds the original program that one of rdmakit's links hides, for a command line that only it can run.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

/// The first program on `PATH` that is called `name` and is not rdmakit.
pub(super) fn on_path(name: &str) -> Option<PathBuf> {
    let own = std::env::current_exe().and_then(|program| program.canonicalize()).ok();
    let is_original = |file: &PathBuf| {
        let runs =
            file.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0);
        let is_ours = |target: PathBuf| target.ends_with("rdmakit") || Some(target) == own;
        runs && !file.canonicalize().is_ok_and(is_ours)
    };
    std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(name)).find(is_original)
}
