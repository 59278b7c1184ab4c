//! Writing the files that a user names as outputs. Every command goes through here, so the rules are the
//! same for all: an ordinary file is replaced whole or not at all, a stream is written to and never
//! replaced, and no output destroys an input or another output.

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::{AccessFlags, access};
use std::fs::{self, File, Metadata};
use std::io::{self, Error, ErrorKind, Seek, Write};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// In place of a file's name, standard output.
pub const STDOUT: &str = "-";
/// The mode of a new file that holds nothing private.
pub const PUBLIC: u32 = 0o644;
/// How long a named pipe may have no reader.
const READER_TIMEOUT: Duration = Duration::from_secs(10);

/// A file of the command line: what messages call it, such as `--html`, and its path.
pub type FileArgument<'a> = (&'a str, &'a Path);

/// What an output's path leads to.
enum Destination {
    /// A descriptor that this process inherited, such as /dev/stdout, whatever is behind it.
    Descriptor(RawFd),
    /// A named pipe, a character device, or another process's descriptor.
    Stream,
    /// An ordinary file, by its path without links, and its metadata if it exists.
    File(PathBuf, Option<Box<Metadata>>),
}

impl Destination {
    fn of(path: &Path) -> io::Result<Self> {
        if path == Path::new(STDOUT) {
            return Ok(Self::Descriptor(libc::STDOUT_FILENO));
        }
        let old = match path.metadata() {
            Ok(old) => old,
            // A link to a file that does not exist yet stands for that file. A loop gives another error.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let real = in_real_folder(path)?;
                return match real.read_link() {
                    Ok(target) => Self::of(&real.with_file_name("").join(target)),
                    Err(_) => Ok(Self::File(real, None)),
                };
            }
            Err(error) => return Err(error),
        };
        // Links are followed one at a time, since one in /proc/PID/fd stands for an open file, not a name.
        let mut real = in_real_folder(path)?;
        while let (Some(folder), Ok(target)) = (real.parent(), real.read_link()) {
            if folder.starts_with("/proc") && folder.ends_with("fd") {
                let is_ours = folder.starts_with(fs::canonicalize("/proc/self")?);
                let number = real.file_name().and_then(|name| name.to_str()?.parse().ok());
                return Ok(number.filter(|_| is_ours).map_or(Self::Stream, Self::Descriptor));
            }
            real = in_real_folder(&folder.join(target))?;
        }
        match old.file_type() {
            kind if kind.is_fifo() || kind.is_char_device() => Ok(Self::Stream),
            kind if !kind.is_file() => Err(Error::other("it is a folder, a disk or a socket")),
            // The mode is looked at too, since `access` allows root everything.
            _ if old.permissions().readonly() || access(&real, AccessFlags::W_OK).is_err() => {
                Err(Error::other("it is read-only"))
            }
            _ => Ok(Self::File(real, Some(old.into()))),
        }
    }
}

/// `path` with the links in its folder resolved.
fn in_real_folder(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let parts = path.parent().zip(path.file_name()).filter(|_| !path.to_string_lossy().ends_with('/'));
    let (folder, name) = parts.ok_or_else(|| Error::other("it is not the name of a file"))?;
    let missing = |_| Error::other(format!("there is no folder {}", folder.display()));
    Ok(folder.canonicalize().map_err(missing)?.join(name))
}

pub fn is_stdout(path: &Path) -> bool {
    matches!(Destination::of(path), Ok(Destination::Descriptor(libc::STDOUT_FILENO)))
}

/// Whether two paths lead to one file or pipe, by whatever links. A terminal or /dev/null may be shared.
fn same_file(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| {
        let path = if path == Path::new(STDOUT) { Path::new("/dev/stdout") } else { path };
        match path.metadata() {
            Ok(file) if file.is_file() || file.file_type().is_fifo() => Some(Ok((file.dev(), file.ino()))),
            Ok(_) => None,
            Err(_) => match Destination::of(path) {
                Ok(Destination::File(real, _)) => Some(Err(real)),
                _ => None,
            },
        }
    };
    identity(a).is_some_and(|a| Some(a) == identity(b))
}

/// Refuses, before the command runs, any output that cannot be written or that would destroy something.
/// An input may be a folder, which protects all that is in it.
pub fn check(outputs: &[FileArgument], inputs: &[FileArgument]) -> Result<(), String> {
    for (index, &(name, path)) in outputs.iter().enumerate() {
        check_one(path, inputs, &outputs[..index])
            .map_err(|error| format!("cannot write {name} {}: {error}", path.display()))?;
    }
    Ok(())
}

fn check_one(path: &Path, inputs: &[FileArgument], other_outputs: &[FileArgument]) -> io::Result<()> {
    let refuse = |why: String| Err(Error::other(format!("{why}; name another file")));
    let stdin = ("standard input", Path::new("/dev/stdin"));
    let is_inside = |folder: &Path| {
        let both = in_real_folder(path).ok().zip(folder.canonicalize().ok());
        both.is_some_and(|(path, folder)| folder.is_dir() && path.starts_with(folder))
    };
    for (name, input) in inputs.iter().chain([&stdin]) {
        if same_file(path, input) || is_inside(input) {
            return refuse(format!("the command reads it, as {name}"));
        }
    }
    for (name, other) in other_outputs {
        if is_stdout(path) && is_stdout(other) {
            return Err(Error::other(format!("{name} has standard output, so name a file")));
        } else if same_file(path, other) {
            return refuse(format!("{name} writes to it too"));
        }
    }
    match Destination::of(path)? {
        Destination::Descriptor(number) => duplicate(number).map(drop),
        Destination::Stream => Ok(access(path, AccessFlags::W_OK)?),
        Destination::File(real, _) => {
            for (name, stream) in [("output", "/dev/stdout"), ("error", "/dev/stderr")] {
                if same_file(path, Path::new(stream)) {
                    return refuse(format!("standard {name} is redirected to it"));
                }
            }
            fs::remove_file(create_draft(&real, 0o600)?.1)
        }
    }
}

/// `new_mode` is for a file that does not exist yet. One that does keeps its mode and its owner.
pub fn write(path: &Path, bytes: &[u8], new_mode: u32) -> io::Result<()> {
    write_with(path, &|out| out.write_all(bytes), new_mode)
}

/// Writes a file's contents, and may be asked to do so again.
type Contents<'a> = &'a dyn Fn(&mut dyn Write) -> io::Result<()>;

fn fill(file: &File, contents: Contents<'_>) -> io::Result<()> {
    let mut out = io::BufWriter::with_capacity(1 << 16, file);
    contents(&mut out).and_then(|()| out.flush())
}

/// As [`write`], for contents that are too long to hold in memory.
pub fn write_with(path: &Path, contents: Contents<'_>, new_mode: u32) -> io::Result<()> {
    match Destination::of(path)? {
        Destination::Descriptor(number) => fill(&duplicate(number)?, contents),
        Destination::Stream => fill(&open_stream(path)?, contents),
        Destination::File(real, old) => {
            let (draft, draft_path) = create_draft(&real, if old.is_some() { 0o600 } else { new_mode })?;
            let replaced = replace(&real, old.as_deref(), (draft, &draft_path), contents);
            let _ = fs::remove_file(draft_path);
            replaced
        }
    }
}

/// An empty file beside `path`. Writing there and renaming means that a full disk leaves the old file.
fn create_draft(path: &Path, mode: u32) -> io::Result<(File, PathBuf)> {
    let draft = path.with_file_name(format!(".rdmakit-{:016x}", crate::random::word()));
    let file = File::options().write(true).create_new(true).mode(mode).open(&draft);
    Ok((file.map_err(|error| Error::other(format!("its folder takes no new file: {error}")))?, draft))
}

fn replace(
    path: &Path,
    old: Option<&Metadata>,
    draft: (File, &Path),
    contents: Contents<'_>,
) -> io::Result<()> {
    let (draft, draft_path) = draft;
    fill(&draft, contents)?;
    draft.sync_all()?;
    if let Some(old) = old {
        // Only root can give a file away, so another user's file keeps its owner only if written in place.
        if fchown(&draft, Some(old.uid()), Some(old.gid())).is_err() {
            // The draft has shown that there is room, and gives it up to the file.
            draft.set_len(0)?;
            let mut file = File::options().write(true).open(path)?;
            fill(&file, contents)?;
            return file.stream_position().and_then(|end| file.set_len(end));
        }
        draft.set_permissions(old.permissions())?;
    }
    fs::rename(draft_path, path)
}

/// Unlike opening /dev/fd/N anew, this shares the position in the file, and works on a socket.
fn duplicate(number: RawFd) -> io::Result<File> {
    #[allow(unsafe_code)]
    // SAFETY: the descriptor is standard output, or `Destination::of` has just found it open. It stays open:
    // `check` accepts only inherited descriptors, as it runs first, and the program never closes those.
    let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
    if fcntl(descriptor, FcntlArg::F_GETFL)? & libc::O_ACCMODE == libc::O_RDONLY {
        return Err(Error::other("it is open only for reading"));
    }
    Ok(descriptor.try_clone_to_owned()?.into())
}

fn open_stream(path: &Path) -> io::Result<File> {
    let deadline = Instant::now() + READER_TIMEOUT;
    loop {
        // Without O_NONBLOCK, opening a named pipe would wait for a reader for ever.
        match File::options().append(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path) {
            Ok(file) => return Ok(fcntl(&file, FcntlArg::F_SETFL(OFlag::O_APPEND)).map(|_| file)?),
            Err(error) if error.raw_os_error() != Some(libc::ENXIO) => return Err(error),
            Err(_) if Instant::now() > deadline => return Err(Error::other("nothing reads from it")),
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}
