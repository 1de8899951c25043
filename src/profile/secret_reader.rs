//! The process that reads a sandbox's secrets, and reads them again when they change.
//!
//! It is forked before the sandbox, and is the only one to hold them besides the broker. It stays
//! outside the jail, since it runs the owner's commands, and so it never reads from the broker.
//! It ends when the broker does.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use agentvm_sys::errors::one_line;
use agentvm_sys::{fd, process, socket};
use anyhow::{Context, Result, anyhow};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::process::DumpableBehavior;
use rustls::pki_types::CertificateDer;

use super::secret;
use crate::broker::firewall::authority::Authority;
use crate::broker::firewall::control::SecretMessage;
use crate::container::host_process::detach;
use crate::jail::caller;
use crate::policy::{Secret, SecretSource};

/// For the changes that inotify does not see, as on a network's file system.
const FILE_INTERVAL: Duration = Duration::from_secs(10);
/// A variable never changes, so any long time will do.
const VARIABLE_INTERVAL: Duration = Duration::from_secs(24 * 3600);
/// After a command has failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// An editor that replaces a file leaves it missing for a moment.
const SETTLING_TIME: Duration = Duration::from_millis(20);

/// The CA's certificate, or why a secret cannot be had.
type Report = Result<Vec<u8>, String>;

/// What a broker needs of a secret reader.
pub struct SecretReaderLink {
    /// The broker's end of the reader's socket. The reader ends when this is closed.
    pub socket: UnixStream,
    /// The certificate of the CA whose key the reader sends.
    pub authority: CertificateDer<'static>,
}

impl SecretReaderLink {
    pub(super) fn try_clone(&self) -> Result<Self> {
        Ok(Self { socket: self.socket.try_clone()?, authority: self.authority.clone() })
    }
}

/// `variables` has the values of the secrets whose source is `env`.
pub fn spawn(
    secrets: &[Secret],
    variables: &BTreeMap<String, String>,
    key_file: &Path,
) -> Result<SecretReaderLink> {
    let (for_broker, broker) = UnixStream::pair()?;
    let (reports, command) = UnixStream::pair()?;
    process::fork(move || {
        detach(c"agentvm-secrets", &[broker.as_raw_fd(), command.as_raw_fd()])?;
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        let begun = SecretReader::begin(secrets, variables, broker)
            .and_then(|it| Ok((it, authority_key(key_file)?)));
        let certify = |key: &[u8]| Ok(Authority::from_key(key)?.certificate()?.to_vec());
        let report: Report = match &begun {
            Ok((_, key)) => certify(key).map_err(|error| one_line(&error)),
            Err(error) => Err(one_line(error)),
        };
        socket::send(&command, &report)?;
        drop(command);
        let (reader, key) = begun?;
        reader.serve(key).map(|()| 0)
    })?;
    let report: Report = socket::receive(&reports)?.context("the secret reader has died")?;
    let authority = report.map_err(|reason| anyhow!(reason))?.into();
    Ok(SecretReaderLink { socket: for_broker, authority })
}

/// The same for every run of a container, since a restored guest still trusts the old one.
fn authority_key(path: &Path) -> Result<Vec<u8>> {
    if let Some(key) =
        caller::read_trusted(path, 4096)?.filter(|it| Authority::from_key(it).is_ok())
    {
        return Ok(key);
    }
    let key = Authority::new_key()?;
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(&key))
        .with_context(|| format!("write {}", path.display()))?;
    Ok(key)
}

/// The state of the process: its secrets, and its connection to the broker.
struct SecretReader<'a> {
    broker: UnixStream,
    /// The user may have none left, and then the interval does the work.
    watcher: Option<OwnedFd>,
    secrets: Vec<WatchedSecret<'a>>,
    variables: &'a BTreeMap<String, String>,
}

/// A secret, with its last value and when to read it again.
struct WatchedSecret<'a> {
    secret: &'a Secret,
    value: Option<String>,
    due: Instant,
}

impl<'a> SecretReader<'a> {
    fn begin(
        secrets: &'a [Secret],
        variables: &'a BTreeMap<String, String>,
        broker: UnixStream,
    ) -> Result<Self> {
        let watcher = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        let mut reader = Self { broker, watcher, secrets: Vec::new(), variables };
        for secret in secrets {
            let (value, due) = reader.read(secret);
            let value = Some(value.with_context(|| format!("secret {}", secret.name))?);
            reader.secrets.push(WatchedSecret { secret, value, due });
        }
        Ok(reader)
    }

    /// Also says when to read it again.
    fn read(&self, secret: &Secret) -> (Result<String>, Instant) {
        match &secret.source {
            SecretSource::File(path) => {
                self.watch(path);
                (secret::read_file(path), Instant::now() + FILE_INTERVAL)
            }
            &SecretSource::Command { ref words, interval } => {
                let value = secret::run_command(words, self.broker.as_fd());
                let wait = if value.is_ok() { interval } else { interval.min(RETRY_INTERVAL) };
                (value, Instant::now() + wait)
            }
            SecretSource::Env(name) => {
                let value = self.variables.get(name).cloned();
                (
                    value.with_context(|| format!("${name} is not set; export it")),
                    Instant::now() + VARIABLE_INTERVAL,
                )
            }
        }
    }

    /// Its folder, since it may be replaced, and that of the file which it may be a link to.
    fn watch(&self, path: &Path) {
        let Some(watcher) = &self.watcher else { return };
        let events = WatchFlags::CLOSE_WRITE
            | WatchFlags::MOVED_TO
            | WatchFlags::MOVED_FROM
            | WatchFlags::DELETE;
        let target = path.canonicalize().ok();
        for folder in [Some(path), target.as_deref()].into_iter().flatten().flat_map(Path::parent) {
            let _ = inotify::add_watch(watcher, folder, events);
        }
    }

    fn serve(mut self, authority_key: Vec<u8>) -> Result<()> {
        self.secrets.iter().try_for_each(|watched| self.deliver(watched))?;
        socket::send(&self.broker, &SecretMessage::Authority(authority_key))?;
        while let Some(due) = self.secrets.iter().map(|watched| watched.due).min() {
            let mut fds = vec![PollFd::new(&self.broker, PollFlags::RDHUP)];
            fds.extend(self.watcher.iter().map(|watcher| PollFd::new(watcher, PollFlags::IN)));
            let has_changed = fd::poll_until(&mut fds, Some(due))?;
            if !fds[0].revents().is_empty() {
                break;
            }
            if let Some(watcher) = self.watcher.as_ref().filter(|_| has_changed) {
                std::thread::sleep(SETTLING_TIME);
                while rustix::io::read(watcher, &mut [0; 4096]).is_ok() {}
            }
            (0..self.secrets.len()).try_for_each(|index| self.refresh(index, has_changed))?;
        }
        Ok(())
    }

    /// Removing a file withdraws its key. A command that fails leaves the last one in use.
    fn refresh(&mut self, index: usize, has_changed: bool) -> Result<()> {
        let WatchedSecret { secret, due, .. } = self.secrets[index];
        let is_file = matches!(secret.source, SecretSource::File(_));
        if due > Instant::now() && !(is_file && has_changed) {
            return Ok(());
        }
        let (value, due) = self.read(secret);
        let (value, watched) = (value.ok(), &mut self.secrets[index]);
        watched.due = due;
        if value == watched.value || value.is_none() && !is_file {
            return Ok(());
        }
        watched.value = value;
        self.deliver(&self.secrets[index])
    }

    fn deliver(&self, WatchedSecret { secret, value, .. }: &WatchedSecret<'_>) -> Result<()> {
        let delivery = SecretMessage::Secret { name: secret.name.clone(), value: value.clone() };
        Ok(socket::send(&self.broker, &delivery)?)
    }
}
