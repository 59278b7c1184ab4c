//! Packs the files under the staging directory's `usr` into a tarball and a Debian package.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::elf::Architecture;
use super::tree::{WITH_PROGRAM_PATH, ZSH_COMPLETION, put, put_program};
use super::{GLIBC, VERSION};
use crate::cargo;
use crate::tool::Tool;

/// Makes the tarball, which is to be unpacked into `/usr/local`.
pub fn tarball(stage: &Path, architecture: Architecture, out: &Path) -> Result<PathBuf> {
    let name = format!("rdmakit-{VERSION}-{}-linux", architecture.kernel);
    let (top, file) = (stage.join(&name), out.join(format!("{name}.tar.gz")));
    Command::new("cp").arg("-a").arg(stage.join("usr")).arg(&top).quick()?;
    for file in WITH_PROGRAM_PATH.map(|file| top.join(file)) {
        put(&file, fs::read_to_string(&file)?.replace("/usr/bin/rdmakit", "/usr/local/bin/rdmakit"))?;
    }
    // List no directories, so that unpacking leaves the modes and links of existing ones alone.
    let members = Command::new("find").current_dir(stage).args([&name, "!", "-type", "d"]).quick()?;
    let mut members: Vec<_> = members.lines().collect();
    members.sort_unstable();
    let mut tar = Command::new("tar");
    tar.current_dir(stage).args(["--owner=0", "--group=0", "--numeric-owner", "-czf"]);
    tar.arg(&file).args(members).slow()?;
    fs::remove_dir_all(top)?;
    Ok(file)
}

/// Makes the Debian package. This rearranges `stage`, so the tarball must be made first.
pub fn deb(stage: &Path, architecture: Architecture, out: &Path) -> Result<PathBuf> {
    let (usr, source) = (stage.join("usr"), cargo::workspace().join("packaging/debian"));
    Command::new("gzip").arg("-9nr").arg(usr.join("share/man")).quick()?;
    fs::rename(
        usr.join(ZSH_COMPLETION).parent().context("no directory")?,
        usr.join("share/zsh/vendor-completions"),
    )?;
    put(&usr.join("share/doc/rdmakit/copyright"), fs::read(source.join("copyright"))?)?;

    let sums = ["usr", "-type", "f", "-exec", "md5sum", "{}", "+"];
    put(&stage.join("DEBIAN/md5sums"), Command::new("find").current_dir(stage).args(sums).quick()?)?;
    for script in ["postinst", "prerm", "postrm"] {
        put_program(&stage.join("DEBIAN").join(script), &fs::read(source.join(script))?)?;
    }
    let size = Command::new("du").args(["-sk", "--apparent-size"]).arg(&usr).quick()?;
    let control = fs::read_to_string(source.join("control"))?
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", architecture.debian)
        .replace("@MAINTAINER@", &maintainer())
        .replace("@SIZE@", size.split_whitespace().next().context("du gave no size")?)
        .replace("@GLIBC@", GLIBC);
    put(&stage.join("DEBIAN/control"), control)?;

    let file = out.join(format!("rdmakit_{VERSION}_{}.deb", architecture.debian));
    // Ubuntu's default is zstd, which Debian's dpkg reads only from 12 on.
    Command::new("dpkg-deb").args(["--root-owner-group", "-Zxz", "--build"]).arg(stage).arg(&file).slow()?;
    Ok(file)
}

/// The package's maintainer, from the variables that Debian's own tools read.
fn maintainer() -> String {
    let name = env::var("DEBFULLNAME").unwrap_or_else(|_| "The rdmakit contributors".into());
    env::var("DEBEMAIL").map_or(name.clone(), |address| format!("{name} <{address}>"))
}
