//! The profile that the network's targets run under.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::net::{UnixListener, UnixStream};

use agentvm::audit::{Log, TrafficCounters};
use agentvm::broker::Flow;
use agentvm::broker::firewall::authority::Authority;
use agentvm::broker::firewall::control::{
    DnsConfig, FirewallReply, FirewallRequest, SecretMessage,
};
use agentvm::broker::firewall::{Firewall, FirewallConfig};
use agentvm::policy::{Policy, Rules, Secret, SecretLocation, SecretSource};
use agentvm_sys::socket;
use serde_json::Value;
use tempfile::TempDir;

use crate::namespace::ETH0;

pub const OWN: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
pub const PEER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
/// It goes only to `api.test`, in place of `fake`.
pub const SECRET: &str = "sk-Xq7vLm2Zr9TwPb4K";

const ALLOW: [&str; 6] =
    ["api.test", "*.open.test", "GET rest.test/a/*", "192.0.2.1:22", "udp://192.0.2.1:7", "db"];
const DENY: [&str; 2] = ["shut.open.test", "POST rest.test/a/b"];
const FIXED_NAMES: [&str; 3] = ["api.test", "a.open.test", "rest.test"];

/// What a firewall needs for as long as it runs.
pub struct Resources {
    folder: TempDir,
    _sockets: [UnixStream; 2],
}

impl Resources {
    /// Sends the firewall a request as one of the owner's commands does.
    pub fn command(&self, request: &FirewallRequest) -> FirewallReply<Value> {
        let firewall = UnixStream::connect(self.folder.path().join("orders")).unwrap();
        socket::send(&firewall, request).unwrap();
        socket::receive(&firewall).unwrap().unwrap()
    }
}

/// `servers` answer for the names that are not fixed.
pub fn config(servers: Vec<SocketAddr>) -> (FirewallConfig, Resources) {
    let folder = TempDir::new().unwrap();
    let commands = UnixListener::bind(folder.path().join("orders")).unwrap();
    let command = UnixStream::connect(folder.path().join("orders")).unwrap();
    let naming = DnsConfig { servers, search: vec!["open.test".into()], gateway: None };
    socket::send(&command, &FirewallRequest::SetDns(naming)).unwrap();

    let (ours, theirs) = UnixStream::pair().unwrap();
    for name in ["KEY", "QUERY_KEY"] {
        let value = SecretMessage::Secret { name: name.into(), value: Some(SECRET.into()) };
        socket::send(&ours, &value).unwrap();
    }
    socket::send(&ours, &SecretMessage::Authority(Authority::new_key().unwrap())).unwrap();

    let set = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
    let secret = Secret {
        name: "KEY".into(),
        source: SecretSource::File("/key".into()),
        hosts: vec!["http://api.test".parse().unwrap(), "api.test".parse().unwrap()],
        location: SecretLocation::Header("authorization".parse().unwrap()),
        placeholder: "fake".into(),
    };
    let in_query = Secret {
        name: "QUERY_KEY".into(),
        location: SecretLocation::Query("key".into()),
        placeholder: "sham".into(),
        ..secret.clone()
    };
    let rules = Rules { allow: set(&ALLOW), deny: set(&DENY) };
    let config = FirewallConfig {
        profile: "fuzz".into(),
        policy: Policy { rules, secrets: vec![secret, in_query], ..Policy::default() },
        changes: Vec::new(),
        hosts: FIXED_NAMES.map(|name| (name.into(), PEER)).into(),
        roots: Vec::new(),
        log: Log::open(folder.path()).unwrap(),
        counters: TrafficCounters::open(folder.path()).unwrap(),
        commands,
        secret_reader: Some(theirs),
        snapshotter: None,
        socket_relay: None,
    };
    (config, Resources { folder, _sockets: [ours, command] })
}

/// The guest's end of a connection to the peer, which does not block.
pub fn dial(firewall: &Firewall, port: u16) -> UnixStream {
    let flow = Flow { link: ETH0, guest: (OWN, 40_000).into(), peer: (PEER, port).into() };
    let (socket, pass) = firewall.dial(flow, false).unwrap();
    assert!(pass.is_none(), "a connection went out unread");
    socket.into()
}
