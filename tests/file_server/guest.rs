//! A stand-in for the guest's kernel.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::sync::RwLock;

use agentvm::fs::wire::*;
use agentvm::fs::{Server, Share, ShareOptions};
use rustix::io::{Errno, Result};
use tempfile::TempDir;
use vm_memory::VolatileSlice;
use zerocopy::{FromBytes, IntoBytes};

pub struct Guest {
    pub server: Server,
    pub doorbell: UnixStream,
    pub uid: u32,
    pub gid: u32,
    pub pid: u32,
    /// The flags of the last reply.
    pub news: u32,
    root: Rc<TempDir>,
}

/// Gives this thread a mount namespace of its own, and a working directory and umask with it.
fn isolate_thread() {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).expect("these tests need root");
    run("mount --make-rprivate /", Path::new("/"));
}

/// Is read while a test runs a program. Until its exec, that process has every test's open files, and
/// may be the last to close one. A test that must close its own takes this for writing.
pub static PROGRAMS: RwLock<()> = RwLock::new(());

pub fn run(script: &str, directory: &Path) -> String {
    let _running = PROGRAMS.read();
    let output = Command::new("sh").args(["-ec", script]).current_dir(directory).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn c(name: &str) -> Vec<u8> {
    [name.as_bytes(), b"\0"].concat()
}

impl Guest {
    /// Mounts a share that `script` has filled, in which `work` is a bind mount.
    pub fn new(script: &str) -> Self {
        Self::with_features(script, u64::MAX)
    }

    pub fn with_features(script: &str, features: u64) -> Self {
        Self::guarded(script, features, |_| ShareOptions::default())
    }

    /// `share_options` is given the view, once that has been filled.
    pub fn guarded(
        script: &str,
        features: u64,
        share_options: impl FnOnce(&Path) -> ShareOptions,
    ) -> Self {
        isolate_thread();
        let root = Rc::new(TempDir::new().unwrap());
        run("mkdir view; mount -t tmpfs view view", root.path());
        let mount = "umask 022; mkdir ../work work; mount --bind ../work work";
        run(&format!("{mount}; {script}"), &root.path().join("view"));
        let share_options = share_options(&root.path().join("view"));
        let mut guest = Self::connect(root, share_options);
        let [flags, flags2] = zerocopy::transmute!(features);
        let init = InitIn { major: 7, minor: 41, max_readahead: 0, flags, flags2 };
        guest.call(opcode::INIT, 0, &[init.as_bytes()]).unwrap();
        guest
    }

    fn connect(root: Rc<TempDir>, share_options: ShareOptions) -> Self {
        let own_descriptors = File::open("/proc/self/fd").unwrap();
        agentvm::fs::prepare_process(own_descriptors.as_fd()).unwrap();
        let (service, doorbell) = UnixStream::pair().unwrap();
        doorbell.set_nonblocking(true).unwrap();
        let view = File::open(root.path().join("view")).unwrap().into();
        let share =
            Share { root: view, own_descriptors: own_descriptors.into(), service, share_options };
        Self {
            server: Server::new(share).unwrap(),
            doorbell,
            uid: 0,
            gid: 0,
            pid: 0,
            news: 0,
            root,
        }
    }

    /// A new server for the same view, which the guest has not mounted.
    pub fn successor(&self) -> Self {
        self.guarded_successor(ShareOptions::default())
    }

    pub fn guarded_successor(&self, share_options: ShareOptions) -> Self {
        Self::connect(self.root.clone(), share_options)
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.path().join("view").join(path)
    }

    /// Runs a script on the host, in the view.
    pub fn host(&self, script: &str) -> String {
        run(script, &self.path(""))
    }

    /// Sends bytes as they are, in uneven pieces, and returns the whole reply.
    pub fn send(&mut self, mut request: Vec<u8>, room: usize) -> Vec<u8> {
        fn pieces(bytes: &mut [u8]) -> Vec<VolatileSlice<'_>> {
            let (head, rest) = bytes.split_at_mut(bytes.len().min(7));
            [head].into_iter().chain(rest.chunks_mut(4093)).map(VolatileSlice::from).collect()
        }
        let mut reply = vec![0; room];
        let (request, buffers) = (pieces(&mut request), pieces(&mut reply));
        let len = self.server.handle(&request, &buffers).wait(&request, &buffers);
        self.server.backlog_jobs().into_iter().for_each(|job| job.run());
        reply[..len as usize].to_vec()
    }

    pub fn call(&mut self, opcode: u32, node: u64, parts: &[&[u8]]) -> Result<Vec<u8>> {
        let (uid, gid, pid) = (self.uid, self.gid, self.pid);
        let header = InHeader { opcode, node, unique: 77, uid, gid, pid, ..InHeader::default() };
        let room = if opcode == opcode::READ { 16 + (1 << 20) } else { 16 + 32768 };
        let reply = self.send([header.as_bytes(), &parts.concat()].concat(), room);
        let (header, body) = OutHeader::read_from_prefix(&reply).unwrap();
        self.news = header.len & (news::CURRENT | news::NONE);
        assert_eq!((header.unique, (header.len - self.news) as usize), (77, reply.len()));
        match header.error {
            0 => Ok(body.to_vec()),
            error => Err(Errno::from_raw_os_error(-error)),
        }
    }

    pub fn ask<T: FromBytes>(&mut self, opcode: u32, node: u64, parts: &[&[u8]]) -> Result<T> {
        Ok(T::read_from_prefix(&self.call(opcode, node, parts)?).unwrap().0)
    }

    pub fn look_up(&mut self, path: &str) -> EntryOut {
        let root = EntryOut { node: ROOT, ..EntryOut::default() };
        path.split('/')
            .fold(root, |at, name| self.ask(opcode::LOOKUP, at.node, &[&c(name)]).unwrap())
    }

    pub fn node(&mut self, path: &str) -> u64 {
        let node = self.look_up(path).node;
        assert_ne!(node, 0, "{path} is missing");
        node
    }

    pub fn attr(&mut self, node: u64) -> Result<Attr> {
        self.ask::<AttrOut>(opcode::GETATTR, node, &[]).map(|out| out.attr)
    }

    pub fn create(&mut self, parent: u64, name: &str, mode: u32, umask: u32) -> Result<EntryOut> {
        let create = CreateIn { flags: 2, mode: libc::S_IFREG | mode, umask, open_flags: 0 };
        self.ask(opcode::CREATE, parent, &[create.as_bytes(), &c(name)])
    }

    /// Opens for reading and writing.
    pub fn open(&mut self, node: u64) -> Result<OpenOut> {
        self.ask(opcode::OPEN, node, &[OpenIn { flags: 2, open_flags: 0 }.as_bytes()])
    }

    pub fn read(&mut self, node: u64) -> Result<Vec<u8>> {
        let read = TransferIn { size: 1 << 20, ..TransferIn::default() };
        self.call(opcode::READ, node, &[read.as_bytes()])
    }

    pub fn write(&mut self, node: u64, offset: u64, flags: i32, data: &[u8]) -> Result<u32> {
        let (size, flags) = (data.len().try_into().unwrap(), flags.cast_unsigned());
        let write = TransferIn { handle: 2, offset, size, flags, ..TransferIn::default() };
        self.ask::<Size>(opcode::WRITE, node, &[write.as_bytes(), data]).map(|out| out.size)
    }

    pub fn lock(&mut self, node: u64, owner: u64, kind: i32, bytes: [u64; 2]) -> Result<LockOut> {
        let lock = Lock { start: bytes[0], end: bytes[1], kind, pid: 0 };
        self.ask(opcode::SETLK, node, &[LockIn { owner, lock, ..LockIn::default() }.as_bytes()])
    }

    /// Every name in a directory, with the node that came with it, or 0.
    pub fn list(&mut self, node: u64) -> Vec<(String, u64)> {
        let (mut entries, mut offset) = (Vec::new(), 0);
        while offset != END_OF_DIRECTORY {
            let list = TransferIn { offset, size: 4096, ..TransferIn::default() };
            let reply = self.call(opcode::READDIRPLUS, node, &[list.as_bytes()]).unwrap();
            assert!((1..=4096).contains(&reply.len()));
            let mut rest = reply.as_slice();
            while let Ok((entry, after)) = EntryOut::read_from_prefix(rest) {
                let (dirent, after) = Dirent::read_from_prefix(after).unwrap();
                let len = dirent.name_len as usize;
                entries.push((String::from_utf8_lossy(&after[..len]).into(), entry.node));
                (offset, rest) = (dirent.next, &after[len.next_multiple_of(8)..]);
            }
        }
        entries
    }

    pub fn notices(&mut self, settle: bool) -> Vec<(Notice, String)> {
        let (fetch, mut notices) = (NoticesIn { size: 8192, settle: settle.into() }, Vec::new());
        loop {
            let reply = self.call(opcode::NOTICES, ROOT, &[fetch.as_bytes()]).unwrap();
            let mut rest = reply.as_slice();
            while let Ok((notice, after)) = Notice::read_from_prefix(rest) {
                let len = notice.name_len as usize;
                notices.push((notice, String::from_utf8_lossy(&after[..len]).into()));
                rest = &after[(len + 1).next_multiple_of(8)..];
            }
            if reply.len() < 4096 {
                return notices;
            }
        }
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if Rc::strong_count(&self.root) == 1 {
            rustix::mount::unmount(self.path(""), rustix::mount::UnmountFlags::DETACH).unwrap();
        }
    }
}
