//! Takes a launch's profile and secrets past the engine, to the runtime.
//!
//! `launch` mounts a private folder at [`DESTINATION`]. It does so read-only, which an image's
//! `VOLUME` cannot. The runtime takes the mount out of the spec, reads the profile from the folder,
//! and connects to a socket there.
//!
//! `launch` answers once, with a descriptor that leads to its own
//! secret reader, so the keys go from the owner's process to the broker and nowhere else.
//!
//! This gives nobody a new right. A runtime that has a profile of its own refuses the mount, and
//! any other is only restricted by it. The runtime opens no file and runs no command that the
//! profile names.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use agentvm_sys::process::Child;
use agentvm_sys::{fd, socket};
use anyhow::{Context, Result, ensure};
use oci_spec::runtime::Spec;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::host::profiles;
use crate::plan::{Profile, Settings};
use crate::profile::{Handover, SecretReaderLink};
use crate::{atomic_file, stored};

pub const DESTINATION: &str = "/dev/agentvm-launch";
const FILE: &str = "profile.json";
const SOCKET: &str = "socket";
const VERSION: u32 = 1;
const MAX_FILE_LEN: u64 = 16 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);

/// The contents of [`FILE`].
#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// In TOML, with no `ca_file`, and with `env` as each secret's source.
    profile: String,
    /// The certificates of the `ca_file`.
    roots: Vec<Vec<u8>>,
}

/// What `launch` says to the runtime. If there is a certificate, which is the CA's, the secret
/// reader's socket comes with it.
#[derive(Serialize, Deserialize)]
struct Greeting {
    certificate: Option<Vec<u8>>,
}

/// The side of `launch`: a socket on which it waits for the runtime.
pub struct Offer {
    folder: File,
    listener: UnixListener,
}

/// A socket's path is limited to 107 bytes, and the folder's may be longer.
fn path_in(folder: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into()
}

impl Offer {
    pub fn new(path: &Path, profile: &Profile) -> Result<Self> {
        let roots = profile.policy.ca_file.as_deref().map(crate::profile::read_ca_file);
        let roots = roots.transpose()?.iter().flatten().map(|root| root.to_vec()).collect();
        let profile = super::profile::for_runtime(profile)?;
        let json = serde_json::to_vec(&Stored { version: VERSION, profile, roots })?;
        let offer = || {
            let (file, folder) = (path.join(FILE), File::open(path)?);
            let fill = |draft: &mut File| draft.write_all(&json);
            atomic_file::replace(&file, &file.with_extension("new"), 0o600, fill)?;
            let _ = fs::remove_file(path_in(&folder, SOCKET));
            UnixListener::bind(path_in(&folder, SOCKET)).map(|listener| Self { folder, listener })
        };
        offer().with_context(|| format!("write in {}", path.display()))
    }

    /// Answers the runtime, unless `client`, the engine's command, ends first. Returns the
    /// connection, on which the runtime may then leave lines for the user.
    pub fn serve(
        self,
        client: &Child,
        reader: Option<SecretReaderLink>,
    ) -> Result<Option<UnixStream>> {
        let mut fds =
            [PollFd::new(&self.listener, PollFlags::IN), PollFd::new(client, PollFlags::IN)];
        fd::poll_until(&mut fds, None)?;
        if fds[0].revents().is_empty() {
            return Ok(None);
        }
        let (runtime, _) = self.listener.accept()?;
        let peer = rustix::net::sockopt::socket_peercred(&runtime)?.uid;
        ensure!(
            peer.is_root() || peer == rustix::process::geteuid(),
            "uid {} asked for the sandbox's keys in the runtime's place; run this again",
            peer.as_raw()
        );
        let certificate = reader.as_ref().map(|reader| reader.authority.to_vec());
        let fds: Vec<_> = reader.iter().map(|reader| reader.socket.as_fd()).collect();
        socket::send_with(&runtime, &Greeting { certificate }, &fds)?;
        runtime.set_read_timeout(Some(TIMEOUT))?;
        Ok(Some(runtime))
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        let _ = fs::remove_file(path_in(&self.folder, SOCKET));
    }
}

/// The runtime's side. If `launch` made this container, it takes the mount out of the spec, and
/// puts the profile into the settings.
pub fn take(spec: &mut Spec, settings: &mut Settings) -> Result<Option<Handover>> {
    let Some(mounts) = spec.mounts_mut() else { return Ok(None) };
    let Some(index) = mounts.iter().position(|it| it.destination() == Path::new(DESTINATION))
    else {
        return Ok(None);
    };
    ensure!(
        settings.profile.is_none(),
        "a runtime with a profile takes no other; remove the mount at {DESTINATION}"
    );
    let mount = mounts.remove(index);
    ensure!(
        mount.options().iter().flatten().any(|option| option == "ro" || option == "rro"),
        "{DESTINATION} is reserved for `agentvm launch`; remove that mount, or the image's VOLUME"
    );
    let path = mount.source().clone().unwrap_or_default();
    let (folder, Stored { profile, roots, .. }) = read(&path).with_context(|| {
        format!(
            "{} is not from `agentvm launch`; remove the mount at {DESTINATION}",
            path.display()
        )
    })?;
    let profile = profiles::from_toml(super::profile::NAME, &profile)?;
    let (launch, reader) = connect(&folder)?.unzip();
    let reader = reader.flatten();
    ensure!(
        reader.is_some() || profile.policy.secrets.is_empty(),
        "only `agentvm launch` has this sandbox's keys; start it with that, in its project's folder"
    );
    settings.profile = Some(profile);
    Ok(Some(Handover { roots: roots.into_iter().map(Into::into).collect(), reader, launch }))
}

fn read(path: &Path) -> Result<(File, Stored)> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let folder = File::from(rustix::fs::open(path, flags | OFlags::DIRECTORY, Mode::empty())?);
    ensure!(folder.metadata()?.mode() & 0o077 == 0, "the folder is not private");
    let file = rustix::fs::openat(&folder, FILE, flags | OFlags::NOFOLLOW, Mode::empty())?;
    let (file, mut json) = (File::from(file), Vec::new());
    ensure!(file.metadata()?.is_file(), "{FILE} is no regular file");
    file.take(MAX_FILE_LEN).read_to_end(&mut json)?;
    let content: Stored = serde_json::from_slice(&json).ok().context("the profile is damaged")?;
    stored::check_version(content.version, VERSION).map(|()| (folder, content))
}

/// `None` if no `launch` is waiting, as after `docker start`.
fn connect(folder: &File) -> Result<Option<(UnixStream, Option<SecretReaderLink>)>> {
    let flags = OFlags::PATH | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    let Ok(name) = rustix::fs::openat(folder, SOCKET, flags, Mode::empty()) else {
        return Ok(None);
    };
    let Ok(launch) = UnixStream::connect(format!("/proc/self/fd/{}", name.as_raw_fd())) else {
        return Ok(None);
    };
    launch.set_read_timeout(Some(TIMEOUT)).and(launch.set_write_timeout(Some(TIMEOUT)))?;
    let greeting = socket::receive_with(&launch).ok().flatten();
    let (Greeting { certificate }, mut fds) =
        greeting.context("`agentvm launch` did not answer; run it again")?;
    let link = |(certificate, socket): (Vec<u8>, _)| SecretReaderLink {
        socket: UnixStream::from(socket),
        authority: certificate.into(),
    };
    Ok(Some((launch, certificate.zip(fds.pop()).map(link))))
}
