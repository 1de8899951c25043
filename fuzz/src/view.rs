//! A small tree for the file server, with an alarm on what lies outside it.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;

use agentvm::fs::wire::{InHeader, InitIn, OutHeader, ROOT, news, opcode};
use agentvm::fs::{CAPABILITIES, Server, Share, ShareOptions};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::thread::{CapabilitySet, CapabilitySets};
use vm_memory::VolatileSlice;
use zerocopy::{FromBytes, IntoBytes};

use crate::cell::Cell;
use crate::input::Step;

pub const PATH: &str = "/view";
/// The nodes that [`Client::mount`] looks up, by parent and name. They get the numbers from 2 on.
const KNOWN: [(u64, &str); 6] = [(ROOT, "w"), (2, "d"), (2, "f"), (ROOT, "f"), (2, "l"), (3, "l")];
/// How much room a reply gets.
const ROOMS: [usize; 6] = [8192, 0, 15, 16, 100, 200];

pub struct View {
    own_descriptors: OwnedFd,
    alarm: OwnedFd,
}

impl View {
    pub fn new(cell: Cell) -> Self {
        fs::create_dir(PATH).and_then(|()| fs::create_dir("/outside")).unwrap();
        fs::write("/outside/f", "not the guest's").unwrap();
        let alarm = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).unwrap();
        inotify::add_watch(&alarm, "/outside", WatchFlags::ALL_EVENTS).unwrap();
        let changes = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        inotify::add_watch(&alarm, "/", changes | WatchFlags::ATTRIB).unwrap();
        Self { own_descriptors: cell.own_descriptors, alarm }
    }

    /// Runs `body` on a new tree, with the machine's capabilities. `w` stands for a bind mount.
    pub fn with_tree<T: Send>(&self, body: impl FnOnce() -> T + Send) -> T {
        for top in [PATH, "/view/w"] {
            fs::create_dir_all(top).unwrap();
            let options = c"size=1m,nr_inodes=256";
            rustix::mount::mount("tmpfs", top, "tmpfs", MountFlags::NODEV, options).unwrap();
            fs::create_dir(format!("{top}/d")).unwrap();
            fs::write(format!("{top}/f"), "0123456789".repeat(500)).unwrap();
            fs::hard_link(format!("{top}/f"), format!("{top}/d/g")).unwrap();
            symlink("/outside/f", format!("{top}/l")).unwrap();
            symlink("../../../outside", format!("{top}/d/l")).unwrap();
        }
        let as_machine = || {
            let (effective, inheritable) = (CAPABILITIES, CapabilitySet::empty());
            let sets = CapabilitySets { effective, permitted: effective, inheritable };
            rustix::thread::set_capabilities(None, sets).unwrap();
            body()
        };
        let outcome = std::thread::scope(|scope| scope.spawn(as_machine).join().unwrap());
        rustix::mount::unmount(PATH, UnmountFlags::DETACH).unwrap();
        let heard = rustix::io::read(&self.alarm, &mut [0; 512]);
        assert_eq!(heard, Err(Errno::AGAIN), "a file outside the view was used");
        outcome
    }

    /// A server, and the guest's end of its service.
    pub fn server(&self, share_options: ShareOptions) -> (Server, UnixStream) {
        let (service, doorbell) = UnixStream::pair().unwrap();
        let root = File::open(PATH).unwrap().into();
        let own_descriptors = self.own_descriptors.try_clone().unwrap();
        (Server::new(Share { root, own_descriptors, service, share_options }).unwrap(), doorbell)
    }
}

pub fn request(opcode: u32, node: u64, uid: u32, body: &[u8]) -> Vec<u8> {
    let header = InHeader { opcode, node, uid, gid: uid, unique: 77, ..InHeader::default() };
    [header.as_bytes(), body].concat()
}

pub fn init(flags: u32) -> Vec<u8> {
    let init = InitIn { major: 7, minor: 41, max_readahead: 0, flags, flags2: flags };
    request(opcode::INIT, 0, 0, init.as_bytes())
}

/// The start of a step for [`Client::ask`].
pub fn call(opcode: u32, node: u8) -> [u8; 4] {
    [opcode.try_into().unwrap_or(0), node, 0, 0]
}

/// The tests' guest runs a shell, which a cell lacks.
pub struct Client {
    pub server: Server,
    _doorbell: UnixStream,
}

impl Client {
    pub fn mount(view: &View, share_options: ShareOptions, flags: u32) -> Self {
        let (server, _doorbell) = view.server(share_options);
        let mut client = Self { server, _doorbell };
        assert!(client.send(init(flags), ROOMS[0]));
        for (parent, name) in KNOWN {
            let name = [name.as_bytes(), b"\0"].concat();
            assert!(client.send(request(opcode::LOOKUP, parent, 0, &name), ROOMS[0]));
        }
        client
    }

    /// A step is an opcode, a node, a user and the reply's room, and then the request's body.
    pub fn ask(&mut self, mut step: Step<'_>) -> bool {
        let [opcode, node, uid] = step.take::<[u8; 3]>();
        let opcode = Some(u32::from(opcode % 64)).filter(|&it| it > 0).unwrap_or(opcode::NOTICES);
        let room = step.choose(&ROOMS);
        self.send(request(opcode, (node % 16).into(), uid.into(), step.0), room)
    }

    /// Returns whether the request succeeded.
    pub fn send(&mut self, mut request: Vec<u8>, room: usize) -> bool {
        fn pieces(bytes: &mut [u8]) -> Vec<VolatileSlice<'_>> {
            let (head, rest) = bytes.split_at_mut(bytes.len().min(7));
            [head].into_iter().chain(rest.chunks_mut(1021)).map(VolatileSlice::from).collect()
        }
        let mut reply = vec![0; room];
        let (request, buffers) = (pieces(&mut request), pieces(&mut reply));
        let len = self.server.handle(&request, &buffers).wait(&request, &buffers);
        self.server.backlog_jobs().into_iter().for_each(|job| job.run());
        assert!(len as usize <= room, "a reply is longer than its buffers");
        OutHeader::read_from_prefix(&reply[..len as usize]).is_ok_and(|(header, _)| {
            assert_eq!(header.len & !(news::CURRENT | news::NONE), len);
            header.error == 0
        })
    }
}
