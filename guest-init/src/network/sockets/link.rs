//! Opens links to the host's relay, and pumps a socket's data over one. They are TCP in our own
//! network namespace, where the container cannot see them.

use std::io::{self, PipeReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};

use agentvm_protocol::sockets::{self, Kind, Pump, RELAY_PORT, Reply, Request, Wait};
use rustix::event::{PollFd, PollFlags};

/// The reply is never [`Reply::Failed`], which becomes the error.
pub fn open(request: &Request) -> io::Result<(TcpStream, Reply)> {
    let exchange = || {
        let mut link = TcpStream::connect((Ipv4Addr::LOCALHOST, RELAY_PORT))?;
        link.set_nodelay(true)?;
        link.write_all(&sockets::encode(request)?)?;
        let mut len = [0; 4];
        link.read_exact(&mut len)?;
        let mut json = sockets::buffer_for(len)?;
        link.read_exact(&mut json)?;
        io::Result::Ok((link, serde_json::from_slice(&json)?))
    };
    match exchange() {
        Ok((_, Reply::Failed(errno))) => Err(io::Error::from_raw_os_error(errno)),
        // The host is at its limit, or has been replaced.
        Err(_) => Err(io::ErrorKind::ConnectionRefused.into()),
        opened => opened,
    }
}

/// Returns when the connection is over. If `stop` is closed, so is the connection.
pub fn pump(
    kind: Kind,
    socket: &OwnedFd,
    link: &TcpStream,
    mut stop: Option<PipeReader>,
) -> io::Result<()> {
    let mut pump = Pump::new(kind, socket);
    loop {
        let events = match pump.advance(socket.as_fd(), link.as_fd()) {
            Wait::Finished => return Ok(()),
            Wait::Nothing => continue,
            Wait::For { socket, link } => [socket, link],
        };
        let stop_fd = stop.as_ref().map(|stop| (stop.as_fd(), PollFlags::IN));
        let all = stop_fd.into_iter().chain([socket.as_fd(), link.as_fd()].into_iter().zip(events));
        let mut fds: Vec<_> = (all.filter(|(_, events)| !events.is_empty()))
            .map(|(fd, events)| PollFd::from_borrowed_fd(fd, events))
            .collect();
        agentvm_sys::fd::poll_until(&mut fds, None)?;
        if stop.is_some() && !fds[0].revents().is_empty() {
            stop = None;
            pump.close();
        }
    }
}
