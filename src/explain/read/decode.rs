//! Turns a log as it was saved, compressed or in UTF-16, into a stream of plain bytes.

use flate2::read::MultiGzDecoder;
use std::io::{self, Cursor, Read};

const GZIP: &[u8] = b"\x1f\x8b\x08";
/// Formats in which no line could be found, and the command that unpacks each.
const PACKED: [(&[u8], &str, &str); 6] = [
    (b"\x28\xb5\x2f\xfd", "zstd", "zstd -dc"),
    (b"\xfd7zXZ\0", "xz", "xz -dc"),
    (b"BZh", "bzip2", "bzip2 -dc"),
    (b"PK\x03\x04", "zip", "unzip -p"),
    (b"\x04\x22\x4d\x18", "lz4", "lz4 -dc"),
    (b"LPKSHHRH", "systemd's journal", "journalctl --file"),
];

/// Fails if `from` is in a format that cannot be read. Other errors come when the result is read.
pub fn decode<'a>(from: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let (start, whole) = peek(Box::new(from));
    let (start, whole) =
        if start.starts_with(GZIP) { peek(Box::new(MultiGzDecoder::new(whole))) } else { (start, whole) };
    let twice = (GZIP, "gzip twice over", "gzip -dc");
    if let Some((_, format, command)) = PACKED.iter().chain([&twice]).find(|row| start.starts_with(row.0)) {
        return Err(io::Error::other(format!(
            "it is in the format of {format}; use `{command} FILE | rdmakit explain`"
        )));
    }
    Ok(Box::new(PlainText { from: whole, recent: Vec::new(), has_packed_part: false }))
}

/// The first bytes of `from`, and a reader of all of it, which repeats any error that was met.
fn peek<'a>(mut from: Box<dyn Read + 'a>) -> (Vec<u8>, Box<dyn Read + 'a>) {
    let mut start = Vec::new();
    if let Err(error) = from.by_ref().take(8).read_to_end(&mut start) {
        from = Box::new(Failed(Some(error)));
    }
    (start.clone(), Box::new(Cursor::new(start).chain(from)))
}

struct Failed(Option<io::Error>);

impl Read for Failed {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().map_or(Ok(0), Err)
    }
}

/// Drops zeros, and ends in an error if a compressed file was joined to the text, as by `cat` or `tar`.
///
/// Only ASCII is looked for, which UTF-16 pads with zeros. Dropping them does no harm to a log that merely
/// has stray bytes, as decoding it would.
struct PlainText<R> {
    from: R,
    /// The end of what has been read, in which a compressed file may have started before its first zero.
    recent: Vec<u8>,
    has_packed_part: bool,
}

/// A joined file starts after the end of a line, or after the zeros that pad an archive.
fn has_packed_part(bytes: &[u8]) -> bool {
    let starts_file = |at: usize| matches!(bytes[..at].last(), Some(b'\n' | 0));
    let mut marks = PACKED.iter().map(|row| row.0).chain([GZIP]);
    marks.any(|mark| memchr::memmem::find_iter(bytes, mark).any(starts_file))
}

impl<R: Read> Read for PlainText<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        const RECENT: usize = 512;
        loop {
            let count = self.from.read(out)?;
            if count == 0 && self.has_packed_part {
                let why = "a part of it is compressed and was skipped; give each log as a file of its own";
                return Err(io::Error::other(why));
            }
            // Plain text has no zeros, and is not searched any further.
            let (block, mut kept) = (&mut out[..count], 0);
            let has_zeros = memchr::memchr(0, block).is_some();
            self.has_packed_part |= has_zeros && has_packed_part(&[&self.recent, &*block].concat());
            self.recent.extend(&block[count.saturating_sub(RECENT)..]);
            self.recent.drain(..self.recent.len().saturating_sub(RECENT));
            if !has_zeros {
                return Ok(count);
            }
            for index in 0..count {
                block[kept] = block[index];
                kept += usize::from(block[index] != 0);
            }
            if kept > 0 {
                return Ok(kept);
            }
        }
    }
}
