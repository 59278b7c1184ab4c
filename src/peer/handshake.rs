//! The start of a control connection: versions, then a Noise handshake.
//!
//! The server speaks first. Each side sends a preamble: the magic, the highest protocol version that
//! it knows, and whether it has a key. Both use the lower version. The preambles are Noise's prologue,
//! so nobody in between can change them. The pattern is `NNpsk0` with a key and `NN` without.

use super::control::ControlConnection;
use super::key::Key;
use super::pipe::{Deadline, Duplex, Pipe};
use crate::model::HandshakeError;

pub(super) const MAGIC: &[u8; 8] = b"rdmakit\0";
const VERSION: u8 = 1;
const HANDSHAKE_FRAME: usize = 48;

pub(super) type Preamble = [u8; MAGIC.len() + 2];

impl From<snow::Error> for HandshakeError {
    fn from(error: snow::Error) -> Self {
        Self::Control(error.into())
    }
}

pub(super) fn preamble(key: Option<&Key>) -> Preamble {
    let mut bytes = [0; _];
    bytes[..MAGIC.len()].copy_from_slice(MAGIC);
    bytes[MAGIC.len()..].copy_from_slice(&[VERSION, key.is_some().into()]);
    bytes
}

fn is_keyed(preamble: &Preamble) -> bool {
    preamble[MAGIC.len() + 1] != 0
}

/// Reads the peer's preamble, after up to `noise` bytes that a login shell's start-up files may have printed.
fn read_preamble(from: &mut Pipe, noise: usize, deadline: Deadline) -> Result<Preamble, HandshakeError> {
    let (mut bytes, mut matched, mut skipped): (Preamble, _, _) = ([0; _], 0, 0);
    while matched < MAGIC.len() {
        from.read_exact(&mut bytes[matched..=matched], deadline)?;
        if bytes[matched] == MAGIC[matched] {
            matched += 1;
            continue;
        }
        skipped += matched + 1;
        // The magic's first letter occurs in it only once.
        (bytes[0], matched) = (MAGIC[0], usize::from(bytes[matched] == MAGIC[0]));
        if skipped > noise {
            return Err(HandshakeError::Stranger);
        }
    }
    from.read_exact(&mut bytes[MAGIC.len()..], deadline)?;
    if bytes[MAGIC.len()] == 0 { Err(HandshakeError::Stranger) } else { Ok(bytes) }
}

pub(super) fn start(
    key: Option<&Key>,
    [server, client]: [Preamble; 2],
    initiator: bool,
) -> Result<snow::HandshakeState, HandshakeError> {
    match (is_keyed(&server), is_keyed(&client)) {
        (true, false) => return Err(HandshakeError::KeyNeeded),
        (false, true) => return Err(HandshakeError::ServerIsOpen),
        _ => {}
    }
    let prologue = [server, client].concat();
    let builder = match key {
        Some(key) => {
            snow::Builder::new("Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s".parse()?).psk(0, key.bytes())?
        }
        None => snow::Builder::new("Noise_NN_25519_ChaChaPoly_BLAKE2s".parse()?),
    };
    let builder = builder.prologue(&prologue)?;
    Ok(if initiator { builder.build_initiator() } else { builder.build_responder() }?)
}

pub(super) fn next_frame(noise: &mut snow::HandshakeState) -> Result<Vec<u8>, HandshakeError> {
    let mut frame = [0; 2 * HANDSHAKE_FRAME];
    let len = noise.write_message(&[], &mut frame)?;
    Ok(frame[..len].into())
}

fn speak(noise: &mut snow::HandshakeState, to: &mut Pipe, deadline: Deadline) -> Result<(), HandshakeError> {
    Ok(to.write_frame(&next_frame(noise)?, deadline)?)
}

fn listen(
    noise: &mut snow::HandshakeState,
    from: &mut Pipe,
    deadline: Deadline,
) -> Result<(), HandshakeError> {
    let frame = from.read_frame(deadline)?;
    noise.read_message(&frame, &mut vec![0; frame.len()]).map(drop).map_err(|_| HandshakeError::WrongKey)
}

pub(super) fn as_client(
    Duplex(mut from, mut to): Duplex,
    key: Option<&Key>,
    noise: usize,
    deadline: Deadline,
) -> Result<ControlConnection, HandshakeError> {
    let server = read_preamble(&mut from, noise, deadline)?;
    to.write_all(&preamble(key), deadline)?;
    let mut noise = start(key, [server, preamble(key)], true)?;
    speak(&mut noise, &mut to, deadline)?;
    listen(&mut noise, &mut from, deadline)?;
    Ok(ControlConnection::start(Duplex(from, to), noise.into_stateless_transport_mode()?)?)
}

/// Answers a client. The first message of a keyed handshake can be replayed, so the client has shown that it
/// holds the key only once a message has come over the connection.
pub(super) fn as_server(
    Duplex(mut from, mut to): Duplex,
    key: Option<&Key>,
    deadline: Deadline,
) -> Result<ControlConnection, HandshakeError> {
    to.write_all(&preamble(key), deadline)?;
    let client = read_preamble(&mut from, 0, deadline)?;
    let mut noise = start(key, [preamble(key), client], false)?;
    if let Err(rejection) = listen(&mut noise, &mut from, deadline) {
        // An answer that cannot decrypt tells the client more than a closed connection would.
        let _ = to.write_frame(&[], deadline);
        return Err(rejection);
    }
    speak(&mut noise, &mut to, deadline)?;
    Ok(ControlConnection::start(Duplex(from, to), noise.into_stateless_transport_mode()?)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    fn meet(
        server_key: Option<&Key>,
        client_key: Option<&Key>,
        banner: &str,
        noise: usize,
    ) -> [Result<ControlConnection, HandshakeError>; 2] {
        let (mut server, client) = UnixStream::pair().unwrap();
        server.write_all(banner.as_bytes()).unwrap();
        let deadline = Deadline::of(Duration::from_secs(20));
        std::thread::scope(|scope| {
            let serving = scope.spawn(|| as_server(Duplex::of_socket(server).unwrap(), server_key, deadline));
            let client = as_client(Duplex::of_socket(client).unwrap(), client_key, noise, deadline);
            [serving.join().unwrap(), client]
        })
    }

    #[test]
    fn equal_keys_give_a_link_that_carries_long_messages() {
        let key = Key::generate().unwrap();
        let [server, client] = meet(Some(&key), Some(&key), "", 0).map(Result::unwrap);
        let message = "x".repeat(300_000);
        client.send(&message).unwrap();
        assert_eq!(server.receive::<String>(Deadline::of(Duration::from_secs(20))).unwrap(), message);
        drop(client);
        assert!(matches!(
            server.receive::<String>(Deadline::of(Duration::from_secs(20))),
            Err(crate::model::ControlError::Closed)
        ));
    }

    #[test]
    fn both_sides_learn_why_they_do_not_match() {
        let (a, b) = (Key::generate().unwrap(), Key::generate().unwrap());
        assert!(matches!(
            meet(Some(&a), Some(&b), "", 0),
            [Err(HandshakeError::WrongKey), Err(HandshakeError::WrongKey)]
        ));
        assert!(matches!(
            meet(Some(&a), None, "", 0),
            [Err(HandshakeError::KeyNeeded), Err(HandshakeError::KeyNeeded)]
        ));
        assert!(matches!(
            meet(None, Some(&a), "", 0),
            [Err(HandshakeError::ServerIsOpen), Err(HandshakeError::ServerIsOpen)]
        ));
    }

    #[test]
    fn a_login_banner_is_skipped_only_where_one_is_expected() {
        assert!(matches!(meet(None, None, "welcome to rdmakit's lab, user r", 100), [Ok(_), Ok(_)]));
        assert!(matches!(meet(None, None, "SSH-2.0-OpenSSH", 0), [Err(_), Err(HandshakeError::Stranger)]));
    }
}
