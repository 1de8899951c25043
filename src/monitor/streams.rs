//! Opens the host's side of a process's standard streams, terminal and preserved descriptors.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use agentvm_protocol::spec::{Descriptor, WindowSize};
use agentvm_protocol::{Endpoint, Relay, StreamId, Ticket};
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{FileType, Mode, OFlags, Stat};
use rustix::pty::OpenptFlags;
use rustix::termios::{self, OptionalActions, OutputModes, Termios};

const MAX_PRESERVED: u32 = 128;
pub(super) const OUT_OF_DESCRIPTORS: &str = "the monitor is out of descriptors; end some execs";

/// The host's descriptors that a guest process's streams are relayed to, one for each of the
/// process's own. With a terminal, the first is read and the second written.
#[derive(Debug)]
pub struct Streams(Vec<(Descriptor, OwnedFd)>);

/// The host's terminal behind a process's own. It is raw, so that only the guest edits lines.
#[derive(Debug)]
pub enum Terminal {
    /// A new one, whose master the engine holds.
    Lent { slave: OwnedFd },
    /// The caller's, put back as it was when this is dropped.
    Borrowed { tty: OwnedFd, saved: Termios },
}

impl Streams {
    /// Our own standard streams and `preserved` more descriptors.
    pub fn inherit(preserved: u32) -> Result<Self> {
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        let is_null = |stat: Stat| stat.st_rdev == rustix::fs::makedev(1, 3);
        let identity =
            |fd: BorrowedFd<'_>| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        let input =
            if is_null(rustix::fs::fstat(&stdin)?) { Descriptor::Null } else { Descriptor::Input };
        let is_merged = identity(stdout.as_fd())? == identity(stderr.as_fd())?;
        let errors = if is_merged { Descriptor::Previous } else { Descriptor::Output };
        Self(vec![
            (input, private_copy(stdin.as_fd(), OFlags::RDONLY)?),
            (Descriptor::Output, private_copy(stdout.as_fd(), OFlags::WRONLY)?),
            (errors, private_copy(stderr.as_fd(), OFlags::WRONLY)?),
        ])
        .preserve(preserved)
    }

    /// A new terminal, whose master is sent to the engine's `socket`.
    pub fn lend_terminal(
        socket: &Path,
        size: WindowSize,
        preserved: u32,
    ) -> Result<(Self, Terminal)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = rustix::pty::openpt(flags).context("open a terminal")?;
        rustix::pty::unlockpt(&master)?;
        let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
        make_raw(slave.as_fd(), OutputModes::empty())?;
        termios::tcsetwinsize(&slave, size.into())?;
        let streams =
            Self::terminal(slave.try_clone()?, slave.try_clone()?, size)?.preserve(preserved)?;
        let name = rustix::pty::ptsname(&master, Vec::new())?;
        UnixStream::connect(socket)
            .and_then(|engine| {
                agentvm_sys::socket::send_bytes(&engine, name.as_bytes(), &[master.as_fd()])
            })
            .with_context(|| format!("send the terminal to {}", socket.display()))?;
        Ok((streams, Terminal::Lent { slave }))
    }

    /// A terminal that is relayed to our standard input and output.
    pub fn borrow_terminal(preserved: u32) -> Result<(Self, Terminal)> {
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        let tty = match [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()]
            .into_iter()
            .find(IsTerminal::is_terminal)
        {
            Some(tty) => tty.try_clone_to_owned()?,
            None => std::fs::File::open("/dev/tty")
                .context("open /dev/tty (set process.terminal to false to run without one)")?
                .into(),
        };
        let size = window_size(tty.as_fd()).unwrap_or_default();
        let (input, output) = (
            private_copy(stdin.as_fd(), OFlags::RDONLY)?,
            private_copy(stdout.as_fd(), OFlags::WRONLY)?,
        );
        let streams = Self::terminal(input, output, size)?.preserve(preserved)?;
        // As under runc, this terminal adds the carriage returns, so that a file or pipe gets none.
        let saved = make_raw(tty.as_fd(), OutputModes::OPOST)?;
        Ok((streams, Terminal::Borrowed { tty, saved }))
    }

    fn terminal(input: OwnedFd, output: OwnedFd, size: WindowSize) -> io::Result<Self> {
        let unused = output.try_clone()?;
        Ok(Self(vec![
            (Descriptor::Terminal(size), input),
            (Descriptor::Previous, output),
            (Descriptor::Previous, unused),
        ]))
    }

    fn preserve(mut self, count: u32) -> Result<Self> {
        ensure!(count <= MAX_PRESERVED, "at most {MAX_PRESERVED} descriptors can be preserved");
        for number in (3..).take(count as usize) {
            let preserved =
                agentvm_sys::fd::inherited(number).map_err(Into::into).and_then(classify);
            self.0.push(preserved.with_context(|| format!("preserve descriptor {number}"))?);
        }
        Ok(self)
    }

    /// As they came to the monitor with an exec.
    pub(super) fn received(descriptors: &[Descriptor], fds: Vec<OwnedFd>) -> Result<Self> {
        ensure!(descriptors.len() == fds.len(), OUT_OF_DESCRIPTORS);
        Ok(Self(descriptors.iter().copied().zip(fds).collect()))
    }

    /// For a restored process, which may use a stream that a new one would not.
    pub fn with_all_in_use(mut self) -> Self {
        if !self.is_terminal() {
            for (descriptor, _) in &mut self.0 {
                *descriptor = match *descriptor {
                    Descriptor::Null => Descriptor::Input,
                    Descriptor::Previous => Descriptor::Output,
                    other => other,
                };
            }
        }
        self
    }

    pub fn descriptors(&self) -> Vec<Descriptor> {
        self.0.iter().map(|&(descriptor, _)| descriptor).collect()
    }

    pub(super) fn as_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.0.iter().map(|(_, fd)| fd.as_fd()).collect()
    }

    pub(super) fn is_terminal(&self) -> bool {
        matches!(self.0.first(), Some((Descriptor::Terminal(_), _)))
    }

    pub(super) fn open(self, owner: Ticket, relay: &mut Relay) -> io::Result<()> {
        let is_terminal = self.is_terminal();
        for (slot, (descriptor, fd)) in (0..).zip(self.0) {
            let id = StreamId { owner, slot };
            match descriptor {
                Descriptor::Input | Descriptor::Terminal(_) => {
                    relay.open_source(id, Endpoint::new(fd)?)
                }
                Descriptor::Output => relay.open_sink(id, Endpoint::new(fd)?),
                Descriptor::Duplex => relay.open_duplex(id, Endpoint::new(fd)?)?,
                Descriptor::Previous if is_terminal && slot == 1 => {
                    relay.open_sink(StreamId { owner, slot: 0 }, Endpoint::new(fd)?);
                }
                Descriptor::Previous | Descriptor::Null => {}
            }
        }
        Ok(())
    }
}

impl Terminal {
    pub fn is_borrowed(&self) -> bool {
        matches!(self, Self::Borrowed { .. })
    }

    /// Leaves the caller's session and standard streams, since engines wait for those to close.
    /// A lent terminal becomes the controlling one, which is how a resize is heard of.
    pub fn detach_from_caller(terminal: Option<&Self>) -> io::Result<()> {
        rustix::process::setsid()?;
        if let Some(Self::Lent { slave }) = terminal {
            rustix::process::ioctl_tiocsctty(slave)?;
        }
        let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
        (0..3).try_for_each(|number| agentvm_sys::fd::place(null.as_fd(), number))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if let Self::Borrowed { tty, saved } = self {
            let _ = termios::tcsetattr(tty, OptionalActions::Now, saved);
        }
    }
}

pub(super) fn window_size(fd: BorrowedFd<'_>) -> Option<WindowSize> {
    termios::tcgetwinsize(fd)
        .ok()
        .map(|size| WindowSize { rows: size.ws_row, columns: size.ws_col })
}

/// Makes it raw but for the `kept` modes, and returns the settings that it had.
fn make_raw(tty: BorrowedFd<'_>, kept: OutputModes) -> io::Result<Termios> {
    let saved = termios::tcgetattr(tty)?;
    let mut raw = saved.clone();
    raw.make_raw();
    raw.output_modes |= saved.output_modes & kept;
    termios::tcsetattr(tty, OptionalActions::Now, &raw)?;
    Ok(saved)
}

fn classify(fd: OwnedFd) -> Result<(Descriptor, OwnedFd)> {
    use rustix::net::{SocketType, sockopt};
    let access = rustix::fs::fcntl_getfl(&fd)? & OFlags::RWMODE;
    let descriptor = match FileType::from_raw_mode(rustix::fs::fstat(&fd)?.st_mode) {
        FileType::Socket
            if sockopt::socket_type(&fd)? == SocketType::STREAM
                && !sockopt::socket_acceptconn(&fd)? =>
        {
            Descriptor::Duplex
        }
        FileType::Socket | FileType::Directory => {
            bail!(
                "only streams can enter a VM, and not directories or listening or datagram sockets"
            )
        }
        _ if access == OFlags::RDONLY => Descriptor::Input,
        _ if access == OFlags::WRONLY => Descriptor::Output,
        _ => Descriptor::Duplex,
    };
    Ok((descriptor, private_copy(fd.as_fd(), access)?))
}

/// Opens a pipe or terminal anew if it can, so that `O_NONBLOCK` on ours troubles nobody else.
fn private_copy(fd: BorrowedFd<'_>, access: OFlags) -> io::Result<OwnedFd> {
    let is_pipe = FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode) == FileType::Fifo;
    let is_slave = || fd.is_terminal() && rustix::pty::ptsname(fd, Vec::new()).is_err();
    let flags = access | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let reopen =
        || rustix::fs::open(format!("/proc/self/fd/{}", fd.as_raw_fd()), flags, Mode::empty()).ok();
    (is_pipe || is_slave()).then(reopen).flatten().map_or_else(|| fd.try_clone_to_owned(), Ok)
}
