//! What a profile keeps from leaving, and from coming back.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, mpsc};

use agentvm::audit::{Log, TrafficCounters};
use agentvm::broker::firewall::authority::Authority;
use agentvm::broker::firewall::control::SecretMessage;
use agentvm::broker::firewall::{Firewall, FirewallConfig};
use agentvm::broker::{Flow, Limits};
use agentvm::policy::{Policy, Rules, Secret, SecretLocation, SecretSource};
use agentvm_sys::socket;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};
use smoltcp::wire::IpProtocol;
use tempfile::TempDir;

use crate::datagrams::{bound, receive};
use crate::guest::{Guest, at};
use crate::namespace::{ETH0, FAMILIES, Namespaces, patience};

const SECRET: &str = "sk-Xq7vLm2Zr9TwPb4K";

fn config(folder: &TempDir, allow: &[&str]) -> FirewallConfig {
    let allow = allow.iter().map(|rule| rule.parse().unwrap()).collect();
    FirewallConfig {
        profile: "test".into(),
        policy: Policy { rules: Rules { allow, ..Rules::default() }, ..Policy::default() },
        changes: Vec::new(),
        hosts: Vec::new(),
        roots: Vec::new(),
        log: Log::open(folder.path()).unwrap(),
        counters: TrafficCounters::open(folder.path()).unwrap(),
        commands: UnixListener::bind(folder.path().join("orders")).unwrap(),
        secret_reader: None,
        snapshotter: None,
        socket_relay: None,
    }
}

#[test]
fn udp_and_ping_leave_only_by_rules_of_their_own() {
    let (namespaces, folder) = (Namespaces::joined(), TempDir::new().unwrap());
    let rules = ["udp://192.0.2.1:7", "udp://[2001:db8::1]:7", "192.0.2.1:9", "[2001:db8::1]:9"];
    let guest = Guest::with_firewall(Limits::within(4096), Some(config(&folder, &rules)));
    let kinds = [(IpProtocol::Icmp, 8, [3, 13]), (IpProtocol::Icmpv6, 128, [1, 1])];
    for ((own, peer), (protocol, request, prohibited)) in FAMILIES.into_iter().zip(kinds) {
        let (own, open, shut) = (at(own, 40000), at(peer, 7), at(peer, 9));
        let [listed, unlisted] = namespaces.as_peer(|| [open, shut].map(bound));

        // The second of each meets the verdict that was kept from the first.
        for to in [shut, shut, open, open] {
            guest.send_udp(ETH0, own, to, b"data");
        }
        assert_eq!([receive(&listed).0, receive(&listed).0], [b"data"; 2]);
        unlisted.set_nonblocking(true).unwrap();
        assert_eq!(unlisted.recv(&mut [0; 4]).map_err(|it| it.kind()), Err(ErrorKind::WouldBlock));

        let mut echo = [request, 0, 0, 0, 0x12, 0x34, 0, 1];
        let checksum = !smoltcp::wire::checksum::data(&echo);
        echo[2..4].copy_from_slice(&checksum.to_be_bytes());
        guest.send(ETH0, own.ip(), open.ip(), protocol, &echo);
        for refused in ["a datagram", "the same again", "the ping"] {
            assert_eq!(guest.receive().payload[..2], prohibited, "{refused}");
        }
    }
}

/// A firewall with a secret for `api.test`, and one server for that name and for `other.test`.
pub struct Site {
    firewall: Firewall,
    /// Trusts the sandbox's CA alone.
    pub client: Arc<ClientConfig>,
    /// The head of each request that has reached the server.
    arrivals: mpsc::Receiver<String>,
    _alive: (UnixStream, TempDir, Namespaces),
}

#[expect(deprecated, reason = "the product has only one provider")]
impl Site {
    /// The server answers with what `respond` makes of a request's head.
    fn open(respond: fn(&str) -> Vec<u8>) -> Self {
        let (site, listener, config) = Self::listen();
        Self { arrivals: Self::serve(listener, config, respond), ..site }
    }

    /// Leaves it to the caller to be the server.
    pub fn listen() -> (Self, TcpListener, ServerConfig) {
        let (namespaces, folder) = (Namespaces::joined(), TempDir::new().unwrap());
        let names = ["api.test", "other.test"];
        let listener = namespaces.as_peer(|| TcpListener::bind(Self::address()).unwrap());
        let made = rcgen::generate_simple_self_signed(names.map(String::from)).unwrap();
        let (certificate, key) = (made.cert.der().clone(), made.signing_key.serialize_der());
        let server = ServerConfig::builder()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.clone()], PrivatePkcs8KeyDer::from(key).into());

        let (secret_reader, theirs) = UnixStream::pair().unwrap();
        let key = Authority::new_key().unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(Authority::from_key(&key).unwrap().certificate().unwrap()).unwrap();
        let value = SecretMessage::Secret { name: "KEY".into(), value: Some(SECRET.into()) };
        for delivery in [value, SecretMessage::Authority(key)] {
            socket::send(&secret_reader, &delivery).unwrap();
        }

        let mut config = config(&folder, &names);
        config.hosts = names.map(|name| (name.into(), Self::address().ip())).into();
        (config.roots, config.secret_reader) = (vec![certificate], Some(theirs));
        config.policy.secrets.push(Secret {
            name: "KEY".into(),
            source: SecretSource::File("/key".into()),
            hosts: vec!["api.test".parse().unwrap()],
            location: SecretLocation::Header("authorization".parse().unwrap()),
            placeholder: "fake".into(),
        });
        let client = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
        let firewall = Firewall::start(config).unwrap();
        let site = Self {
            firewall,
            client: Arc::new(client),
            arrivals: mpsc::channel().1,
            _alive: (secret_reader, folder, namespaces),
        };
        (site, listener, server.unwrap())
    }

    fn address() -> SocketAddr {
        at(FAMILIES[0].1, 443)
    }

    fn serve(
        listener: TcpListener,
        config: ServerConfig,
        respond: fn(&str) -> Vec<u8>,
    ) -> mpsc::Receiver<String> {
        let (config, (arrived, arrivals)) = (Arc::new(config), mpsc::channel());
        std::thread::spawn(move || {
            for socket in listener.incoming() {
                let connection = ServerConnection::new(Arc::clone(&config)).unwrap();
                let mut stream = StreamOwned::new(connection, socket.unwrap());
                let lines = BufReader::new(&mut stream).lines().map(Result::unwrap);
                let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
                let response = respond(&head);
                arrived.send(head).unwrap();
                stream.write_all(&response).unwrap();
            }
        });
        arrivals
    }

    /// The guest's end of a new connection to the server. It does not block.
    pub fn dial(&self) -> UnixStream {
        let flow = Flow { link: ETH0, guest: at(FAMILIES[0].0, 40000), peer: Self::address() };
        self.firewall.dial(flow, false).unwrap().0.into()
    }

    /// Sends the start of a request, with the placeholder, inside TLS for `api.test`.
    fn ask(&self, start: &str) -> String {
        let socket = self.dial();
        socket.set_nonblocking(false).unwrap();
        socket.set_read_timeout(Some(patience())).unwrap();
        let connection = ClientConnection::new(self.client.clone(), "api.test".try_into().unwrap());
        let mut stream = StreamOwned::new(connection.unwrap(), socket);
        let request = format!("{start}\r\nAuthorization: Bearer fake\r\nConnection: close\r\n\r\n");
        stream.write_all(request.as_bytes()).unwrap();
        let mut response = Vec::new();
        stream.read_to_end(&mut response).unwrap();
        String::from_utf8_lossy(&response).into_owned()
    }
}

fn response(headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!("HTTP/1.1 200 OK\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}

#[test]
fn a_request_inside_tls_cannot_name_another_host_even_an_allowed_one() {
    let site = Site::open(|_| response("", b""));
    let answer = site.ask("GET / HTTP/1.1\r\nHost: api.test");
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    assert!(site.arrivals.try_recv().unwrap().contains(SECRET));

    for start in ["GET / HTTP/1.1\r\nHost: other.test", "GET https://other.test/ HTTP/1.1"] {
        let answer = site.ask(start);
        assert_eq!(site.arrivals.try_recv().ok(), None);
        assert!(answer.contains("the request's TLS connection is for api.test"), "{answer}");
    }
}

#[test]
fn a_compressed_echo_is_neither_asked_for_nor_passed_on() {
    let site = Site::open(|head| match head.starts_with("GET /packed") {
        true => {
            let packed = miniz_oxide::deflate::compress_to_vec_zlib(head.repeat(4).as_bytes(), 6);
            response("Content-Encoding: deflate\r\n", &packed)
        }
        false => response("", head.as_bytes()),
    });
    let answer = site.ask("GET /plain HTTP/1.1\r\nHost: api.test\r\nAccept-Encoding: deflate");
    let arrival = site.arrivals.try_recv().unwrap();
    assert!(arrival.contains(SECRET) && !arrival.contains("deflate"), "{arrival}");
    assert!(answer.contains("Bearer") && !answer.contains(SECRET), "{answer}");

    let answer = site.ask("GET /packed HTTP/1.1\r\nHost: api.test");
    assert!(answer.starts_with("HTTP/1.1 502") && answer.contains("is compressed"), "{answer:?}");
}
