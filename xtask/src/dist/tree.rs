//! Lays out the files that both packages install: program, services, files for monitoring, links, manual
//! pages and docs.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo;
use crate::tool::Tool;

/// The files that name the program by its full path.
pub const WITH_PROGRAM_PATH: [&str; 3] = [
    "lib/systemd/system/rdmakit.service",
    "lib/systemd/system/rdmakit-watch.service",
    "share/rdmakit/node-problem-detector.json",
];
pub const ZSH_COMPLETION: &str = "share/zsh/site-functions/_rdmakit";

/// Writes the files below `prefix`. `generator` is an rdmakit that can run on this machine.
pub fn lay_out(prefix: &Path, program: &[u8], generator: &Path, notices: &str) -> Result<()> {
    let source = cargo::workspace();
    put_program(&prefix.join("bin/rdmakit"), program)?;
    for unit in ["rdmakit.service", "rdmakit-watch.service"] {
        put(&prefix.join("lib/systemd/system").join(unit), fs::read(source.join("packaging").join(unit))?)?;
    }
    for entry in fs::read_dir(source.join("packaging/monitoring"))? {
        let entry = entry?;
        let (place, contents) =
            (prefix.join("share/rdmakit").join(entry.file_name()), fs::read(entry.path())?);
        if contents.starts_with(b"#!") { put_program(&place, &contents) } else { put(&place, contents) }?;
    }

    // Links named as perftest's commands: off PATH so as not to hide perftest, and relative for any prefix.
    let compat = prefix.join("lib/rdmakit/compat");
    // Setting PATH silences `link`'s advice to add the directory to it.
    Command::new(generator).arg("link").arg(&compat).env("PATH", &compat).quick()?;
    for link in fs::read_dir(&compat)?.collect::<Result<Vec<_>, _>>()? {
        fs::remove_file(link.path())?;
        symlink("../../../bin/rdmakit", link.path())?;
    }

    Command::new(generator).arg("man").arg(prefix.join("share/man/man1")).quick()?;
    for (shell, place) in [
        ("bash", "share/bash-completion/completions/rdmakit"),
        ("zsh", ZSH_COMPLETION),
        ("fish", "share/fish/vendor_completions.d/rdmakit.fish"),
    ] {
        put(&prefix.join(place), Command::new(generator).args(["completions", shell]).quick()?)?;
    }

    // The docs keep the checkout's layout, so that the links between them work.
    let doc = prefix.join("share/doc/rdmakit");
    let mut pages = ["README.md", "LICENSE-MIT", "LICENSE-APACHE"].map(|name| source.join(name)).to_vec();
    for entry in fs::read_dir(source.join("docs"))? {
        pages.push(entry?.path());
    }
    for page in pages {
        put(&doc.join(page.strip_prefix(source)?), fs::read(&page)?)?;
    }
    put(&doc.join("THIRD-PARTY-LICENSES"), notices)
}

pub fn put(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    fs::create_dir_all(path.parent().context("a file needs a directory")?)?;
    fs::write(path, contents).with_context(|| format!("writing {}", path.display()))
}

pub fn put_program(path: &Path, contents: &[u8]) -> Result<()> {
    put(path, contents)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
}
