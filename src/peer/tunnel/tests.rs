//! Tests of a tunnel between two threads, with its channel on the soft device.

use super::*;
use crate::host::inventory::Inventory;
use crate::model::Pair;
use crate::path::HostView;
use std::sync::{Arc, mpsc};

const WAIT: Duration = Duration::from_secs(30);

/// Has a server echo ten messages, and returns what the relay carried. The channel spoils the answer that
/// follows `lasts` good ones.
fn echo(lasts: u8) -> Vec<Part> {
    let view = HostView {
        inventory: Inventory::soft(),
        pick: Default::default(),
        control: Some([127, 0, 0, 1].into()),
        routes: Default::default(),
        selection: None,
    };
    let path = crate::path::fixtures::best(&Pair { local: view.clone(), remote: view });
    let (relayed, (to_client, at_client), (to_server, at_server)) =
        (Arc::new(Mutex::new(Vec::new())), mpsc::channel(), mpsc::channel());
    let ends = |to: mpsc::Sender<_>, inbox| {
        let relayed = Arc::clone(&relayed);
        let send = move |part, body: &[u8]| {
            relayed.lock().push(part);
            to.send((part, body.to_vec())).map_err(|_| ControlError::Closed)
        };
        RelayEnds { send: Box::new(send), inbox }
    };
    let (client, server) = (ends(to_server, at_client), ends(to_client, at_server));
    let server = std::thread::spawn(move || {
        let (devices, (_, opening)) = (TunnelDevices::default(), server.inbox.recv().unwrap());
        let tunnel = Tunnel::server(server, serde_json::from_slice(&opening).unwrap(), &devices).unwrap();
        for count in 0..10 {
            let message = tunnel.receive(WAIT).unwrap().unwrap();
            if count == lasts {
                let state = &mut *tunnel.0.lock();
                // The channel takes the answer, under a number with which the client cannot read it.
                state.direct.as_mut().unwrap().send(99, &message).unwrap();
                state.sent.push(message);
            } else {
                tunnel.send(message).unwrap();
            }
        }
        tunnel
    });
    let (devices, opening) = (TunnelDevices::default(), |offer| serde_json::to_vec(&offer).unwrap());
    let tunnel = Tunnel::client(client, Some((&path, &devices)), WAIT, &opening).unwrap();
    for count in 0..10 {
        tunnel.send(vec![count; 5000]).unwrap();
        assert_eq!(tunnel.receive(WAIT).unwrap().unwrap(), [count; 5000]);
    }
    drop(server.join().unwrap());
    relayed.lock().clone()
}

#[test]
fn a_working_path_carries_its_own_session() {
    assert_eq!(echo(u8::MAX), [Part::Open, Part::Accept]);
}

#[test]
fn a_session_goes_on_through_the_relay_from_the_message_that_was_spoilt() {
    assert_eq!(echo(4)[2..5], [Part::Fallback(4), Part::Fallback(5), Part::Message(4)]);
}
