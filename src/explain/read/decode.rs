//! Turns a log as it was saved, compressed or in UTF-16, into a stream of plain bytes.

use crate::host::input;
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
    Ok(if input::utf16(&start).is_some() { Box::new(WithoutZeros(whole)) } else { whole })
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

/// Only ASCII is looked for, which UTF-16 pads with zeros. Dropping them does no harm to a log that merely
/// starts with stray bytes, as decoding it would.
struct WithoutZeros<R>(R);

impl<R: Read> Read for WithoutZeros<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        loop {
            let (count, mut kept) = (self.0.read(out)?, 0);
            for index in 0..count {
                out[kept] = out[index];
                kept += usize::from(out[index] != 0);
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
