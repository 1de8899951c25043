//! Relays connections to the host's Unix sockets that the container has mounted.
//!
//! A socket of ours is mounted in the place of each. A process carries its connections to the
//! broker, as TCP in our own network namespace, where the container cannot see them.

use std::io::{self, PipeReader, PipeWriter};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use agentvm_protocol::network::unix_socket_address;
use agentvm_protocol::spec::{Mount, MountSource};
use agentvm_sys::mount::{self, Tree};
use agentvm_sys::process::Child;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::Mode;

use crate::paths::HOST_TREE;

const MAX_CONNECTIONS: usize = 512;
const STACK_LEN: usize = 64 << 10;
const FINISH_LIMIT: Duration = Duration::from_secs(2);

/// Where our socket for the host's is.
pub fn path(number: u16) -> PathBuf {
    format!("/socket-{number}").into()
}

/// The process that relays the container's connections to mounted Unix sockets.
pub struct UnixSockets {
    process: Child,
    /// Closed to say that the container has ended.
    end_signal: PipeWriter,
}

impl UnixSockets {
    /// Starts nothing if no socket is mounted.
    pub fn start(mounts: &[Mount]) -> io::Result<Option<Self>> {
        let mut listeners = Vec::new();
        for mount in mounts {
            if let MountSource::HostSocket { number } = mount.source {
                listeners.push((number, listen_like(&mount.destination, number)?));
            }
        }
        if listeners.is_empty() {
            return Ok(None);
        }
        let (ended, end_signal) = io::pipe()?;
        let process = agentvm_sys::process::fork(|| {
            let keep = listeners.iter().map(|(_, listener)| listener.as_raw_fd());
            agentvm_sys::fd::close_all_except(
                &keep.chain([ended.as_raw_fd()]).collect::<Vec<_>>(),
            )?;
            serve(&listeners, &ended)?;
            Ok(0)
        })?;
        Ok(Some(Self { process, end_signal }))
    }

    /// Waits for what the container has written to be passed on.
    pub fn finish(self) -> io::Result<()> {
        drop(self.end_signal);
        self.process.ends_within(FINISH_LIMIT).map(drop)
    }
}

/// With the owner and mode of the host's socket, so that our kernel admits the same users.
fn listen_like(original: &Path, number: u16) -> io::Result<UnixListener> {
    let original = Tree::new(mount::locate(HOST_TREE)?.as_fd()).find(original)?;
    let original = rustix::fs::fstat(original)?;
    let listener = UnixListener::bind(path(number))?;
    std::os::unix::fs::chown(path(number), Some(original.st_uid), Some(original.st_gid))?;
    rustix::fs::chmod(path(number), Mode::from_raw_mode(original.st_mode))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn serve(listeners: &[(u16, UnixListener)], ended: &PipeReader) -> io::Result<()> {
    let mut connections: Vec<JoinHandle<()>> = Vec::new();
    // Each connection holds a clone until both of its directions have ended.
    let count = Arc::new(());
    loop {
        let mut fds = vec![PollFd::new(ended, PollFlags::IN)];
        fds.extend(listeners.iter().map(|(_, listener)| PollFd::new(listener, PollFlags::IN)));
        agentvm_sys::fd::poll_until(&mut fds, None)?;
        connections.retain(|connection| !connection.is_finished());
        for &(number, ref listener) in listeners {
            let clients = listener.incoming().map_while(Result::ok);
            for client in clients.filter(|_| Arc::strong_count(&count) <= MAX_CONNECTIONS) {
                let counted = Arc::clone(&count);
                // A client that cannot be served sees its connection closed.
                connections.extend(spawn(move || relay(client, number, counted)));
            }
        }
        if !fds[0].revents().is_empty() {
            connections.into_iter().for_each(|connection| drop(connection.join()));
            return Ok(());
        }
    }
}

/// Returns when the client has no more to say. Replies go on in a thread of their own.
fn relay(client: UnixStream, number: u16, counted: Arc<()>) -> io::Result<()> {
    let server = TcpStream::connect(unix_socket_address(number))?;
    server.set_nodelay(true)?;
    let ends = Arc::new((client, server, counted));
    let for_replies = Arc::clone(&ends);
    spawn(move || {
        let (client, server, _) = &*for_replies;
        let copied = io::copy(&mut &*server, &mut &*client);
        client.shutdown(if copied.is_ok() { Shutdown::Write } else { Shutdown::Both })
    })?;
    let (client, server, _) = &*ends;
    if io::copy(&mut &*client, &mut &*server).is_err() {
        client.shutdown(Shutdown::Read)?;
    }
    server.shutdown(Shutdown::Write)
}

fn spawn(body: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().stack_size(STACK_LEN).spawn(|| drop(body()))
}
