//! Runs the relay's event loop, with a task for each link from the guest and each local client.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net as blocking;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use agentvm_protocol::network::unix_socket_number;
use agentvm_protocol::sockets::{self, Kind, Peer, Pump, RELAY_PORT, Reply, Request, Wait};
use agentvm_sys::socket;
use anyhow::Result;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::SocketFlags;
use serde::de::DeserializeOwned;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::{LocalSet, spawn_blocking, spawn_local};

use super::files::{Listener, SocketFiles};
use super::notify;
use crate::debug_log::Subscription;
use crate::fs::{RelayCommand, TreePath};

/// A connection takes one of these, and a listener two.
const MAX_LINKS: usize = 1024;
/// A link that carries messages has larger buffers, and counts as this many more.
const MESSAGE_LINK_COST: u32 = 3;
const MAX_CLIENTS: usize = 8;
const MAX_FILE_THREADS: usize = 8;
/// The sockets that the file server has had bound, and that the guest has yet to ask for.
const MAX_UNCLAIMED: usize = 64;
const CLAIM_LIMIT: Duration = Duration::from_secs(30);
const RETRY_TIME: Duration = Duration::from_millis(100);

/// A link from the guest, with its place among [`MAX_LINKS`].
struct Link {
    stream: UnixStream,
    permit: OwnedSemaphorePermit,
}

/// What the tasks share.
struct Relay {
    files: Arc<SocketFiles>,
    /// The paths of the sockets that are mounted by name.
    numbered: HashMap<u16, TreePath>,
    room: Arc<Semaphore>,
    unclaimed: RefCell<VecDeque<Listener>>,
    /// Takes a link to the task of the listener with that number.
    listeners: RefCell<HashMap<u64, mpsc::Sender<Link>>>,
}

/// Serves until the broker, which sends `links`, has gone.
pub fn serve(
    files: SocketFiles,
    numbered: HashMap<u16, TreePath>,
    links: blocking::UnixStream,
    commands: blocking::UnixListener,
) -> Result<()> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().max_blocking_threads(MAX_FILE_THREADS).thread_name("agentvm-sockets");
    let relay = Rc::new(Relay {
        files: files.into(),
        numbered,
        room: Semaphore::new(MAX_LINKS).into(),
        unclaimed: RefCell::default(),
        listeners: RefCell::default(),
    });
    LocalSet::new().block_on(&builder.build()?, async {
        spawn_local(Rc::clone(&relay).accept_clients(watch(OwnedFd::from(commands))?));
        let links = watch(links)?;
        while let Some((port, mut fds)) = receive::<u16>(&links).await? {
            let (Some(fd), Ok(permit)) = (fds.pop(), Arc::clone(&relay.room).try_acquire_owned())
            else {
                log::debug!(target: "network", "unix: at the limit of {MAX_LINKS} connections");
                continue;
            };
            let Ok(stream) = UnixStream::from_std(fd.into()) else { continue };
            spawn_local(Rc::clone(&relay).serve_link(port, Link { stream, permit }));
        }
        Ok(())
    })
}

/// Turns the log on in the relay at the other end of `relay`.
pub fn start_debug_log(relay: &blocking::UnixStream, subscription: &Subscription) -> Result<()> {
    let command = RelayCommand::DebugLog(subscription.filter.clone());
    socket::send_with(relay, &command, &[subscription.socket.as_fd()])?;
    Ok(socket::receive::<bool>(relay).map(drop)?)
}

impl Relay {
    async fn accept_clients(self: Rc<Self>, commands: AsyncFd<OwnedFd>) {
        let room = Arc::new(Semaphore::new(MAX_CLIENTS));
        while let Ok(permit) = Arc::clone(&room).acquire_owned().await {
            let (client, relay) = (accept(&commands).await, Rc::clone(&self));
            spawn_local(
                async move { relay.serve_client(client.into()).await.map(|()| drop(permit)) },
            );
        }
    }

    /// Serves the file server, or `agentvm debug`.
    async fn serve_client(self: Rc<Self>, client: blocking::UnixStream) -> io::Result<()> {
        let client = watch(client)?;
        while let Some((command, fds)) = receive(&client).await? {
            let is_done = match command {
                RelayCommand::DebugLog(filter) => {
                    Subscription::received(filter, fds).map(Subscription::start).is_ok()
                }
                RelayCommand::Bind { path, kind, mode, owner } => {
                    let bound = self.on_files(move |it| it.bind(&path, kind, mode, owner)).await;
                    bound.map(|listener| self.keep_until_claimed(listener)).is_ok()
                }
            };
            socket::send(client.get_ref(), &is_done)?;
        }
        Ok(())
    }

    fn keep_until_claimed(self: &Rc<Self>, listener: Listener) {
        let mut unclaimed = self.unclaimed.borrow_mut();
        if unclaimed.is_empty() {
            let relay = Rc::clone(self);
            // One that is dropped too soon is replaced when the guest does ask.
            spawn_local(async move {
                tokio::time::sleep(CLAIM_LIMIT).await;
                relay.unclaimed.borrow_mut().clear();
            });
        }
        unclaimed.truncate(MAX_UNCLAIMED - 1);
        unclaimed.push_front(listener);
    }

    async fn serve_link(self: Rc<Self>, port: u16, mut link: Link) -> io::Result<()> {
        if port != RELAY_PORT {
            return self.serve_numbered(port, link).await;
        }
        let mut len = [0; 4];
        link.stream.read_exact(&mut len).await?;
        let mut json = sockets::buffer_for(len)?;
        link.stream.read_exact(&mut json).await?;
        let served = match serde_json::from_slice(&json)? {
            Request::Connect { path, kind, caller } => {
                self.connect(&mut link, path, kind, caller).await
            }
            Request::Bind { path, kind, number } => self.bind(&mut link, path, kind, number).await,
            Request::Accept { number } => {
                let listener = self.listeners.borrow().get(&number).cloned();
                match listener.as_ref().map(mpsc::Sender::try_reserve) {
                    Some(Ok(place)) => {
                        place.send(link);
                        return Ok(());
                    }
                    Some(Err(_)) => Err(Errno::BUSY.into()),
                    None => Err(Errno::NOENT.into()),
                }
            }
        };
        match served {
            Ok(()) => Ok(()),
            Err(error) => link.fail(&error).await,
        }
    }

    /// A guest that an earlier release saved dials a port for each mounted socket, and sends the
    /// bare stream.
    async fn serve_numbered(&self, port: u16, mut link: Link) -> io::Result<()> {
        let path = unix_socket_number(port).and_then(|number| self.numbered.get(&number));
        let (path, root) = (path.ok_or(Errno::NOENT)?.clone(), Peer { uid: 0, gid: 0 });
        let connection = self.on_files(move |it| it.connect(&path, Kind::Stream, root)).await?;
        let mut server = UnixStream::from_std(connection.socket.into())?;
        tokio::io::copy_bidirectional(&mut link.stream, &mut server).await.map(drop)
    }

    /// An error is for the guest, and comes before any reply.
    async fn connect(
        &self,
        link: &mut Link,
        path: Vec<u8>,
        kind: Kind,
        caller: Peer,
    ) -> io::Result<()> {
        let path = TreePath::try_from(path)?;
        link.make_room_for(kind)?;
        let connection = self.on_files(move |it| it.connect(&path, kind, caller)).await?;
        let mut pump = Pump::new(kind, &connection.socket);
        if connection.is_to_service_manager {
            pump = pump.filtered(notify::filter);
        }
        link.carry(connection.server, pump, &watch(connection.socket)?).await;
        Ok(())
    }

    /// Listens until the guest ends the link. An error is for the guest, and comes before any reply.
    async fn bind(
        &self,
        link: &mut Link,
        path: Vec<u8>,
        kind: Kind,
        number: u64,
    ) -> io::Result<()> {
        let path = TreePath::try_from(path)?;
        let for_thread = path.clone();
        let file = self.on_files(move |it| it.identify(&for_thread)).await?;
        let claimed = {
            let mut unclaimed = self.unclaimed.borrow_mut();
            let index = unclaimed.iter().position(|it| (it.file, it.kind) == (file, kind));
            index.and_then(|index| unclaimed.remove(index))
        };
        let (is_replaced, shown) = (claimed.is_none(), path.to_string());
        let listener = match claimed {
            Some(listener) => listener,
            None => self.on_files(move |it| it.replace(&path, kind)).await?,
        };
        let socket = watch(listener.socket.try_clone()?)?;
        let (sender, mut waiting) = mpsc::channel(1);
        self.listeners.borrow_mut().insert(number, sender);
        log::debug!(target: "network", "unix /{shown}: listening for the guest");

        let mut parked = None;
        if link.reply(Reply::Bound { is_replaced }).await.is_ok() {
            tokio::select! {
                _ = link.stream.read_u8() => {}
                () = pass_clients(&socket, kind, &mut waiting, &mut parked) => {}
            }
        }
        drop((socket, listener, self.listeners.borrow_mut().remove(&number)));
        log::debug!(target: "network", "unix /{shown}: closed");
        for mut link in parked.into_iter().chain(waiting.try_recv()) {
            let _ = link.fail(&Errno::NOENT.into()).await;
        }
        Ok(())
    }

    async fn on_files<T: Send + 'static>(
        &self,
        work: impl FnOnce(&SocketFiles) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let files = Arc::clone(&self.files);
        spawn_blocking(move || work(&files)).await?
    }
}

/// Gives each link that the guest sends one client, so the rest wait in the listener's backlog.
async fn pass_clients(
    socket: &AsyncFd<OwnedFd>,
    kind: Kind,
    links: &mut mpsc::Receiver<Link>,
    parked: &mut Option<Link>,
) {
    while let Some(mut link) = links.recv().await {
        if let Err(error) = link.make_room_for(kind) {
            let _ = link.fail(&error).await;
        } else if kind == Kind::Datagram {
            link.carry(Peer::NOBODY, Pump::new(kind, socket), socket).await;
        } else {
            *parked = Some(link);
            let client = accept(socket).await;
            let Some(mut link) = parked.take() else { return };
            spawn_local(async move {
                let (peer, pump) = (Peer::of(client.as_fd())?, Pump::new(kind, &client));
                if kind == Kind::Seqpacket {
                    let most = sockets::MAX_DATAGRAM_LEN;
                    rustix::net::sockopt::set_socket_send_buffer_size(&client, most)?;
                }
                link.carry(peer, pump, &watch(client)?).await;
                io::Result::Ok(())
            });
        }
    }
}

impl Link {
    async fn reply(&mut self, reply: Reply) -> io::Result<()> {
        self.stream.write_all(&sockets::encode(&reply)?).await
    }

    async fn fail(&mut self, error: &io::Error) -> io::Result<()> {
        self.reply(Reply::Failed(error.raw_os_error().unwrap_or(libc::ECONNREFUSED))).await
    }

    fn make_room_for(&mut self, kind: Kind) -> io::Result<()> {
        if kind != Kind::Stream {
            let more =
                Arc::clone(self.permit.semaphore()).try_acquire_many_owned(MESSAGE_LINK_COST);
            self.permit.merge(more.map_err(|_| Errno::CONNREFUSED)?);
        }
        Ok(())
    }

    /// Tells the guest of the peer, and pumps until the connection is over.
    async fn carry(&mut self, peer: Peer, mut pump: Pump, socket: &AsyncFd<OwnedFd>) {
        let mut outcome = self.reply(Reply::Connected(peer)).await;
        while outcome.is_ok() {
            outcome = match pump.advance(socket.as_fd(), self.stream.as_fd()) {
                Wait::Finished => return,
                Wait::Nothing => {
                    tokio::task::yield_now().await;
                    Ok(())
                }
                Wait::For { socket: on_socket, link: on_link } => tokio::select! {
                    Some(ready) = async { Some(socket.ready(interest(on_socket)?).await) } => {
                        ready.map(|mut guard| guard.clear_ready())
                    }
                    Some(ready) = async { Some(self.stream.ready(interest(on_link)?).await) } => {
                        for each in [Interest::READABLE, Interest::WRITABLE] {
                            let _ = self.stream.try_io(each, would_block);
                        }
                        ready.map(drop)
                    }
                    else => return,
                },
            };
        }
    }
}

fn watch<T: AsRawFd + Into<OwnedFd>>(socket: T) -> io::Result<AsyncFd<T>> {
    // SAFETY: `socket` owns its descriptor, which therefore stays open and the same.
    Ok(unsafe { AsyncFd::register(socket) }?)
}

/// A peer's close shows as a change in whether the socket is writable.
fn interest(events: PollFlags) -> Option<Interest> {
    let both = [
        (PollFlags::IN, Interest::READABLE),
        (PollFlags::OUT | PollFlags::HUP, Interest::WRITABLE),
    ];
    both.into_iter().filter(|it| events.intersects(it.0)).map(|it| it.1).reduce(Interest::add)
}

/// Makes tokio wait for the next event, since the pump has done the reading and writing.
fn would_block() -> io::Result<()> {
    Err(io::ErrorKind::WouldBlock.into())
}

async fn accept(listener: &AsyncFd<OwnedFd>) -> OwnedFd {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let accept = |listener: BorrowedFd<'_>| Ok(rustix::net::accept_with(listener, flags)?);
    loop {
        match listener.async_io(Interest::READABLE, |it| accept(it.as_fd())).await {
            Ok(client) => return client,
            // Out of descriptors, until some connection ends.
            Err(_) => tokio::time::sleep(RETRY_TIME).await,
        }
    }
}

/// Our own processes send each message in one piece.
async fn receive<T: DeserializeOwned>(
    from: &AsyncFd<blocking::UnixStream>,
) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
    from.async_io(Interest::READABLE, socket::receive_with).await
}
