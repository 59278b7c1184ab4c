//! Serves `GET /metrics` to Prometheus. One thread polls all connections, each of which gets one answer and
//! has a deadline, so slow or idle clients hold up neither other clients nor the sampling.

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// With more connections than this, the oldest is dropped. A real client needs only a moment.
const MOST_CONNECTIONS: u64 = 256;
const LONGEST_REQUEST: usize = 8 << 10;
/// The time for sending the request, and the same again for taking the answer.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long to leave the listening socket alone when the process is out of descriptors.
const BACK_OFF: Duration = Duration::from_millis(50);
/// Few enough that connections already taken are served before a flood pushes them out.
const ACCEPTED_AT_ONCE: usize = 8;

const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

struct Connection {
    stream: TcpStream,
    deadline: Instant,
    stage: Stage,
}

enum Stage {
    Reading(Vec<u8>),
    /// The head, the body, and how many bytes of the two have been sent.
    Writing(String, Arc<str>, usize),
    /// Closing with bytes unread would reset the connection, and the client could lose the answer.
    Draining(usize),
}

/// Starts to answer on `listener`, which must not block, with the text that `metrics` gives.
pub fn serve(listener: TcpListener, metrics: impl Fn() -> Arc<str> + Send + 'static) -> io::Result<()> {
    // Sampling needs descriptors too.
    let most = (crate::host::resources::free().descriptors / 4).clamp(1, MOST_CONNECTIONS) as usize;
    let mut connections = VecDeque::new();
    let run = move || {
        loop {
            turn(&listener, &mut connections, most, &metrics);
        }
    };
    std::thread::Builder::new().name("metrics".into()).spawn(run).map(drop)
}

fn turn(
    listener: &TcpListener,
    connections: &mut VecDeque<Connection>,
    most: usize,
    metrics: &dyn Fn() -> Arc<str>,
) {
    let first_deadline = connections.iter().map(|connection| connection.deadline).min();
    let left =
        first_deadline.map(|time| time.saturating_duration_since(Instant::now()).as_millis() as u16 + 1);
    let wanted = connections.iter().map(|connection| {
        let event = if matches!(connection.stage, Stage::Writing(..)) {
            PollFlags::POLLOUT
        } else {
            PollFlags::POLLIN
        };
        PollFd::new(connection.stream.as_fd(), event)
    });
    let mut fds: Vec<_> = wanted.chain([PollFd::new(listener.as_fd(), PollFlags::POLLIN)]).collect();
    if poll(&mut fds, PollTimeout::from(left)).is_err() {
        return std::thread::sleep(BACK_OFF);
    }
    let mut ready = fds.iter().map(|fd| fd.any().unwrap_or(true)).collect::<Vec<_>>().into_iter();
    let now = Instant::now();
    connections.retain_mut(|connection| {
        let is_ready = ready.next() == Some(true);
        now < connection.deadline && (!is_ready || connection.advance(metrics))
    });
    for _ in 0..ACCEPTED_AT_ONCE {
        match listener.accept().and_then(|(stream, _)| stream.set_nonblocking(true).map(|()| stream)) {
            Ok(stream) => {
                connections.push_back(Connection {
                    stream,
                    deadline: now + TIMEOUT,
                    stage: Stage::Reading(Vec::new()),
                });
                if connections.len() > most {
                    // An answer that is on its way has the better claim.
                    let idle =
                        connections.iter().position(|other| !matches!(other.stage, Stage::Writing(..)));
                    connections.remove(idle.filter(|&index| index < most).unwrap_or(0));
                }
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(_) => return std::thread::sleep(BACK_OFF),
        }
    }
}

impl Connection {
    /// Makes one read or write, and returns whether the connection is to be kept.
    fn advance(&mut self, metrics: &dyn Fn() -> Arc<str>) -> bool {
        let mut bytes = [0; 2048];
        let moved = match &self.stage {
            Stage::Writing(head, body, sent) => self.stream.write(match sent.checked_sub(head.len()) {
                None => &head.as_bytes()[*sent..],
                Some(of_body) => &body.as_bytes()[of_body..],
            }),
            _ => self.stream.read(&mut bytes),
        };
        let len = match moved {
            Ok(len @ 1..) => len,
            Ok(0) => return false,
            Err(error) => return matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        };
        match &mut self.stage {
            Stage::Reading(request) => {
                request.extend(&bytes[..len]);
                if let Some(answer) = answer(request, metrics) {
                    (self.stage, self.deadline) = (answer, Instant::now() + TIMEOUT);
                }
            }
            Stage::Writing(head, body, sent) => {
                *sent += len;
                if *sent == head.len() + body.len() {
                    self.stage = Stage::Draining(0);
                    return self.stream.shutdown(Shutdown::Write).is_ok();
                }
            }
            Stage::Draining(drained) => {
                *drained += len;
                return *drained < 16 * LONGEST_REQUEST;
            }
        }
        true
    }
}

/// The answer to a request, or `None` while more of it is to come.
fn answer(bytes: &[u8], metrics: &dyn Fn() -> Arc<str>) -> Option<Stage> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request.parse(bytes);
    let path = request.path.and_then(|path| path.split('?').next());
    let status = match (parsed, request.method, path) {
        (Ok(httparse::Status::Partial), ..) if bytes.len() <= LONGEST_REQUEST => return None,
        (Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders), ..) => {
            "431 Request Header Fields Too Large"
        }
        (Err(_), ..) => "400 Bad Request",
        (_, Some("GET" | "HEAD"), Some("/metrics")) => "200 OK",
        (_, Some("GET" | "HEAD"), _) => "404 Not Found",
        _ => "405 Method Not Allowed",
    };
    let (kind, body) = match status {
        "200 OK" => (METRICS_TYPE, metrics()),
        _ => ("text/plain", format!("{status}; this server answers GET /metrics\n").into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nAllow: GET, HEAD\r\nConnection: \
         close\r\n\r\n",
        body.len()
    );
    Some(Stage::Writing(head, if request.method == Some("HEAD") { "".into() } else { body }, 0))
}
