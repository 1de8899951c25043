//! Connects a sandbox's processes to `agentvm debug`.
//!
//! Processes that are running get a [`Subscription`] on their command sockets. A command that is
//! about to fork new ones, for a start or a rewind, asks for one at a [`DebugListener`].

use std::fs::{self, DirBuilder};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use agentvm_sys::socket;
use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::id::Id;
use super::record::Status;
use super::store::{Container, Socket, Store};
use crate::broker::BrokerClient;
use crate::debug_log::Subscription;
use crate::jail::caller;

/// The socket's name while `agentvm debug --next` waits.
const NEXT: &str = "next";
/// An `agentvm debug` that does not answer, as after Ctrl-Z, delays a start by this much.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The socket at which `agentvm debug` waits for new processes of a sandbox. Dropping it removes it.
pub struct DebugListener {
    socket: UnixListener,
    path: PathBuf,
}

impl DebugListener {
    /// Waits for whichever sandbox the caller's engines create next.
    pub fn for_next() -> Result<Self> {
        Self::bind(NEXT, "the next sandbox")
    }

    /// Waits for the machines that rewinds give this container.
    pub fn for_container(container: &Container) -> Result<Self> {
        Self::bind(&listener_name(container), "this sandbox")
    }

    fn bind(name: &str, subject: &str) -> Result<Self> {
        let (folder, path) = (folder(), folder().join(name));
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        made.with_context(|| format!("make {}", folder.display()))?;
        caller::check_private(&folder, &folder.metadata()?)?;
        ensure!(
            UnixStream::connect(&path).is_err(),
            "another `agentvm debug` is logging {subject}; stop that one first"
        );
        // One that was killed has left its socket.
        let _ = fs::remove_file(&path);
        let socket = UnixListener::bind(&path);
        Ok(Self { socket: socket.with_context(|| format!("listen on {}", path.display()))?, path })
    }

    /// The container whose command has connected, and the connection to send a subscription on.
    pub fn accept(&self) -> Result<Option<(Container, UnixStream)>> {
        let (command, _) = self.socket.accept().context("accept a command")?;
        command.set_read_timeout(Some(TIMEOUT))?;
        let Ok(Some((root, id))) = socket::receive::<(PathBuf, Id)>(&command) else {
            return Ok(None);
        };
        Ok(Store::new(root).open(&id).ok().map(|container| (container, command)))
    }
}

impl AsFd for DebugListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for DebugListener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Turns the log on in the monitor, the machine, the socket relay and the broker.
pub fn start_log(container: &Container, subscription: &Subscription) -> Result<()> {
    let is_stopped = || container.status() == Status::Stopped;
    ensure!(!is_stopped(), "the sandbox is not running; use `agentvm debug --next` and start it");
    ensure!(
        container.monitor()?.start_debug_log(subscription)? || is_stopped(),
        "an earlier release of agentvm started this sandbox; restart the container to log it"
    );
    // After a rewind that was cut off there is no machine, and the next one asks for itself.
    if let Some(mut machine) = container.find_machine()? {
        machine.start_debug_log(subscription)?;
    }
    if let Ok(relay) = container.connect(Socket::Relay) {
        relay.set_read_timeout(Some(TIMEOUT))?;
        crate::sockets::start_debug_log(&relay, subscription)
            .context("turn on the socket relay's log")?;
    }
    BrokerClient::start_debug_log(&container.socket_path(Socket::Broker), subscription)
        .context("turn on the broker's log")
}

/// The subscription for this new sandbox, if `agentvm debug --next` waits for one.
pub fn subscription_for_start(container: &Container) -> Option<Subscription> {
    request_subscription(container, NEXT)
}

/// The subscription for a new machine, if `agentvm debug` is logging this sandbox.
pub fn subscription_for_rewind(container: &Container) -> Option<Subscription> {
    request_subscription(container, &listener_name(container))
}

/// No fault of the log may fail a start. While nobody listens, this costs one failed lookup.
fn request_subscription(container: &Container, name: &str) -> Option<Subscription> {
    let folder = folder();
    let path = Some(folder.join(name)).filter(|path| path.exists())?;
    caller::check_private(&folder, &folder.metadata().ok()?).ok()?;
    let listener = UnixStream::connect(path).ok()?;
    listener.set_read_timeout(Some(TIMEOUT)).ok()?;
    socket::send(&listener, &(container.state_root(), &container.record.id)).ok()?;
    Subscription::receive(&listener).ok()
}

/// Each engine has a state root of its own, so the listeners are in none of those.
fn folder() -> PathBuf {
    let own = std::env::var_os("XDG_RUNTIME_DIR");
    let own = own.filter(|folder| !folder.is_empty() && !caller::is_real_root());
    Path::new(&own.unwrap_or_else(|| "/run".into())).join("agentvm-debug")
}

/// An id may be too long for a socket's path, and another state root may have the same one.
fn listener_name(container: &Container) -> String {
    let digest = Sha256::digest(format!("{} {}", container.record.id, container.record.created));
    format!("{digest:.16x}")
}
