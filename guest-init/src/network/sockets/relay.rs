//! Answers the kernel's questions about Unix sockets, with a thread for each connection. The host
//! limits how many there can be.

use std::collections::{HashMap, VecDeque};
use std::io::{self, PipeReader, PipeWriter, Read};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use agentvm_protocol::sockets::{Kind, MAX_DATAGRAM_LEN, Peer, Reply, Request};
use agentvm_sys::guest_ioctl::{RELAY_PREFIX, RelayRequest};
use agentvm_sys::{fd, lock, mount};
use anyhow::Result;
use rustix::event::{PollFd, PollFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, sockopt};
use rustix::process::{Resource, Rlimit};

use super::channel::{Call, Channel};
use super::link;
use crate::paths::HOST_TREE;

const STACK_LEN: usize = 64 << 10;
const MAX_DESCRIPTORS: u64 = 16 << 10;
/// The socket that stands for one of the host's outlives its file. The oldest gives way.
const MAX_DATAGRAM_PROXIES: usize = 64;
/// For a caller to finish its `connect` once we have answered.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(10);
/// The host listens from the `bind` on, so a client may come before the `listen`.
const LISTEN_LIMIT: Duration = Duration::from_secs(2);
const RETRY_TIME: Duration = Duration::from_millis(20);

/// What the threads share.
struct Relay {
    channel: Channel,
    /// Closing one of these ends a datagram proxy.
    datagram_proxies: Mutex<VecDeque<PipeWriter>>,
}

/// Held by each connection, so that the process can wait for them all.
type Busy = mpsc::Sender<()>;

/// Returns once `ended` is closed and the connections are over. `catching_up` is closed when the
/// binds that were asked for before we began are done.
pub fn serve(channel: &Channel, ended: &PipeReader, catching_up: PipeWriter) -> Result<()> {
    crate::kernel::use_cpus(|_| true)?;
    let most = Some(MAX_DESCRIPTORS);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let relay =
        Arc::new(Relay { channel: channel.try_clone()?, datagram_proxies: Mutex::default() });
    let (busy, all_done) = mpsc::channel();
    let (binder, in_order) = mpsc::channel();
    let (for_binder, binder_busy) = (Arc::clone(&relay), busy.clone());
    spawn(move || {
        for_binder.bind_and_close(&in_order, &binder_busy);
        Ok(())
    })?;
    let mut catching_up = Some(catching_up);
    loop {
        while let Some(call) = channel.next_call()? {
            if call.operation != RelayRequest::CONNECT {
                binder.send(Job::Call(call))?;
                continue;
            }
            let (call, relay, busy) = (Arc::new(call), Arc::clone(&relay), busy.clone());
            let for_thread = Arc::clone(&call);
            if let Err(error) = spawn(move || relay.connect(&for_thread, busy)) {
                let _ = channel.answer(&call, Err(error));
            }
        }
        catching_up.take().map(Job::Release).into_iter().try_for_each(|job| binder.send(job))?;
        let mut fds = [PollFd::new(ended, PollFlags::IN), PollFd::new(channel, PollFlags::IN)];
        fd::poll_until(&mut fds, None)?;
        if !fds[0].revents().is_empty() {
            lock(&relay.datagram_proxies).clear();
            drop((busy, binder));
            let _ = all_done.recv();
            return Ok(());
        }
    }
}

/// The work of the one thread that keeps binds and closes in order.
enum Job {
    Call(Call),
    /// Close this pipe.
    Release(PipeWriter),
}

impl Relay {
    /// Carries a call to one of the host's sockets.
    fn connect(&self, call: &Call, _busy: Busy) -> io::Result<()> {
        let (path, kind) = (call.path.clone(), call.kind);
        let opened = link::open(&Request::Connect { path, kind, caller: call.caller });
        let (link, server, proxy) = match opened.and_then(|it| Ok((it, new_socket(kind)?))) {
            Ok(((link, Reply::Connected(server)), proxy)) => (link, server, proxy),
            Ok(_) => return self.channel.answer(call, Err(io::ErrorKind::InvalidData.into())),
            Err(error) => return self.channel.answer(call, Err(error)),
        };
        if kind == Kind::Datagram {
            let stop = self.add_datagram_proxy(&proxy);
            self.channel.answer(call, Ok(stop.is_ok().then(|| proxy.as_fd())))?;
            return link::pump(kind, &proxy, &link, Some(stop?));
        }
        server.act(|| self.channel.answer(call, Ok(Some(proxy.as_fd()))))?;
        if !fd::ready_within(proxy.as_fd(), PollFlags::IN, ARRIVAL_LIMIT)? {
            return Ok(());
        }
        let client = rustix::net::accept(proxy)?;
        allow_long_messages(kind, &client)?;
        link::pump(kind, &client, &link, None)
    }

    fn add_datagram_proxy(&self, proxy: &OwnedFd) -> io::Result<PipeReader> {
        sockopt::set_socket_passcred(proxy, true)?;
        let (stop, keep_going) = io::pipe()?;
        let mut all = lock(&self.datagram_proxies);
        all.truncate(MAX_DATAGRAM_PROXIES - 1);
        all.push_front(keep_going);
        Ok(stop)
    }

    fn bind_and_close(&self, jobs: &mpsc::Receiver<Job>, busy: &Busy) {
        // The host listens for as long as such a link is open.
        let mut listeners: HashMap<u64, TcpStream> = HashMap::new();
        for job in jobs {
            let call = match job {
                Job::Call(call) => call,
                Job::Release(pipe) => {
                    drop(pipe);
                    continue;
                }
            };
            let mut new_file = None;
            let outcome = if call.operation == RelayRequest::BIND {
                bind(&call, busy).map(|(link, file)| {
                    listeners.insert(call.number, link);
                    new_file = file;
                })
            } else {
                listeners.remove(&call.number).map_or(Ok(()), |mut link| {
                    link.shutdown(Shutdown::Write)?;
                    link.read(&mut [0]).map(drop)
                })
            };
            let _ =
                self.channel.answer(&call, outcome.map(|()| new_file.as_ref().map(AsFd::as_fd)));
        }
    }
}

/// Has the host listen for a bound socket. Also returns the socket's file, if that is a new one.
fn bind(call: &Call, busy: &Busy) -> io::Result<(TcpStream, Option<OwnedFd>)> {
    let (kind, number, busy) = (call.kind, call.number, busy.clone());
    let (link, reply) = link::open(&Request::Bind { path: call.path.clone(), kind, number })?;
    spawn(move || accept_all(kind, number, &busy))?;
    let is_replaced = reply == Reply::Bound { is_replaced: true };
    // Without the new file, calls from this side still arrive, by way of the host.
    let file = (is_replaced && crate::files::settle().is_ok()).then(|| {
        mount::locate(Path::new(HOST_TREE).join(std::ffi::OsStr::from_bytes(&call.path))).ok()
    });
    Ok((link, file.flatten()))
}

/// Passes the host's clients to a bound socket, until the host no longer listens for it.
fn accept_all(kind: Kind, number: u64, busy: &Busy) -> io::Result<()> {
    loop {
        let (link, client) = match link::open(&Request::Accept { number }) {
            Ok((link, Reply::Connected(client))) => (link, client),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            _ => {
                std::thread::sleep(RETRY_TIME);
                continue;
            }
        };
        // A client that cannot be served sees its connection closed.
        let Ok(socket) = dial(kind, number, client) else {
            std::thread::sleep(RETRY_TIME);
            continue;
        };
        if kind == Kind::Datagram {
            link::pump(kind, &socket, &link, None)?;
            continue;
        }
        let busy = busy.clone();
        let _ = spawn(move || link::pump(kind, &socket, &link, None).map(|()| drop(busy)));
    }
}

/// Connects to a bound socket as `client`, and waits while its backlog is full.
fn dial(kind: Kind, number: u64, client: Peer) -> io::Result<OwnedFd> {
    let name = SocketAddrUnix::new_abstract_name(&[RELAY_PREFIX, &number.to_ne_bytes()].concat())?;
    let (socket, deadline) = (new_socket(kind)?, Instant::now() + LISTEN_LIMIT);
    allow_long_messages(kind, &socket)?;
    loop {
        match client.act(|| Ok(rustix::net::connect(&socket, &name)?)) {
            Err(_) if Instant::now() < deadline => std::thread::sleep(RETRY_TIME),
            connected => return connected.map(|()| socket),
        }
    }
}

fn new_socket(kind: Kind) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(
        AddressFamily::UNIX,
        kind.socket_type(),
        SocketFlags::CLOEXEC,
        None,
    )?)
}

fn allow_long_messages(kind: Kind, socket: &OwnedFd) -> io::Result<()> {
    if kind != Kind::Stream {
        sockopt::set_socket_send_buffer_size(socket, MAX_DATAGRAM_LEN)?;
    }
    Ok(())
}

fn spawn(body: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().stack_size(STACK_LEN).spawn(|| drop(body())).map(drop)
}
