//! A connection through the inspector: the guest's TLS hello or HTTP, and the server's response.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agentvm::broker::firewall::Firewall;
use rustix::event::{PollFd, PollFlags};
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use super::Body;
use crate::cell::Cell;
use crate::firewall::{self, PEER, SECRET};
use crate::input::{contains, script, steps};

const PORTS: [u16; 3] = [80, 443, 8080];
/// In a response, these stand for the two halves of an echo of the secret.
const HALVES: [u8; 2] = [0xe1, 0xe2];
/// Keeps an echo out of a WebSocket frame's header, where only a server that meant to would put it.
const ECHO_LEAD: &str = "the-key-is-";
/// HTTP/2 has no half-close, so both ends wait for this much silence before they go on.
const LULL: Duration = Duration::from_millis(20);

struct Server {
    socket: TcpStream,
    heard: Vec<u8>,
    has_answered: bool,
}

pub fn prepare(cell: Cell) -> Body {
    let listeners = PORTS.map(|port| {
        let listener = cell.namespaces.as_peer(|| TcpListener::bind((PEER, port)).unwrap());
        listener.set_nonblocking(true).map(|()| listener).unwrap()
    });
    let (config, secret_reader) = firewall::config(Vec::new());
    let firewall = Firewall::start(config).unwrap();
    Box::new(move |input| {
        let _alive = (&cell, &secret_reader);
        let mut steps = steps(input);
        let [mut request, response] = [(); 2].map(|()| steps.next().unwrap_or_default());
        let listener = &listeners[request.index(PORTS.len())];
        if has_secret(input) {
            return false;
        }
        let seen = exchange(&firewall, listener, request.0, response.0, |_| ());
        assert!(!contains(&seen, SECRET.as_bytes()), "{}", seen.escape_ascii());
        // How far HTTP/2 gets depends on the machine's load.
        !seen.is_empty() && (is_http2(request.0) || !contains(&seen, b"agentvm: "))
    })
}

/// libFuzzer learns the secret from comparisons, and its own copy may go anywhere.
pub fn has_secret(input: &[u8]) -> bool {
    contains(input, &SECRET.as_bytes()[..4])
}

/// Returns what the guest gets. `on_lull` is shown that so far, whenever all is quiet.
pub fn exchange(
    firewall: &Firewall,
    listener: &TcpListener,
    request: &[u8],
    response: &[u8],
    mut on_lull: impl FnMut(&[u8]),
) -> Vec<u8> {
    let mut guest = firewall::dial(firewall, listener.local_addr().unwrap().port());
    guest.write_all(request).unwrap();
    let (mut seen, mut servers, mut is_quiet) = (Vec::new(), Vec::<Server>::new(), false);
    while is_open(guest.read_to_end(&mut seen)) {
        if let Ok((socket, _)) = listener.accept() {
            socket.set_nonblocking(true).unwrap();
            servers.push(Server { socket, heard: Vec::new(), has_answered: false });
        }
        // The guest's half-close can arrive together with its request, which is still answered.
        servers.retain_mut(|server| {
            is_open(server.socket.read_to_end(&mut server.heard))
                || !server.has_answered && !server.heard.is_empty() && !is_http2(request)
        });
        if is_quiet {
            on_lull(&seen);
        }
        if is_quiet || !is_http2(request) {
            let due = |it: &&mut Server| !it.has_answered && !it.heard.is_empty();
            let answered = servers.iter_mut().filter(due).map(|it| it.answer(response)).count();
            if answered == 0 {
                let _ = guest.shutdown(Shutdown::Write);
            }
        }
        let mut all =
            vec![PollFd::new(&guest, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
        all.extend(servers.iter().map(|server| PollFd::new(&server.socket, PollFlags::IN)));
        is_quiet = !agentvm_sys::fd::poll_until(&mut all, Some(Instant::now() + LULL)).unwrap();
    }
    seen
}

fn is_http2(request: &[u8]) -> bool {
    request.trim_ascii_start().starts_with(b"PRI ")
}

fn is_open(read: std::io::Result<usize>) -> bool {
    read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

impl Server {
    fn answer(&mut self, response: &[u8]) {
        let has_secret = contains(&self.heard, SECRET.as_bytes());
        let is_due = contains(&self.heard.to_ascii_lowercase(), b"api.test");
        assert!(is_due || !has_secret, "{}", self.heard.escape_ascii());
        let echo = if has_secret { SECRET.into() } else { "x".repeat(SECRET.len()) };
        let (front, back) = echo.split_at(echo.len() / 2);
        let expand = |&byte: &u8| match HALVES.iter().position(|&half| half == byte) {
            Some(0) => format!("{ECHO_LEAD}{front}").into_bytes(),
            Some(_) => back.into(),
            None => vec![byte],
        };
        // The inspector may have hung up.
        let _ = self.socket.write_all(&response.iter().flat_map(expand).collect::<Vec<_>>());
        let _ = self.socket.shutdown(Shutdown::Write);
        self.has_answered = true;
    }
}

#[expect(deprecated, reason = "the product has only one provider")]
pub fn client_hello(name: &'static str, record_len: Option<usize>) -> Vec<u8> {
    let builder = ClientConfig::builder().with_root_certificates(RootCertStore::empty());
    let mut config = builder.with_no_client_auth();
    config.max_fragment_size = record_len;
    let config = Arc::new(config);
    loop {
        let mut client = ClientConnection::new(config.clone(), name.try_into().unwrap()).unwrap();
        let mut bytes = Vec::new();
        while client.wants_write() {
            client.write_tls(&mut bytes).unwrap();
        }
        // Its random bytes may hold the mark that ends a step.
        if steps(&script(&[&[&bytes], &[]])).next().is_some_and(|step| step.0 == bytes) {
            return bytes;
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let get = b"\0GET /a?b HTTP/1.1\r\nHost: api.test\r\nAuthorization: Bearer fake\r\n";
    let ok = b"HTTP/1.1 200 OK\r\n";
    vec![
        script(&[
            &[get, b"Cookie: a\r\nRange: bytes=1-\r\nTE: trailers\r\n\r\n"],
            &[
                ok,
                b"X: \xe1\xe2\r\nTransfer-Encoding: chunked\r\n\r\n",
                b"14\r\n\xe1\r\na\r\n\xe2\r\n0\r\nY: \xe1\xe2\r\n\r\n",
            ],
        ]),
        script(&[
            &[get, b"Connection: upgrade\r\nUpgrade: websocket\r\n\r\n"],
            &[
                b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
                b"\x01\x14\xe1\x89\x1e\xe1\xe2\x80\x0a\xe2\x82\x7e\0\x1e\xe1\xe2",
            ],
        ]),
        script(&[
            &[
                b"\0POST http://api.test/ HTTP/1.1\r\nAuthorization: Basic Z2l0OmZha2U=\r\n",
                b"Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
            ],
            &[ok, b"Content-Encoding: identity\r\nContent-Length: 30\r\n\r\n\xe1\xe2"],
        ]),
        script(&[&[b"\0GET /?a=1&k%65y=sham HTTP/1.0\r\nHost: api.test\r\n\r\n"], &[ok, b"\r\nbody"]]),
        script(&[&[b"\0GET /a/%62;c HTTP/1.0\r\nHost: rest.test:80\r\n\r\n"], &[ok, b"\r\nbody"]]),
        script(&[
            &[
                b"\0PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0",
                b"\0\0\x14\x01\x05\0\0\0\x01\x82\x86\x84\x01\x08api.test\x0f\x08\x04fake",
            ],
            &[b"\0\0\0\x04\0\0\0\0\0\0\0\x01\x01\x04\0\0\0\x01\x88\0\0\x1e\0\x01\0\0\0\x01\xe1\xe2"],
        ]),
        script(&[&[&[1], &client_hello("a.open.test", Some(64))], &[b"the server's hello"]]),
        script(&[&[&[1], &client_hello("api.test", None)]]),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hello_is_one_step_whatever_its_random_bytes() {
        for _ in 0..3000 {
            assert_eq!(steps(&client_hello("a.test", None)).count(), 1);
        }
    }
}
