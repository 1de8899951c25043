//! A container's namespace as an engine would make it, joined to one for its peers.

use std::fs::File;
use std::process::Command;
use std::sync::RwLock;
use std::time::Duration;

use nix::sched::{CloneFlags, setns, unshare};

pub const ETH0: u32 = 7;
/// The container's address and a peer's, for each IP version.
pub const FAMILIES: [(&str, &str); 2] =
    [("192.0.2.2", "192.0.2.1"), ("[2001:db8::2]", "[2001:db8::1]")];

/// Read while a child runs. Until its exec, it holds a copy of every test's sockets.
static CHILDREN: RwLock<()> = RwLock::new(());

/// Returns once a socket that has been closed is really gone.
pub fn await_children() {
    drop(without_children());
}

/// While this is held, a socket that is closed is gone at once.
pub fn without_children() -> impl Sized {
    CHILDREN.write()
}

pub fn patience() -> Duration {
    Duration::from_secs(20) * std::env::var("SLOW").map_or(1, |slow| slow.parse().unwrap())
}

/// Runs ip(8) commands, one to a line, in the calling thread's namespace.
pub fn ip(commands: &str) {
    for command in commands.lines() {
        let _child = CHILDREN.read();
        let status = Command::new("ip").args(command.split_whitespace()).status().unwrap();
        assert!(status.success(), "ip {command}");
    }
}

pub struct Namespaces {
    container: File,
    peers: File,
}

impl Namespaces {
    /// Leaves the calling thread in the container's, which has only a loopback.
    pub fn empty() -> Self {
        let [peers, container] = [(); 2].map(|()| {
            unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root");
            ip("link set lo up");
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        Self { container, peers }
    }

    pub fn joined() -> Self {
        let namespaces = Self::empty();
        namespaces.join();
        namespaces
    }

    pub fn join(&self) {
        let peers = std::os::fd::AsRawFd::as_raw_fd(&self.peers);
        let peers = format!("/proc/{}/fd/{peers}", std::process::id());
        ip(&format!(
            "link add eth0 index {ETH0} type veth peer name far netns {peers}
            link set eth0 addrgenmode none
            address add 192.0.2.2/24 dev eth0
            address add 2001:db8::2/64 dev eth0 nodad
            link set eth0 up"
        ));
        self.as_peer(|| {
            ip("address add 192.0.2.1/24 dev far
                address add 2001:db8::1/64 dev far nodad
                link set far up");
        });
    }

    pub fn as_peer<T>(&self, body: impl FnOnce() -> T) -> T {
        setns(&self.peers, CloneFlags::CLONE_NEWNET).unwrap();
        let made = body();
        setns(&self.container, CloneFlags::CLONE_NEWNET).unwrap();
        made
    }
}
