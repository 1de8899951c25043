//! Makes a new process's descriptors: pipes and sockets whose other ends we relay, and its
//! terminal.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use agentvm_protocol::spec::{Descriptor, Process, WindowSize};
use agentvm_protocol::{Endpoint, Relay, StreamId, Ticket};
use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, Uid};
use rustix::pty::OpenptFlags;
use rustix::termios::{OptionalActions, OutputModes};

/// A new process's own ends of its pipes and sockets, by descriptor number. The terminal's are
/// missing: it is made in the container.
pub struct ChildEnds(Vec<Option<OwnedFd>>);

/// guest-init's ends of a new process's pipes and sockets, which become streams to the host once
/// the process is ready.
pub struct RelayEnds(Vec<(Descriptor, Option<OwnedFd>)>);

pub fn make(process: &Process) -> io::Result<(ChildEnds, RelayEnds)> {
    let (mut child_ends, mut relay_ends): (Vec<Option<OwnedFd>>, _) = (Vec::new(), Vec::new());
    for &descriptor in &process.descriptors {
        let (theirs, ours): (Option<OwnedFd>, Option<OwnedFd>) = match descriptor {
            Descriptor::Input => io::pipe().map(|(r, w)| (Some(r.into()), Some(w.into())))?,
            Descriptor::Output => io::pipe().map(|(r, w)| (Some(w.into()), Some(r.into())))?,
            Descriptor::Duplex => {
                UnixStream::pair().map(|(a, b)| (Some(a.into()), Some(b.into())))?
            }
            Descriptor::Null | Descriptor::Terminal(_) | Descriptor::Previous => (None, None),
        };
        // So that the process can open /dev/stdout and its kin by name.
        if let Some(fd) = &theirs {
            rustix::fs::fchown(fd, Some(Uid::from_raw(process.uid)), None)?;
        }
        child_ends.push(theirs);
        relay_ends.push((descriptor, ours));
    }
    Ok((ChildEnds(child_ends), RelayEnds(relay_ends)))
}

impl RelayEnds {
    pub fn open_streams(
        self,
        owner: Ticket,
        mut master: Option<OwnedFd>,
        relay: &mut Relay,
    ) -> io::Result<()> {
        for (slot, (descriptor, fd)) in (0..).zip(self.0) {
            let id = StreamId { owner, slot };
            let fd = if matches!(descriptor, Descriptor::Terminal(_)) { master.take() } else { fd };
            let Some(endpoint) = fd.map(Endpoint::new).transpose()? else { continue };
            match descriptor {
                Descriptor::Input => relay.open_sink(id, endpoint),
                Descriptor::Output => relay.open_source(id, endpoint),
                _ => relay.open_duplex(id, endpoint)?,
            }
        }
        Ok(())
    }
}

impl ChildEnds {
    /// Gives each descriptor its number, in the process itself.
    pub fn install(self, process: &Process, terminal: Option<&Terminal>) -> Result<()> {
        let count = i32::try_from(self.0.len())?;
        let mut fds: Vec<OwnedFd> = Vec::new();
        for (descriptor, fd) in process.descriptors.iter().zip(self.0) {
            let null;
            let fd = match (descriptor, &fd) {
                (_, Some(fd)) => Some(fd),
                (Descriptor::Terminal(_), _) => terminal.map(|terminal| &terminal.slave),
                (Descriptor::Previous, _) => fds.last(),
                _ => {
                    null = File::options()
                        .read(true)
                        .write(true)
                        .open("/dev/null")
                        .context("open /dev/null")?
                        .into();
                    Some(&null)
                }
            };
            // Above every final number, so that placing one closes no other.
            fds.push(rustix::io::fcntl_dupfd_cloexec(
                fd.context("a descriptor has no source")?,
                count,
            )?);
        }
        Ok((0..)
            .zip(&fds)
            .try_for_each(|(number, fd)| agentvm_sys::fd::place(fd.as_fd(), number))?)
    }
}

/// Both ends of a process's pseudoterminal in the container.
pub struct Terminal {
    pub master: OwnedFd,
    pub slave: OwnedFd,
}

impl Terminal {
    /// Makes the process's controlling terminal, if it is to have one, in the container's devpts.
    pub fn open(process: &Process) -> Result<Option<Self>> {
        let Some(&Descriptor::Terminal(size)) = process.descriptors.first() else {
            return Ok(None);
        };
        Self::open_sized(size, process).map(Some).context("open /dev/ptmx")
    }

    fn open_sized(size: WindowSize, process: &Process) -> io::Result<Self> {
        let master = rustix::fs::open(
            "/dev/ptmx",
            OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        rustix::pty::unlockpt(&master)?;
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
        rustix::termios::tcsetwinsize(&slave, size.into())?;
        if process.has_bare_newlines {
            let mut settings = rustix::termios::tcgetattr(&slave)?;
            settings.output_modes -= OutputModes::ONLCR;
            rustix::termios::tcsetattr(&slave, OptionalActions::Now, &settings)?;
        }
        rustix::fs::fchown(&slave, Some(Uid::from_raw(process.uid)), None)?;
        rustix::process::ioctl_tiocsctty(&slave)?;
        // Out of the way of the numbers that `ChildEnds::install` fills.
        let above =
            i32::try_from(agentvm_sys::socket::MAX_DESCRIPTORS).map_err(io::Error::other)?;
        Ok(Self {
            master: rustix::io::fcntl_dupfd_cloexec(master, above)?,
            slave: rustix::io::fcntl_dupfd_cloexec(slave, above)?,
        })
    }
}
