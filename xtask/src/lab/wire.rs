//! The messages between xtask and the agent on a lab node. One TCP connection carries one shell command.

use std::io::{self, Read, Write};

const LARGEST_BODY: usize = 1 << 20;

#[derive(Debug, PartialEq)]
pub enum Message {
    Run { directory: String, command: String },
    Signal(i32),
    Started { pid: i32 },
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    Exited { status: i32 },
}

impl Message {
    pub fn write(&self, mut to: impl Write) -> io::Result<()> {
        let (tag, body): (u8, &[u8]) = match self {
            Self::Run { directory, command } => (b'r', &format!("{directory}\0{command}").into_bytes()),
            Self::Signal(signal) => (b'k', &signal.to_be_bytes()),
            Self::Started { pid } => (b'p', &pid.to_be_bytes()),
            Self::Stdout(bytes) => (b'1', bytes),
            Self::Stderr(bytes) => (b'2', bytes),
            Self::Exited { status } => (b'x', &status.to_be_bytes()),
        };
        if body.len() > LARGEST_BODY {
            return Err(malformed());
        }
        to.write_all(&[&[tag][..], &(body.len() as u32).to_be_bytes(), body].concat())
    }

    pub fn read(mut from: impl Read) -> io::Result<Self> {
        let mut header = [0; 5];
        from.read_exact(&mut header)?;
        let [tag, length @ ..] = header;
        let length = u32::from_be_bytes(length) as usize;
        if length > LARGEST_BODY {
            return Err(malformed());
        }
        let mut body = vec![0; length];
        from.read_exact(&mut body)?;
        let number = || body[..].try_into().map(i32::from_be_bytes).map_err(|_| malformed());
        Ok(match tag {
            b'r' => {
                let text = String::from_utf8_lossy(&body);
                let (directory, command) = text.split_once('\0').ok_or_else(malformed)?;
                Self::Run { directory: directory.to_owned(), command: command.to_owned() }
            }
            b'k' => Self::Signal(number()?),
            b'p' => Self::Started { pid: number()? },
            b'1' => Self::Stdout(body),
            b'2' => Self::Stderr(body),
            b'x' => Self::Exited { status: number()? },
            _ => return Err(malformed()),
        })
    }
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "malformed or oversized message")
}
