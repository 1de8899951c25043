//! Stores a guest so that it shares with an earlier snapshot the memory that has not changed.
//!
//! The machine writes a whole image to a nameless draft, which seldom reaches the disk. The guest
//! then goes on while the command compares. So a machine never holds another snapshot for writing.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::packer::{BaseSnapshot, Packer};
use super::{PendingStart, Snapshot, SnapshotStore};
use crate::jail::labels::Labels;
use crate::machine::{Image, Piece};
use crate::plan::{Settings, Shape};
use crate::snapshot::{Host, checksum, template};

/// Then the version and a CRC-32 of the rest, each a u32, and then the [`Index`].
const MAGIC: &[u8; 16] = b"agentvm  rewind ";
const VERSION: u32 = 2;
const MAX_INDEX_LEN: u64 = 1 << 30;
/// The most files that one snapshot takes pages from.
const MAX_PAGE_FILES: usize = 32;

/// A snapshot's machine state, and where in the `.pages` files each piece of its memory is.
#[derive(Serialize, Deserialize)]
struct Index<S = Shape> {
    host: Host,
    shape: S,
    /// Their files are indexes into [`Snapshot::uses`].
    pieces: Vec<Piece>,
    state: Vec<u8>,
}

impl Index {
    /// Every VM had a fixed size then.
    fn from_version_1(Index { host, shape, pieces, state }: Index<(u32, u8)>) -> Self {
        Self { host, shape: Shape::fixed(shape.0, shape.1), pieces, state }
    }
}

/// The size and checksum of a `.pages` file as it was written, by which damage is found.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PagesChecksum {
    size: u64,
    checksum: u32,
    /// While its ctime is the same nothing has written to it, and a rewind need not read it all.
    changed: (i64, i64),
}

impl PagesChecksum {
    fn check(&self, file: &File) -> Result<()> {
        let status = file.metadata()?;
        ensure!(status.len() == self.size, "the file is cut off, or has grown");
        if (status.ctime(), status.ctime_nsec()) != self.changed {
            ensure!(checksum(file, 0)? == self.checksum, "the file is damaged");
        }
        Ok(())
    }
}

impl SnapshotStore {
    /// An empty file for the machine's image, which goes when it is closed.
    pub fn draft(&self, labels: &Labels) -> Result<File> {
        let path = self.path(0, "draft");
        let file = self.create(&path)?;
        labels.share(&path)?;
        fs::remove_file(path)?;
        Ok(file)
    }

    /// Opens a snapshot's guest, if it is whole and this host can run it.
    pub fn load(&self, snapshot: &Snapshot, settings: &Settings) -> Result<(Shape, Image)> {
        let load = || -> Result<_> {
            let Index { host, shape, pieces, state } = self.read_index(snapshot)?;
            let this_host = Host::this(settings)?;
            host.check(&this_host)?;
            let open = |&number: &u32| {
                let file = self.open_file(number, "pages")?;
                self.catalogue.pages.get(&number).context("the file is damaged")?.check(&file)?;
                Ok(file)
            };
            let files = snapshot.uses.iter().map(open).collect::<Result<_>>()?;
            let mut image = Image::assemble(files, pieces, state, shape)?;
            // A guest wakes through much the same code and data as a template's clone does.
            if let Some(template) = template::existing(settings, &this_host, shape) {
                image.take_working_set_of(template);
            }
            Ok((shape, image))
        };
        load().with_context(|| format!("cannot use the snapshot {:?}", snapshot.label))
    }

    fn read_index(&self, snapshot: &Snapshot) -> Result<Index> {
        let mut bytes = Vec::new();
        self.open_file(snapshot.number, "index")?.take(MAX_INDEX_LEN).read_to_end(&mut bytes)?;
        let (magic, rest) = bytes.split_first_chunk().context("the file is cut off")?;
        let (version, rest) = rest.split_first_chunk().context("the file is cut off")?;
        let (checksum, rest) = rest.split_first_chunk().context("the file is cut off")?;
        let [version, checksum] = [*version, *checksum].map(u32::from_le_bytes);
        ensure!(magic == MAGIC, "the file is not a snapshot");
        if version != 1 {
            crate::stored::check_version(version, VERSION)?;
        }
        ensure!(crc32fast::hash(rest) == checksum, "the file is cut off or damaged");
        match version {
            1 => postcard::from_bytes(rest).map(Index::from_version_1),
            _ => postcard::from_bytes(rest),
        }
        .context("the file is malformed")
    }

    /// Stores the guest in `draft` as a snapshot, in place of any with the same label.
    pub fn add(
        &mut self,
        snapshot: Snapshot,
        pending: Option<PendingStart>,
        guest: (File, Shape),
        settings: &Settings,
    ) -> Result<Snapshot> {
        self.store(snapshot, pending, guest, None, settings)
    }

    /// A name for the memory of the snapshot that was last taken or returned to, for a machine to
    /// know it by. `None` if no snapshot can be made of changes to it.
    pub fn base(&self) -> Option<u64> {
        let snapshot =
            self.nearest().filter(|it| it.has_memory() && it.uses.len() < MAX_PAGE_FILES)?;
        let pages = self.catalogue.pages.get(&snapshot.number)?;
        Some(u64::from(snapshot.number) << 32 | u64::from(pages.checksum))
    }

    /// Like [`SnapshotStore::add`], for a draft that has only the changes to the [`SnapshotStore::base`].
    pub fn add_changes(
        &mut self,
        snapshot: Snapshot,
        pending: Option<PendingStart>,
        (draft, shape): (File, Shape),
        settings: &Settings,
    ) -> Result<Snapshot> {
        let base = self.nearest().context("the earlier snapshot has gone")?;
        let (image, uses) = (self.load(base, settings)?.1, base.uses.clone());
        let base = BaseSnapshot { image, offered: uses.iter().copied().collect(), uses };
        self.store(snapshot, pending, (draft, shape), Some(base), settings)
    }

    fn nearest(&self) -> Option<&Snapshot> {
        self.snapshots().iter().find(|snapshot| snapshot.number == self.catalogue.nearest)
    }

    fn store(
        &mut self,
        mut snapshot: Snapshot,
        pending: Option<PendingStart>,
        (draft, shape): (File, Shape),
        base: Option<BaseSnapshot>,
        settings: &Settings,
    ) -> Result<Snapshot> {
        let image = Image::open(draft, shape).context("the machine wrote no sound image")?;
        snapshot.number = self.next_number()?;
        // The guest's changes are refused once there is no room left to log them.
        let room = self.room(settings) / if snapshot.is_automatic { 2 } else { 1 };
        let pages = self.create(&self.path(snapshot.number, "pages"))?;
        let mut packer = Packer::new(&pages, snapshot.number, room);
        match base {
            Some(base) => packer.pack_changes(&image, &base)?,
            None => packer.pack(&image, self.base_snapshot(settings).as_ref())?,
        }
        let Packer { mut out, pieces, uses, size, hasher, .. } = packer;
        out.flush().and_then(|()| pages.sync_data()).context("write the guest's memory")?;
        let status = pages.metadata()?;
        let changed = (status.ctime(), status.ctime_nsec());

        let state = image.raw_state().to_vec();
        let index = Index { host: Host::this(settings)?, shape, pieces, state };
        let body = postcard::to_extend(&index, Vec::new())?;
        let [version, checksum] = [VERSION, crc32fast::hash(&body)].map(u32::to_le_bytes);
        let bytes = [&MAGIC[..], &version, &checksum, &body].concat();
        let file = self.create(&self.path(snapshot.number, "index"))?;
        file.write_all_at(&bytes, 0).and_then(|()| file.sync_data()).context("write the index")?;

        (snapshot.uses, snapshot.size) = (uses, size + bytes.len() as u64);
        let catalogue = &mut self.catalogue;
        catalogue
            .pages
            .insert(snapshot.number, PagesChecksum { size, checksum: hasher.finalize(), changed });
        catalogue.nearest = snapshot.number;
        self.push(snapshot.clone());
        self.set_pending(pending).map(|()| snapshot)
    }

    /// The snapshot to share memory with, if there is a sound one.
    fn base_snapshot(&self, settings: &Settings) -> Option<BaseSnapshot> {
        let snapshot =
            self.nearest().or(self.snapshots().iter().rfind(|snapshot| snapshot.has_memory()))?;
        let (_, image) = self.load(snapshot, settings).ok()?;
        let mut in_use = BTreeMap::<u32, u64>::new();
        for piece in image.pieces() {
            *in_use.entry(snapshot.uses[piece.file]).or_default() += piece.extent.len() as u64;
        }
        // A file that is mostly dead is left out, so that it can go with its last snapshot.
        let is_worth =
            |&(number, bytes): &(u32, u64)| bytes >= self.catalogue.pages[&number].size / 4;
        let mut worth: Vec<_> = in_use.into_iter().filter(is_worth).collect();
        worth.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        let offered =
            worth.into_iter().take(MAX_PAGE_FILES - 1).map(|(number, _)| number).collect();
        Some(BaseSnapshot { image, uses: snapshot.uses.clone(), offered })
    }
}
