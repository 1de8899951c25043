//! One container's snapshots, in one folder.
//!
//! | File | Holds |
//! |---|---|
//! | `catalogue.json` | The list. A snapshot exists from when this names it. |
//! | `N.index` | Snapshot N's devices and CPUs, and where each piece of its memory is |
//! | `N.pages` | The pieces that snapshot N could not take from an earlier one |
//! | `N.undo` | Segment N of the [undo log](crate::fs::undo_log), which is counted apart |
//! | `N.open-BOOT`, `N.torn` | Nothing. They say which segments a power cut can have [torn](log). |
//! | `N.gone` | Nothing. Snapshot N was removed when there was no room for a new catalogue. |

mod automatic;
mod log;
mod memory;
mod mounts;
mod packer;
mod removal;
mod thinning;
mod turns;

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use agentvm_protocol::Ticket;
use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use crate::container::ContainerData;
use crate::jail::caller;
use crate::plan::Settings;
use crate::stored;
pub use automatic::Unfinished;
pub use log::{LogStart, Segments};
pub use mounts::{Mount, Mounts, Source, is_private_disk};
pub use turns::Turn;

const VERSION: u32 = 1;
const CATALOGUE: &str = "catalogue.json";
const MAX_SNAPSHOTS: usize = 100;
const MAX_LABEL_LEN: usize = 64;

/// One saved state of a container, as the catalogue lists it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    pub label: String,
    /// RFC 3339.
    pub created: String,
    /// The bytes that it added to the disk.
    pub size: u64,
    /// `None` if it serves only to resume the container, whose files stay as they are until then.
    pub log: Option<LogStart>,
    /// When the sandbox was created, and the execs that it was relaying.
    pub execs: (String, Vec<Ticket>),
    /// Whether a turn took it, or a rewind, of the state that it left.
    #[serde(default)]
    pub is_automatic: bool,
    /// Whether it has only the [project's mounts](Mount::is_project), and goes when room is short.
    /// That holds for turns, and for what a rewind to one has left.
    #[serde(default)]
    pub is_project_only: bool,
    #[serde(default)]
    pub turn: Option<Turn>,
    /// The lowest memory limit under which its guest may be restored.
    #[serde(default)]
    pub needed_bytes: u64,
    /// The number of the turn that its files came after.
    #[serde(default)]
    after_turn: Option<u32>,
    number: u32,
    /// The numbers of the `.pages` files that it needs.
    uses: Vec<u32>,
}

impl Snapshot {
    /// A snapshot of this moment that is yet to be stored.
    pub fn new(label: String) -> Self {
        let created = humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string();
        Self { label, created, ..Self::default() }
    }

    /// False if it has only files.
    pub fn has_memory(&self) -> bool {
        !self.uses.is_empty()
    }
}

/// A snapshot from which the container is yet to go on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PendingStart {
    pub label: String,
    /// Whether changes from outside are to be undone too.
    pub force: bool,
    /// Whether the container's present state has been given up.
    pub has_begun: bool,
    /// Whether the container is a copy, which is to take the host name that its engine gives it.
    pub is_copy: bool,
    /// Whether the state that it leaves is not to be saved.
    #[serde(default)]
    pub skips_saving: bool,
}

/// The stored list of a container's snapshots, and the state of any rewind.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Catalogue {
    /// Tells the container from a later one with the same id.
    rootfs: PathBuf,
    /// Oldest first.
    #[serde(rename = "points")]
    snapshots: Vec<Snapshot>,
    pages: BTreeMap<u32, memory::PagesChecksum>,
    /// The snapshot that was last taken or returned to, and so has most in common with the next.
    nearest: u32,
    pending: Option<PendingStart>,
    #[serde(default)]
    unfinished: Option<Unfinished>,
    /// As of the latest snapshot. Earlier releases did not store them.
    #[serde(default)]
    mounts: Option<Mounts>,
    #[serde(default)]
    turns: turns::Turns,
}

/// The part of a rootfs's path that stays when an engine's store is moved: all from the id that
/// the engine made up for the container's layer. A path with no such id must stay whole.
fn unmoved_part(rootfs: &Path) -> &Path {
    let is_id = |name: &str| name.len() == 64 && name.bytes().all(|it| it.is_ascii_hexdigit());
    let layer = rootfs
        .ancestors()
        .take(2)
        .find(|it| it.file_name().and_then(|name| name.to_str()).is_some_and(is_id));
    layer.and_then(|layer| rootfs.strip_prefix(layer.parent()?).ok()).unwrap_or(rootfs)
}

/// One container's snapshots and undo log. Whoever changes it holds the lock on the container's
/// data folder.
#[derive(Debug)]
pub struct SnapshotStore {
    folder: PathBuf,
    catalogue: Catalogue,
}

impl SnapshotStore {
    /// `data` is the container's folder. Neither need exist.
    pub fn open(data: &Path) -> Result<Self> {
        let folder = Self::folder_in(data);
        let catalogue = stored::read(&folder.join(CATALOGUE), VERSION)?.unwrap_or_default();
        let mut store = Self { folder, catalogue };
        store.forget_gone();
        store.forget_abandoned();
        Ok(store)
    }

    /// Whether the container has any snapshots.
    pub fn exists_in(data: &ContainerData) -> bool {
        Self::folder_in(data.path()).exists()
    }

    pub fn folder_in(data: &Path) -> PathBuf {
        data.join("snapshots")
    }

    pub fn snapshots(&self) -> &[Snapshot] {
        &self.catalogue.snapshots
    }

    pub fn pending(&self) -> Option<&PendingStart> {
        self.catalogue.pending.as_ref()
    }

    pub fn set_pending(&mut self, pending: Option<PendingStart>) -> Result<()> {
        self.catalogue.pending = pending;
        self.save()
    }

    /// Takes the store for the container with this rootfs, unless it is another's.
    pub fn claim(&mut self, rootfs: &Path) -> Result<()> {
        let owner = &mut self.catalogue.rootfs;
        ensure!(
            unmoved_part(owner) == unmoved_part(rootfs)
                || owner.as_os_str().is_empty()
                || self.catalogue.snapshots.is_empty(),
            "another container with this id has left snapshots; choose another id, or remove them \
             with `agentvm snapshot --rm --all`"
        );
        let has_moved = owner != rootfs && !owner.as_os_str().is_empty();
        rootfs.clone_into(owner);
        if has_moved && self.needs_log() {
            crate::fs::undo_log::note_copying(self.begin_segment()?.0)
                .context("write the undo log")?;
            self.save()?;
        }
        Ok(())
    }

    pub fn find(&self, label: &str) -> Result<&Snapshot> {
        self.snapshots().iter().find(|snapshot| snapshot.label == label).ok_or_else(|| {
            let labels: Vec<_> = self.snapshots().iter().map(|snapshot| &*snapshot.label).collect();
            match labels.is_empty() {
                true => anyhow!("the container has no snapshots; take one with `agentvm snapshot`"),
                false => {
                    anyhow!("the container has no snapshot {label:?}, only {}", labels.join(", "))
                }
            }
        })
    }

    /// Checks the label for a new snapshot, or chooses one.
    pub fn new_label(&self, wanted: Option<&str>, may_replace: bool) -> Result<String> {
        let is_free = |label: &str| self.find(label).is_err();
        let numbers =
            self.snapshots().iter().filter_map(|snapshot| snapshot.label.parse::<u32>().ok());
        let label = wanted
            .map_or_else(|| (u64::from(numbers.max().unwrap_or(0)) + 1).to_string(), Into::into);
        ensure!(
            (1..=MAX_LABEL_LEN).contains(&label.chars().count())
                && agentvm_sys::errors::printable(&label) == label,
            "a label has 1 to {MAX_LABEL_LEN} printable characters; choose another"
        );
        ensure!(
            is_free(&label) || may_replace,
            "the container has a snapshot {label:?} already; choose another label, or add --replace"
        );
        let others = self.snapshots().iter().filter(|it| !it.is_automatic && it.label != label);
        ensure!(
            others.count() < MAX_SNAPSHOTS,
            "the container has {MAX_SNAPSHOTS} snapshots already; remove some with `agentvm snapshot --rm`"
        );
        Ok(label)
    }

    /// The files are as a snapshot has them again, and the container is about to go on from it.
    pub fn arrive(&mut self, label: &str, start: LogStart) -> Result<()> {
        for snapshot in
            self.catalogue.snapshots.iter_mut().filter(|snapshot| snapshot.label == label)
        {
            snapshot.log = snapshot.log.and(Some(start));
            self.catalogue.nearest = snapshot.number;
        }
        self.return_to(label, None);
        self.set_pending(None)
    }

    /// What all of it takes of the disk.
    pub fn size(&self) -> u64 {
        self.files().filter_map(|(path, ..)| Some(fs::metadata(path).ok()?.blocks() * 512)).sum()
    }

    /// How many more bytes it may take. Turns have an allowance of their own.
    pub fn room(&self, settings: &Settings) -> u64 {
        (u64::from(settings.snapshot_limit_mib) << 20).saturating_sub(self.size_without_turns())
    }

    fn size_without_turns(&self) -> u64 {
        self.size().saturating_sub(self.size_of_turns())
    }

    /// Lists a snapshot of the present files, in place of any with the same label.
    fn push(&mut self, mut snapshot: Snapshot) {
        let replaced = self.catalogue.snapshots.iter().position(|it| it.label == snapshot.label);
        if let Some(replaced) = replaced.map(|index| self.catalogue.snapshots.remove(index)) {
            self.unlink_turn(&replaced);
        }
        snapshot.after_turn = self.catalogue.turns.current;
        self.catalogue.snapshots.push(snapshot);
    }

    fn save(&self) -> Result<()> {
        stored::write(&self.folder.join(CATALOGUE), VERSION, &self.catalogue)
    }

    fn path(&self, number: u32, kind: &str) -> PathBuf {
        self.folder.join(format!("{number}.{kind}"))
    }

    /// The numbered files, each with its number and its kind.
    fn files(&self) -> impl Iterator<Item = (PathBuf, u32, String)> {
        fs::read_dir(&self.folder).into_iter().flatten().flatten().filter_map(|entry| {
            let name = entry.file_name();
            let (number, kind) = name.to_str()?.split_once('.')?;
            Some((entry.path(), number.parse().ok()?, kind.to_owned()))
        })
    }

    /// A number that no snapshot has, nor any file that one has left.
    fn next_number(&self) -> Result<u32> {
        let of_files = ["index", "pages", "gone"].map(|kind| self.last_number(kind));
        let last = self.snapshots().iter().map(|snapshot| snapshot.number).chain(of_files).max();
        last.unwrap_or(0).checked_add(1).context("there have been too many snapshots")
    }

    fn last_number(&self, of: &str) -> u32 {
        self.files().filter(|(.., kind)| kind == of).map(|(_, number, _)| number).max().unwrap_or(0)
    }

    fn create(&self, path: &Path) -> Result<File> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(true).mode(0o600);
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
        made.and_then(|()| options.open(path)).with_context(|| format!("make {}", path.display()))
    }

    fn open_file(&self, number: u32, kind: &str) -> Result<File> {
        let path = self.path(number, kind);
        caller::open_trusted(&path)?.with_context(|| format!("{} is missing", path.display()))
    }
}
