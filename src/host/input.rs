//! Reading the files that a user names as inputs: in any editor's encoding, and with a limit on the wait.

use nix::poll::{PollFd, PollFlags, poll};
use std::fs::{File, Metadata};
use std::io::{self, BufRead, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

/// How soon a wait notices Ctrl-C.
const POLL_MS: u16 = 100;
/// How long a named pipe may have no writer.
const WRITER_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a pipe's writer, such as the command behind `<(...)`, may send nothing.
const SILENCE: Duration = Duration::from_secs(10);

/// A file or a pipe that is open for reading.
pub struct Input {
    file: File,
    has_deadline: bool,
}

impl Input {
    pub fn open(path: &Path) -> io::Result<Self> {
        // Merely opening a device can act on it.
        let kind = path.metadata()?.file_type();
        if !kind.is_file() && !kind.is_fifo() {
            let what = if kind.is_dir() { "a directory" } else { "a device or a socket" };
            return Err(io::Error::other(format!("it is {what}, and not a file or a pipe")));
        }
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        Ok(Self { file, has_deadline: true })
    }

    /// Standard input has no deadline, since its writer may be a test that runs for hours.
    pub fn stdin() -> io::Result<Self> {
        Ok(Self { file: io::stdin().as_fd().try_clone_to_owned()?.into(), has_deadline: false })
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        self.file.metadata()
    }
}

impl Read for Input {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let started = Instant::now();
        while !crate::interrupt::requested() {
            if poll(&mut [PollFd::new(self.file.as_fd(), PollFlags::POLLIN)], POLL_MS).unwrap_or(0) > 0 {
                return self.file.read(out);
            } else if !self.has_deadline || started.elapsed() < WRITER_TIMEOUT {
                continue;
            }
            // A pipe that nobody has opened for writing reads as ended, though it does not poll so.
            match self.file.read(out) {
                Ok(0) => return Err(io::Error::other("it is a pipe that nothing writes to")),
                Err(error) if error.kind() == ErrorKind::WouldBlock && started.elapsed() > SILENCE => {
                    return Err(io::Error::other(format!("the pipe was silent for {} s", SILENCE.as_secs())));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
        Err(io::Error::other("interrupted"))
    }
}

/// All of `from`, if that is at most `most` bytes. Bytes that are not text become U+FFFD.
pub fn text(from: impl Read, most: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if from.take(most + 1).read_to_end(&mut bytes)? as u64 > most {
        return Err(io::Error::other(format!(
            "it is longer than the limit of {}",
            crate::units::bytes(most)
        )));
    }
    let text = match utf16(&bytes) {
        Some(unit) => {
            String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
        }
        None => String::from_utf8_lossy(&bytes).into_owned(),
    };
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Skips lines until one starts with `{`, and returns whether one does within `most` bytes.
pub fn skip_to_json(from: &mut impl BufRead, most: u64) -> io::Result<bool> {
    let mut at_line_start = true;
    for _ in 0..most {
        match from.fill_buf()?.first() {
            None => break,
            Some(b'{') if at_line_start => return Ok(true),
            Some(b'\n' | b'\r') => at_line_start = true,
            Some(byte) => at_line_start &= byte.is_ascii_whitespace(),
        }
        from.consume(1);
    }
    Ok(false)
}

/// The decoder of 16-bit units, if a text that begins with `start` is UTF-16. Without a byte-order mark,
/// this relies on every input format starting with an ASCII character.
pub fn utf16(start: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    match start {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => Some(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => Some(u16::from_be_bytes),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        for saved in ["a\r\né", "\u{feff}a\r\né"] {
            let wide = |unit: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(unit).collect();
            for bytes in [saved.as_bytes().to_vec(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
                assert_eq!(text(&bytes[..], 10).unwrap(), "a\r\né");
            }
        }
    }
}
