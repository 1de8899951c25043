//! Passes a container's `sd_notify` messages to the service manager that `NOTIFY_SOCKET` names.
//!
//! As under runc, `create` mounts a folder, and `start` or `run` listens there and waits for
//! `READY=1`. The socket relay has [filtered](crate::sockets::notify) what arrives. A command that
//! then exits leaves the rest to the monitor, which is by then the service's main process.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};
use std::path::Path;
use std::time::Duration;

use agentvm_sys::process::Child;
use agentvm_sys::{fd, socket};
use anyhow::{Context, Result};
use oci_spec::runtime::{Mount, Spec};
use rustix::event::{PollFd, PollFlags};

use crate::container::Container;
use crate::monitor::Client;
use crate::sockets::notify::{FOLDER, MAX_LEN, NAME, is_ready};

const VARIABLE: &str = "NOTIFY_SOCKET";
const PATIENCE: Duration = Duration::from_secs(5);

fn manager_address() -> Option<OsString> {
    std::env::var_os(VARIABLE).filter(|it| !it.is_empty())
}

/// The spec with `folder` mounted and the variables set, if we are to relay messages.
pub(super) fn add_to(spec: &Spec, folder: &Path) -> Option<Spec> {
    manager_address()?;
    let mut mounts = spec.mounts().clone().unwrap_or_default();
    // Podman has a socket of its own there.
    if mounts.iter().any(|mount| mount.destination() == Path::new(FOLDER)) {
        return None;
    }
    let mut mount = Mount::default();
    let options = ["bind", "nosuid", "noexec", "nodev", "ro"].map(String::from);
    mount
        .set_destination(FOLDER.into())
        .set_source(Some(folder.into()))
        .set_options(Some(options.into()));
    mounts.push(mount);

    let mut process = spec.process().clone()?;
    let env = process.env_mut().get_or_insert_default();
    env.retain(|pair| pair.split('=').next() != Some(VARIABLE));
    env.push(format!("{VARIABLE}={FOLDER}/{NAME}"));
    // Without this, a program does not know that it must feed the watchdog.
    if let Some(period) = std::env::var("WATCHDOG_USEC").ok().and_then(|it| it.parse::<u64>().ok())
        && !env.iter().any(|pair| pair.starts_with("WATCHDOG_USEC="))
    {
        env.push(format!("WATCHDOG_USEC={period}"));
    }
    let mut spec = spec.clone();
    spec.set_mounts(Some(mounts)).set_process(Some(process));
    Some(spec)
}

/// The two sockets that a container's messages pass between.
pub struct Notifier {
    inbox: UnixDatagram,
    manager: UnixDatagram,
    monitor: Child,
    client: Client,
}

impl Notifier {
    /// To be called before the container's process runs. `None` if there is nothing to relay.
    pub fn open(container: &Container) -> Result<Option<Self>> {
        let path = container.notify_folder().join(NAME);
        let is_wanted = container.notify_folder().is_dir() && !path.exists();
        let (Some(address), true, Some(monitor)) =
            (manager_address(), is_wanted, container.monitor_process()?)
        else {
            return Ok(None);
        };
        let manager = UnixDatagram::unbound()?;
        manager.set_write_timeout(Some(PATIENCE))?;
        let target = match address.as_encoded_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name),
            None => SocketAddr::from_pathname(&address),
        };
        target.and_then(|it| manager.connect_addr(&it)).with_context(|| {
            format!("connect to {address:?}, which {VARIABLE} names (unset it to run without)")
        })?;
        let inbox =
            UnixDatagram::bind(&path).context("listen for the container's notifications")?;
        fs::set_permissions(&path, Permissions::from_mode(0o777))?;
        Ok(Some(Self { inbox, manager, monitor, client: container.monitor()? }))
    }

    /// For a command that is about to exit: returns when the container is ready or has ended.
    /// `was_ready` says that it comes from a checkpoint, and will not say so again.
    pub fn wait_until_ready(self, was_ready: bool) -> Result<()> {
        if !self.forward_until_ready(self.monitor.pid().as_raw_nonzero().get(), was_ready)? {
            return Ok(());
        }
        // systemd drops a message whose sender has gone by the time that it is read.
        let (done, barrier) = std::io::pipe()?;
        let manager = UnixStream::from(self.manager.as_fd().try_clone_to_owned()?);
        if socket::send_bytes(&manager, b"BARRIER=1", &[barrier.as_fd()]).is_ok() {
            drop(barrier);
            fd::ready_within(done.as_fd(), PollFlags::IN, PATIENCE)?;
        }
        // It fails only if the container has just ended.
        let _ = self.client.forward_notifications(self.inbox.as_fd(), self.manager.as_fd());
        Ok(())
    }

    /// For a command that stays: returns when the container has ended.
    pub fn forward_all(self, was_ready: bool) -> Result<()> {
        if self.forward_until_ready(std::process::id().cast_signed(), was_ready)? {
            while self.forward_one()?.is_some() {}
        }
        Ok(())
    }

    /// Returns false if the container has ended first.
    fn forward_until_ready(&self, main_pid: i32, was_ready: bool) -> Result<bool> {
        if was_ready {
            let _ = self.manager.send(b"READY=1\n");
        } else {
            loop {
                match self.forward_one()? {
                    None => return Ok(false),
                    Some(message) if is_ready(&message) => break,
                    Some(_) => {}
                }
            }
        }
        let _ = self.manager.send(format!("MAINPID={main_pid}\n").as_bytes());
        Ok(true)
    }

    /// `None` once the container has ended and has no more to say.
    fn forward_one(&self) -> Result<Option<Vec<u8>>> {
        let mut fds =
            [PollFd::new(&self.inbox, PollFlags::IN), PollFd::new(&self.monitor, PollFlags::IN)];
        fd::poll_until(&mut fds, None)?;
        if fds[0].revents().is_empty() {
            return Ok(None);
        }
        let mut buffer = [0; MAX_LEN];
        let len = self.inbox.recv(&mut buffer)?;
        // A service manager that has gone is no reason to end the container.
        let _ = self.manager.send(&buffer[..len]);
        Ok(Some(buffer[..len].to_vec()))
    }
}
