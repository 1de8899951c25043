//! The guest's links to a running socket relay, which connect, bind and accept in a shared folder.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Mutex;
use std::{fs, thread};

use agentvm::fs::HidePatterns;
use agentvm::jail::labels::Labels;
use agentvm::sockets::{Access, Mount, MountTable, Registry, Shared, SocketFiles, serve};
use agentvm_protocol::sockets::{self, Kind, Peer, RELAY_PORT, Reply, Request};
use agentvm_sys::socket;
use rustix::mount::MountFlags;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags};

use super::Body;
use crate::cell::Cell;
use crate::input::{Step, script, steps};

// A step begins with one of these. The first three open a link.
const CONNECT: u8 = 0;
const BIND: u8 = 1;
const ACCEPT: u8 = 2;
const SEND: u8 = 3;
const END: u8 = 4;

const KINDS: [Kind; 3] = [Kind::Stream, Kind::Datagram, Kind::Seqpacket];
const SHARED: &str = "/shared";
/// The only socket that the guest may take over.
const OWN: &str = "/shared/own";
const LIVE: [&str; 2] = ["/shared/live", "/outside/live"];
const DEAD: [&str; 2] = ["/shared/hidden", "/outside/dead"];
const FILE: &str = "/shared/file";

pub fn prepare(cell: Cell) -> Body {
    let own_descriptors = cell.own_descriptors.try_clone().unwrap();
    cell.mount_own_descriptors();
    fs::create_dir(SHARED).and_then(|()| fs::create_dir("/outside")).unwrap();
    rustix::mount::mount("tmpfs", SHARED, "tmpfs", MountFlags::NODEV, c"size=1m").unwrap();
    fs::write(FILE, "").and_then(|()| symlink("/outside", "/shared/link")).unwrap();
    DEAD.into_iter().chain([OWN]).for_each(|path| drop(listen(path)));
    let (servers, commands, before) = (LIVE.map(listen), listen("/commands"), inodes());
    let registry = Registry::open("/".as_ref(), &Labels::default()).unwrap();
    Box::new(move |input| {
        let mount =
            Mount { destination: SHARED.into(), shared: Some(Shared::Folder(SHARED.into())) };
        let hidden = HidePatterns::parse(&["hidden"]).unwrap();
        let (_log, notices) = io::pipe().unwrap();
        let files = SocketFiles {
            mounts: MountTable::new("/".as_ref(), &[mount], hidden).unwrap(),
            access: Access::default(),
            registry: registry.clone(),
            own_descriptors: own_descriptors.try_clone().unwrap(),
            audit: None,
            notices,
            noticed: Mutex::default(),
        };
        let ((broker, links), commands) = (pair(), commands.try_clone().unwrap());
        let has_connected = thread::scope(|scope| {
            scope.spawn(|| serve(files, HashMap::new(), links, commands).unwrap());
            converse(broker, input)
        });
        assert_eq!(inodes(), before, "a file of the host's was replaced");
        let is_idle =
            |it: &UnixListener| it.accept().is_err_and(|it| it.kind() == ErrorKind::WouldBlock);
        assert!(servers.iter().all(is_idle), "a socket of the host's was reached");
        has_connected
    })
}

fn listen(path: &str) -> UnixListener {
    let listener = UnixListener::bind(path).unwrap();
    listener.set_nonblocking(true).map(|()| listener).unwrap()
}

/// The second is the relay's end.
fn pair() -> (UnixStream, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    theirs.set_nonblocking(true).map(|()| (ours, theirs)).unwrap()
}

fn inodes() -> Vec<u64> {
    let paths = LIVE.into_iter().chain(DEAD).chain([FILE]);
    paths.map(|path| fs::symlink_metadata(path).unwrap().ino()).collect()
}

/// Returns whether any link has led to a socket.
fn converse(broker: UnixStream, input: &[u8]) -> bool {
    let (mut links, mut clients, mut peers) = (Vec::<UnixStream>::new(), Vec::new(), Vec::new());
    for mut step in steps(input) {
        let (action, number) = (step.byte() % (END + 1), step.byte());
        match (action, links.get_mut(usize::from(number))) {
            (SEND, Some(link)) => drop(link.write(step.0)),
            (END, Some(link)) => drop(link.shutdown(Shutdown::Write)),
            (SEND | END, None) => {}
            _ => {
                clients.extend((action == ACCEPT).then(new_client).flatten());
                let (request, (mut link, theirs)) = (request(action, number, step), pair());
                link.write_all(&sockets::encode(&request).unwrap()).unwrap();
                socket::send_with(&broker, &RELAY_PORT, &[theirs.as_fd()]).unwrap();
                drop(theirs);
                // One link takes all of a listener's datagrams, and the next waits for its end.
                if action != ACCEPT || !peers.contains(&Peer::NOBODY) {
                    peers.extend(read_reply(&mut link, &request));
                }
                links.push(link);
            }
        }
    }
    !peers.is_empty()
}

fn request(action: u8, number: u8, mut step: Step<'_>) -> Request {
    let (kind, path) = (step.choose(&KINDS), step.0.to_vec());
    match action {
        CONNECT => Request::Connect { path, kind, caller: Peer { uid: number.into(), gid: 0 } },
        BIND => Request::Bind { path, kind, number: number.into() },
        _ => Request::Accept { number: number.into() },
    }
}

/// Returns the peer, if the link now leads to one.
fn read_reply(link: &mut UnixStream, request: &Request) -> Option<Peer> {
    let mut len = [0; 4];
    // The relay drops a request that is too long, and an `Accept` whose listener has just ended.
    link.read_exact(&mut len).ok()?;
    let mut json = sockets::buffer_for(len).unwrap();
    link.read_exact(&mut json).unwrap();
    let reply = serde_json::from_slice(&json).unwrap();
    let is_own = |path: &[u8]| path == &OWN.as_bytes()[1..];
    match (request, reply) {
        (Request::Connect { path, .. }, Reply::Connected(peer)) if is_own(path) => Some(peer),
        (Request::Accept { .. }, Reply::Connected(peer)) => Some(peer),
        (Request::Bind { path, .. }, Reply::Bound { .. }) if is_own(path) => None,
        (_, Reply::Failed(_)) => None,
        _ => panic!("{request:?} got {reply:?}"),
    }
}

/// A process of the host's that has written to the guest's socket, if the guest listens.
fn new_client() -> Option<OwnedFd> {
    KINDS.into_iter().find_map(|kind| {
        let (family, flags) = (AddressFamily::UNIX, SocketFlags::NONBLOCK);
        let client = rustix::net::socket_with(family, kind.socket_type(), flags, None).unwrap();
        rustix::net::connect(&client, &SocketAddrUnix::new(OWN).unwrap()).ok()?;
        let _ = rustix::io::write(&client, b"hello");
        Some(client)
    })
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |kind: u8| {
        script(&[
            &[&[BIND, 7, kind], b"shared/own"],
            &[&[ACCEPT, 7]],
            &[&[SEND, 1, 2, 0, 0, 0], &[0; 8], b"hi"],
            &[&[CONNECT, 5, kind], b"shared/own"],
            &[&[CONNECT, 0, 0], b"shared/live"],
            &[&[BIND, 8, kind], b"shared/hidden"],
            &[&[BIND, 8, kind], b"shared/link/dead"],
            &[&[END, 0]],
            &[&[ACCEPT, 7]],
        ])
    };
    [0, 1, 2].map(seed).into()
}
