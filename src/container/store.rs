//! The state root: a directory for each container. Under containerd, runc keeps its own there too.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use agentvm_sys::process::Child;
use anyhow::{Context, Result, anyhow, bail};

use super::id::Id;
use super::lock::{FolderLock, Locked};
use super::record::{ProcessId, Record, State, Status};
use crate::atomic_file;
use crate::jail::caller;
use crate::machine::MachineClient;
use crate::monitor::Client;

const RECORD: &str = "agentvm.json";
const NEXT_RECORD: &str = "agentvm.json.new";
const PUBLIC: &str = "agentvm-lent";
const NOTIFY: &str = "agentvm-notify";
const MAX_RECORD_LEN: u64 = 64 << 20;

/// The sockets on which a sandbox's processes take commands.
#[derive(Clone, Copy, Debug)]
pub enum Socket {
    Monitor,
    Machine,
    Broker,
    Firewall,
    Relay,
}

impl Socket {
    const ALL: [Self; 5] =
        [Self::Monitor, Self::Machine, Self::Broker, Self::Firewall, Self::Relay];

    fn name(self) -> &'static str {
        match self {
            Self::Monitor => "agentvm-monitor.sock",
            Self::Machine => "agentvm-machine.sock",
            Self::Broker => "agentvm-broker.sock",
            Self::Firewall => "agentvm-gate.sock",
            Self::Relay => "agentvm-relay.sock",
        }
    }
}

/// The error for an id that is not in the state root. Engines look for its words.
#[derive(Debug, thiserror::Error)]
#[error("container does not exist")]
pub struct NotFound;

/// A state root (`--root`), in which containers are created, found and locked.
#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// A container as it is now, for a command that changes nothing.
    pub fn open(&self, id: &Id) -> Result<Container> {
        Container::load(Directory::open(self.root.join(id.as_str()))?)
    }

    /// Waits for other commands on the container, and keeps them out until it is dropped.
    pub fn lock(&self, id: &Id) -> Result<Locked<Container>> {
        let directory = Directory::open(self.root.join(id.as_str()))?;
        let lock = FolderLock::wait(&directory.handle)?;
        Ok(Locked::new(Container::load(directory)?, lock))
    }

    /// Our containers, in order of id. Those that cannot be read are logged and left out.
    pub fn list(&self) -> Result<Vec<Container>> {
        let entries =
            fs::read_dir(&self.root).with_context(|| format!("open {}", self.root.display()))?;
        let mut ids: Vec<Id> =
            entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
        ids.sort();
        let complain = |error: &anyhow::Error| {
            if !error.is::<NotFound>() {
                log::warn!("{}", agentvm_sys::errors::one_line(error));
            }
        };
        Ok(ids.iter().filter_map(|id| self.open(id).inspect_err(complain).ok()).collect())
    }

    /// Where a container's folder for `NOTIFY_SOCKET` is, if it has one.
    pub fn notify_folder(&self, id: &Id) -> Result<PathBuf> {
        Ok(std::path::absolute(self.root.join(id.as_str()).join(NOTIFY))?)
    }

    /// Only [`Store::claim`] settles it.
    pub fn check_free(&self, id: &Id) -> Result<()> {
        if self.root.join(id.as_str()).exists() { Err(in_use(id)) } else { Ok(()) }
    }

    /// Stores a new container, locked.
    pub fn claim(&self, record: Record) -> Result<Locked<Container>> {
        let (id, path) = (&record.id, self.root.join(record.id.as_str()));
        let made = DirBuilder::new().mode(0o700).recursive(true).create(&self.root);
        made.with_context(|| {
            format!("make the state root {} (choose another with --root)", self.root.display())
        })?;
        match DirBuilder::new().mode(0o700).create(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Err(in_use(id)),
            made => made.with_context(|| {
                format!("make {} (choose another state root with --root)", path.display())
            })?,
        }
        let directory = Directory::open(path)?;
        let lock = FolderLock::wait(&directory.handle)?;
        let container = Locked::new(Container { directory, record }, lock);
        container.save().inspect_err(|_| drop(container.directory.remove()))?;
        Ok(container)
    }

    /// Removes what a `create` that was killed at its very start has left, and nothing of runc's.
    pub fn remove_remnant(&self, id: &Id) {
        // Another `create` may have taken the id since the caller looked.
        if let Ok(directory) = Directory::open(self.root.join(id.as_str()))
            && directory.handle.try_lock().is_ok()
            && !directory.entry(RECORD).exists()
        {
            let _ = directory.remove();
        }
    }
}

fn in_use(id: &Id) -> anyhow::Error {
    anyhow!("container with given ID already exists: delete {id} first, or choose another ID")
}

/// One container's open directory in the state root.
#[derive(Debug)]
struct Directory {
    path: PathBuf,
    handle: File,
    owner: u32,
}

impl Directory {
    fn open(path: PathBuf) -> Result<Self> {
        let handle = match File::options().read(true).custom_flags(libc::O_DIRECTORY).open(&path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                bail!(NotFound)
            }
            opened => opened.with_context(|| format!("open {}", path.display()))?,
        };
        Ok(Self { owner: handle.metadata()?.uid(), path, handle })
    }

    /// A path that is short enough for a socket, and leads here even if the id has been reused.
    fn entry(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.handle.as_raw_fd()).into()
    }

    fn remove(&self) -> Result<()> {
        for folder in [PUBLIC, NOTIFY] {
            let _ = fs::remove_dir_all(self.entry(folder));
        }
        // The record goes last: it says what else there is to remove.
        for name in Socket::ALL.map(Socket::name).into_iter().chain([NEXT_RECORD, RECORD]) {
            let _ = fs::remove_file(self.entry(name));
        }
        fs::remove_dir(&self.path).with_context(|| format!("remove {}", self.path.display()))
    }
}

/// A container in a state root: its stored [`Record`], and the sockets of its processes. Only a
/// [`Locked`] one can be changed.
#[derive(Debug)]
pub struct Container {
    directory: Directory,
    pub record: Record,
}

impl Container {
    fn load(directory: Directory) -> Result<Self> {
        let context = || format!("read the state in {}", directory.path.display());
        let json = caller::read_trusted(&directory.entry(RECORD), MAX_RECORD_LEN)
            .with_context(context)?
            .ok_or(NotFound)?;
        caller::check_private(&directory.path, &directory.handle.metadata()?)?;
        Ok(Self { record: Record::parse(&json).with_context(context)?, directory })
    }

    /// Stopped only if that is certain, since a stopped container may be deleted.
    pub fn status(&self) -> Status {
        if let Ok(None) = self.monitor_process() { Status::Stopped } else { self.record.status }
    }

    pub fn state(&self) -> State<'_> {
        self.record.state(self.status())
    }

    /// Like [`Store::lock`], for a container that has been found already.
    pub fn lock(self) -> Result<Locked<Self>> {
        let lock = FolderLock::wait(&self.directory.handle)?;
        Ok(Locked::new(Self::load(self.directory)?, lock))
    }

    pub fn owner(&self) -> u32 {
        self.directory.owner
    }

    pub fn monitor_process(&self) -> Result<Option<Child>> {
        self.record.monitor.map_or(Ok(None), ProcessId::find)
    }

    pub fn monitor(&self) -> Result<Client> {
        Client::new(self.connect(Socket::Monitor)?)
    }

    pub fn machine(&self) -> Result<MachineClient> {
        self.find_machine()?.context("container not running")
    }

    /// `None` only if there surely is none: after a rewind that was cut off, or before a suspended
    /// guest resumes.
    pub fn find_machine(&self) -> Result<Option<MachineClient>> {
        use std::io::ErrorKind::{ConnectionRefused, NotFound};
        // The machine is about to be handed files from there.
        self.share_data()?;
        match UnixStream::connect(self.socket_path(Socket::Machine)) {
            Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => Ok(None),
            socket => Ok(Some(MachineClient::new(socket.context("connect to the machine")?))),
        }
    }

    /// Lets the sandbox's processes use the container's data folder under SELinux, if it has one.
    pub fn share_data(&self) -> Result<()> {
        let data = self.data();
        if data.exists() { self.record.labels.share(data.path()) } else { Ok(()) }
    }

    pub(super) fn state_root(&self) -> Option<&Path> {
        self.directory.path.parent()
    }

    pub(super) fn socket_path(&self, socket: Socket) -> PathBuf {
        self.directory.entry(socket.name())
    }

    /// [`Store::notify_folder`], by a path that is short enough for a socket.
    pub fn notify_folder(&self) -> PathBuf {
        self.directory.entry(NOTIFY)
    }

    pub fn connect(&self, socket: Socket) -> Result<UnixStream> {
        UnixStream::connect(self.directory.entry(socket.name())).context("container not running")
    }

    pub fn listen(&self, socket: Socket) -> Result<UnixListener> {
        // An earlier machine's.
        let _ = fs::remove_file(self.directory.entry(socket.name()));
        UnixListener::bind(self.directory.entry(socket.name()))
            .with_context(|| format!("listen on {}", socket.name()))
    }
}

impl Locked<Container> {
    /// A folder for files of ours that every user in the guest may read.
    pub fn make_public_folder(&self) -> Result<PathBuf> {
        self.make_folder_for_guest(PUBLIC)
    }

    pub fn make_notify_folder(&self) -> Result<()> {
        self.make_folder_for_guest(NOTIFY).map(drop)
    }

    fn make_folder_for_guest(&self, name: &str) -> Result<PathBuf> {
        let path = self.directory.path.join(name);
        fs::create_dir(&path)
            .and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(0o755)))
            .with_context(|| format!("make {}", path.display()))?;
        self.record.labels.share(&path)?;
        Ok(path)
    }

    pub fn set_status(&mut self, status: Status) -> Result<()> {
        self.record.status = status;
        self.save()
    }

    pub fn save(&self) -> Result<()> {
        self.save_record(&self.record)
    }

    pub(super) fn save_record(&self, record: &Record) -> Result<()> {
        let (next, json) = (self.directory.entry(NEXT_RECORD), serde_json::to_vec(record)?);
        atomic_file::replace(&self.directory.entry(RECORD), &next, 0o600, |file| {
            file.write_all(&json)
        })
        .with_context(|| format!("save the state in {}", self.directory.path.display()))
    }

    pub fn remove_state(&self) -> Result<()> {
        self.directory.remove()
    }
}
