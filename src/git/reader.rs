//! Reads a guest's repository through a process that is jailed in it.
//!
//! The process sends its refs, and then answers each id with that object. A message is a tag, a
//! length of 8 bytes, and as many bytes. Nothing that it says is trusted.

use std::io::{self, BufRead, BufReader, Read, Take, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use agentvm_sys::errors::one_line;
use agentvm_sys::mount::{self, Attributes};
use agentvm_sys::process::{Child, fork};
use anyhow::{Context, Result, bail, ensure};
use gix_hash::ObjectId;
use gix_object::{Find, Kind};
use rustix::process::{Resource, Rlimit};
use rustix::thread::CapabilitySet;

use super::Refs;
use crate::jail::{self, LandlockPolicy, Syscalls};

/// The guest can make the process wait for ever, as with a FIFO in a ref's place.
const TIMEOUT: Duration = Duration::from_secs(30);
pub const MAX_OBJECT_LEN: usize = 2 << 30;
const MAX_MEMORY: u64 = 6 << 30;
const MAX_TEXT_LEN: u64 = 32 << 20;

/// An object's tag is its kind's place in this list.
const KINDS: [Kind; 4] = [Kind::Commit, Kind::Tree, Kind::Blob, Kind::Tag];
const MISSING: u8 = 4;
const REFS: u8 = 5;
const FAILED: u8 = 6;

/// Fetches the refs and objects of a guest's repository from a jailed child process.
pub struct Reader {
    process: Option<Child>,
    socket: BufReader<UnixStream>,
    pub refs: Refs,
}

impl Reader {
    /// The caller has one thread.
    pub fn open(git_dir: impl AsFd, hash: gix_hash::Kind) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(TIMEOUT))?;
        let process = fork(move || {
            let answer = |()| serve(Path::new("/"), &theirs, hash, MAX_OBJECT_LEN);
            if let Err(error) = enter_jail(git_dir, &theirs).and_then(answer) {
                let _ = send(&theirs, FAILED, one_line(&error).as_bytes());
            }
            Ok(0)
        })?;
        Self::start(Some(process), ours)
    }

    /// Reads from a [`serve`] that the caller runs, in no jail. A fuzz target cannot fork.
    pub fn unjailed(socket: UnixStream) -> Result<Self> {
        Self::start(None, socket)
    }

    fn start(process: Option<Child>, socket: UnixStream) -> Result<Self> {
        let mut reader = Self { process, socket: BufReader::new(socket), refs: Refs::default() };
        let (_, text) = reader.receive()?;
        ensure!(text.limit() <= MAX_TEXT_LEN, "the repository has too many refs");
        reader.refs = serde_json::from_reader(text)?;
        Ok(reader)
    }

    /// The caller reads the bytes to their end, and checks that they have this id.
    pub(super) fn object(&mut self, id: ObjectId) -> Result<Option<(Kind, Take<impl Read>)>> {
        let request = format!("{id}\n");
        rustix::net::send(
            self.socket.get_ref(),
            request.as_bytes(),
            rustix::net::SendFlags::NOSIGNAL,
        )?;
        let (tag, bytes) = self.receive()?;
        Ok(KINDS.get(usize::from(tag)).map(|&kind| (kind, bytes)))
    }

    fn receive(&mut self) -> Result<(u8, Take<&mut BufReader<UnixStream>>)> {
        let mut head = [0; 9];
        self.socket.read_exact(&mut head).ok().context("reading takes too much time or memory")?;
        let [tag, len @ ..] = head;
        let bytes = self.socket.by_ref().take(u64::from_le_bytes(len));
        if tag == FAILED {
            bail!(io::read_to_string(bytes.take(1024)).unwrap_or_else(|it| it.to_string()));
        }
        Ok((tag, bytes))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if let Some(process) = &self.process {
            process.kill();
            let _ = process.wait();
        }
    }
}

fn enter_jail(git_dir: impl AsFd, socket: &UnixStream) -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(null)?;
    let limit = Some(MAX_MEMORY);
    // A lower limit stays.
    let _ = rustix::process::setrlimit(Resource::Data, Rlimit { current: limit, maximum: limit });

    rustix::process::fchdir(git_dir)?;
    jail::enter_mount_namespace()?;
    let root = mount::clone(rustix::fs::CWD, ".", false)?;
    // The guest may have made devices.
    let set = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOEXEC;
    Attributes { set, ..Attributes::default() }.apply(&root)?;
    jail::pivot_into(root)?;
    let syscalls = Syscalls::basic().allow(&[
        libc::SYS_fcntl,
        libc::SYS_fstat,
        libc::SYS_getcwd,
        libc::SYS_getdents64,
        libc::SYS_lseek,
        libc::SYS_newfstatat,
        libc::SYS_openat,
        libc::SYS_pread64,
        libc::SYS_recvfrom,
        libc::SYS_sendto,
        libc::SYS_statx,
    ]);
    jail::seal(
        &[socket.as_raw_fd()],
        CapabilitySet::DAC_OVERRIDE,
        LandlockPolicy::ReadOnly,
        syscalls,
    )
}

/// Answers a [`Reader`] until it hangs up.
pub fn serve(
    git_dir: &Path,
    socket: &UnixStream,
    hash: gix_hash::Kind,
    max_object_len: usize,
) -> Result<()> {
    let refs = Refs::read(&gix_ref::file::Store::at(git_dir.into(), hash))?;
    send(socket, REFS, &serde_json::to_vec(&refs)?)?;
    let mut requests = BufReader::new(socket).lines().peekable();
    // Most repositories have nothing new, and are asked for nothing.
    requests.peek();
    let options = gix_odb::store::init::Options {
        alloc_limit_bytes: Some(max_object_len),
        ..Default::default()
    };
    let objects = gix_odb::at_opts(git_dir.join("objects"), hash, [], options)?;
    let mut buffer = Vec::new();
    for request in requests {
        match objects.try_find(&ObjectId::from_hex(request?.as_bytes())?, &mut buffer)? {
            Some(object) => {
                let tag = (0..).zip(KINDS).find(|(_, kind)| *kind == object.kind);
                send(socket, tag.map_or(MISSING, |(tag, _)| tag), object.data)?;
            }
            None => send(socket, MISSING, &[])?,
        }
    }
    Ok(())
}

fn send(mut socket: &UnixStream, tag: u8, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(&[&[tag][..], &(bytes.len() as u64).to_le_bytes()].concat())?;
    socket.write_all(bytes)
}
