//! Files that a reader finds whole or not at all.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Writes beside `path` and renames, so that a full disk or a crash leaves what was there before.
pub fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A rename would replace a link, or /dev/null, and not write through it.
    let path = match path.canonicalize() {
        Ok(real) if real.is_file() => real,
        Err(_) if !path.is_symlink() => path.to_owned(),
        _ => return Err(io::Error::new(ErrorKind::InvalidInput, "it is not an ordinary file")),
    };
    let draft = path.with_file_name(format!(
        ".rdmakit-{:016x}",
        getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?
    ));
    let mut file = File::options().write(true).create_new(true).mode(0o644).open(&draft)?;
    let written =
        file.write_all(bytes).and_then(|()| file.sync_all()).and_then(|()| fs::rename(&draft, &path));
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}
