//! Reads a memory image, which holds a saved guest's non-zero pages and the backend's state.
//!
//! ```text
//! | header, the owner's | each extent's pages, in order | index | index's length, u32 | CRC, u32 |
//! ```
//! A machine that a guest has taken over can write anything here, so an image is untrusted input.

mod write;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Seek;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ram::{self, Extent, PAGE, Ram};
use crate::arch::layout;
use crate::plan::Shape;

const FOOTER_LEN: u64 = 8;
/// The index holds the file server's tables, which grow with the files in use.
const MAX_INDEX_LEN: u32 = 512 << 20;
/// Each extent splits a mapping in three, and Linux allows a process about 65,000.
const MAX_EXTENTS: usize = 16_384;
const MAX_WORKING_SET: usize = 64 << 20;

/// The table at the end of an image, which lists its pages and holds the backend's state.
#[derive(Debug, Serialize, Deserialize)]
struct Index {
    extents: Vec<Extent>,
    state: Vec<u8>,
    working_set: WorkingSet,
}

/// The pages that a guest is expected to use as soon as it is restored. It is only a hint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkingSet {
    pub touched: Vec<Extent>,
    /// Those among them that it changes.
    pub written: Vec<Extent>,
}

/// A range of guest RAM, and the file and offset at which its pages are stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    pub extent: Extent,
    /// An index into the image's files.
    pub file: usize,
    pub offset: u64,
}

/// An open memory image of a saved guest, from which a machine can be restored.
#[derive(Debug)]
pub struct Image {
    files: Vec<File>,
    /// In order.
    pieces: Vec<Piece>,
    index: Index,
}

impl Image {
    /// How much of the file's start the machine leaves to its owner.
    pub const HEADER_LEN: usize = PAGE;
    /// Snapshots are compared, and share memory, in chunks of this size.
    pub const CHUNK: usize = 16 << 10;

    /// Reads the index, and checks that it describes this file and fits RAM of this shape.
    pub fn open(file: File, shape: Shape) -> Result<Self> {
        let footer_at =
            file.metadata()?.len().checked_sub(FOOTER_LEN).context("the memory image is empty")?;
        let mut footer = [[0; 4]; 2];
        file.read_exact_at(footer.as_flattened_mut(), footer_at)?;
        let [len, checksum] = footer.map(u32::from_le_bytes);
        let index_at = footer_at.checked_sub(len.into()).filter(|_| len <= MAX_INDEX_LEN);
        let index_at = index_at.context("the memory image's index has an impossible length")?;

        let mut bytes = vec![0; len as usize];
        file.read_exact_at(&mut bytes, index_at)?;
        ensure!(crc32fast::hash(&bytes) == checksum, "the memory image's index is damaged");
        let index: Index =
            postcard::from_bytes(&bytes).context("the memory image's index is malformed")?;
        let stored = check_extents(&index.extents, layout::ram_size(shape))?;
        ensure!(
            (Self::HEADER_LEN + stored) as u64 == index_at,
            "the memory image's pages do not match its index"
        );
        for extents in [&index.working_set.touched, &index.working_set.written] {
            let size = check_extents(extents, layout::ram_size(shape))?;
            ensure!(size <= MAX_WORKING_SET, "the memory image's working set is too large");
        }
        let pieces = index.extents.iter().scan(Self::HEADER_LEN as u64, |next, extent| {
            let offset = std::mem::replace(next, *next + extent.len() as u64);
            Some(Piece { extent: extent.clone(), file: 0, offset })
        });
        Ok(Self { files: vec![file], pieces: pieces.collect(), index })
    }

    /// An image whose pages are spread over several files, with another's [`Image::raw_state`].
    pub fn assemble(
        files: Vec<File>,
        pieces: Vec<Piece>,
        state: Vec<u8>,
        shape: Shape,
    ) -> Result<Self> {
        let sizes = files.iter().map(|file| Ok(file.metadata()?.len()));
        let (sizes, ram_size) = (sizes.collect::<Result<Vec<_>>>()?, layout::ram_size(shape));
        check_order(pieces.iter().map(|piece| &piece.extent), ram_size)?;
        let mut extents = Vec::new();
        for Piece { extent, file, offset } in &pieces {
            let end = offset.saturating_add(extent.len() as u64);
            let is_stored = sizes.get(*file).is_some_and(|&size| end <= size);
            ensure!(
                is_stored && offset % PAGE as u64 == 0,
                "the memory image's pages do not match its index"
            );
            ram::extend(&mut extents, extent.clone(), 0);
        }
        let index = Index { extents, state, working_set: WorkingSet::default() };
        Ok(Self { files, pieces, index })
    }

    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// The numbers of the windows of RAM, each of `size` bytes, that are not just holes in the files.
    pub fn windows(&self, size: usize) -> Result<BTreeSet<usize>> {
        let mut windows = BTreeSet::new();
        for Piece { extent, file, offset } in &self.pieces {
            let mut at = extent.start;
            while at < extent.end {
                let from = offset + (at - extent.start) as u64;
                let data = match rustix::fs::seek(&self.files[*file], SeekFrom::Data(from)) {
                    Err(Errno::NXIO) => break,
                    data => data?,
                };
                at = at.saturating_add(data.saturating_sub(from).try_into()?);
                if at < extent.end {
                    windows.insert(at / size);
                    at = (at + 1).next_multiple_of(size);
                }
            }
        }
        Ok(windows)
    }

    /// All but the pages.
    pub fn raw_state(&self) -> &[u8] {
        &self.index.state
    }

    /// Fills `buffer` with RAM as it was from `start` on.
    pub fn read(&self, start: usize, buffer: &mut [u8]) -> std::io::Result<()> {
        let end = start + buffer.len();
        let later = &self.pieces[self.pieces.partition_point(|it| it.extent.end <= start)..];
        buffer.fill(0);
        later.iter().take_while(|piece| piece.extent.start < end).try_for_each(|piece| {
            let (from, to) = (piece.extent.start.max(start), piece.extent.end.min(end));
            let offset = piece.offset + (from - piece.extent.start) as u64;
            self.files[piece.file].read_exact_at(&mut buffer[from - start..to - start], offset)
        })
    }

    pub(super) fn descriptors(&self) -> Vec<RawFd> {
        self.files.iter().map(File::as_raw_fd).collect()
    }

    pub(super) fn state<T: DeserializeOwned>(&self) -> Result<T> {
        postcard::from_bytes(&self.index.state).context("the snapshot's state is malformed")
    }

    pub(super) fn extents(&self) -> &[Extent] {
        &self.index.extents
    }

    pub(super) fn working_set(&self) -> &WorkingSet {
        &self.index.working_set
    }

    /// Expects the guest to use the same pages as another of its shape.
    pub fn take_working_set_of(&mut self, other: Self) {
        self.index.working_set = other.index.working_set;
    }

    /// Adds a working set to an image that has none, in a file that may be written.
    pub(super) fn add_working_set(self, working_set: WorkingSet) -> Result<()> {
        let stored: usize = self.index.extents.iter().map(Extent::len).sum();
        Index { working_set, ..self.index }.write(&self.files[0], Self::HEADER_LEN + stored)
    }

    /// Maps the pages over `ram`. All clones share those that they do not write to.
    pub(super) fn map_over(&self, ram: &Ram) -> Result<()> {
        let mut pieces: Vec<_> = self.pieces.iter().collect();
        pieces.sort_by_key(|piece| std::cmp::Reverse(piece.extent.len()));
        // The smallest are copied if there are too many to map.
        let (mapped, copied) = pieces.split_at(pieces.len().min(MAX_EXTENTS));
        for Piece { extent, file, offset } in mapped {
            ram.overlay(extent.clone(), &self.files[*file], *offset).context("map the snapshot")?;
        }
        for Piece { extent, .. } in copied {
            let mut bytes = vec![0; extent.len()];
            self.read(extent.start, &mut bytes).context("copy the snapshot")?;
            ram.slice(extent.clone()).copy_from(&bytes);
        }
        Ok(())
    }

    /// Copies the pages into the empty file that backs shared RAM.
    pub(super) fn copy_into(&self, mut ram: &File) -> Result<()> {
        for Piece { extent, file, mut offset } in self.pieces.iter().cloned() {
            ram.seek(std::io::SeekFrom::Start(extent.start as u64))?;
            let mut left = extent.len();
            while left > 0 {
                let copied = rustix::fs::sendfile(ram, &self.files[file], Some(&mut offset), left);
                let copied = copied.context("copy the snapshot")?;
                ensure!(copied > 0, "the snapshot has been cut off");
                left -= copied;
            }
        }
        Ok(())
    }
}

impl Index {
    fn write(&self, file: &File, offset: usize) -> Result<()> {
        let mut bytes = postcard::to_extend(self, Vec::new())?;
        let len = u32::try_from(bytes.len()).ok().filter(|&len| len <= MAX_INDEX_LEN);
        let footer = [len.context("the guest has too much state")?, crc32fast::hash(&bytes)];
        bytes.extend(footer.map(u32::to_le_bytes).as_flattened());
        file.write_all_at(&bytes, offset as u64).context("write the guest's state")
    }
}

/// Returns how many bytes the extents hold.
fn check_extents(extents: &[Extent], ram_size: usize) -> Result<usize> {
    ensure!(extents.len() <= MAX_EXTENTS, "the guest's memory is in too many pieces");
    check_order(extents.iter(), ram_size)?;
    Ok(extents.iter().map(Extent::len).sum())
}

fn check_order<'a>(extents: impl Iterator<Item = &'a Extent>, ram_size: usize) -> Result<()> {
    let mut free_from = 0;
    for &Extent { start, end } in extents {
        let is_aligned = start % PAGE == 0 && end % PAGE == 0;
        let is_in_order = free_from <= start && start < end && end <= ram_size;
        ensure!(
            is_aligned && is_in_order,
            "the memory image's pages do not fit the guest's memory"
        );
        free_from = end;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const SHAPE: Shape = Shape::fixed(2, 1);
    const SIZE: usize = 2 << 20;

    fn content(ram: &Ram) -> Vec<u8> {
        let mut bytes = vec![0; SIZE];
        ram.slice(0..SIZE).copy_to(&mut bytes);
        bytes
    }

    fn saved(marks: &[usize]) -> (Ram, File) {
        let (ram, file) = (Ram::private(SIZE, SIZE).unwrap(), tempfile::tempfile().unwrap());
        for &at in marks {
            ram.slice(at..at + 1).copy_from(&[at.to_le_bytes()[0] | 1]);
        }
        Image::write(&file, &ram, vec![PAGE..SIZE, 0..2 * PAGE], &"state").unwrap();
        (ram, file)
    }

    #[test]
    fn extents_that_overlap_or_leave_ram_are_refused() {
        let backwards = Extent { start: 2 * PAGE, end: PAGE };
        for extents in [
            [0..2 * PAGE, PAGE..3 * PAGE],
            [0..PAGE, SIZE..SIZE + PAGE],
            [0..PAGE, PAGE + 1..2 * PAGE],
            [0..PAGE, backwards],
        ] {
            assert!(check_extents(&extents, SIZE).is_err(), "{extents:?}");
        }
    }

    #[test]
    fn a_working_set_is_kept_and_checked() {
        let (_, file) = saved(&[0]);
        let open = || Image::open(file.try_clone().unwrap(), SHAPE);
        let touched = vec![0..PAGE, 2 * PAGE..SIZE];
        let sound = WorkingSet { touched: touched.clone(), written: vec![] };
        open().unwrap().add_working_set(sound.clone()).unwrap();
        assert_eq!(open().unwrap().working_set(), &sound);

        let outside = WorkingSet { touched, written: vec![0..PAGE, SIZE..SIZE + PAGE] };
        open().unwrap().add_working_set(outside).unwrap();
        assert!(open().unwrap_err().to_string().contains("do not fit"));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn memory_comes_back_whether_mapped_or_copied(marks in prop::collection::vec(0..SIZE, 0..24)) {
            let (original, file) = saved(&marks);
            let image = Image::open(file, SHAPE).unwrap();
            prop_assert_eq!(image.state::<String>().unwrap(), "state");

            let mapped = Ram::private(SIZE, SIZE).unwrap();
            image.map_over(&mapped).unwrap();
            prop_assert!(content(&mapped) == content(&original));

            let backing = tempfile::tempfile().unwrap();
            backing.set_len(SIZE as u64).unwrap();
            image.copy_into(&backing).unwrap();
            prop_assert!(content(&Ram::shared(backing, SIZE, SIZE).unwrap()) == content(&original));
        }

        #[test]
        fn an_image_written_ahead_has_the_later_changes(
            early in prop::collection::vec(0..SIZE, 0..24),
            late in prop::collection::vec(0..SIZE, 0..24),
        ) {
            let (ram, file) = (saved(&early).0, tempfile::tempfile().unwrap());
            Image::write_ahead(&file, &ram, vec![0..PAGE, PAGE..SIZE]).unwrap();
            let page_of = |at: &usize| at / PAGE * PAGE..at / PAGE * PAGE + PAGE;
            let cleared: Vec<_> = early.iter().step_by(2).map(page_of).collect();
            cleared.iter().for_each(|page| ram.slice(page.clone()).copy_from(&[0_u8; PAGE]));
            late.iter().for_each(|&at| ram.slice(at..at + 1).copy_from(&[2_u8]));
            let changed: Vec<_> = late.iter().map(page_of).chain(cleared).collect();
            Image::complete(&file, &ram, &changed, &"state").unwrap();

            let (image, mut stored) = (Image::open(file, SHAPE).unwrap(), vec![0; SIZE]);
            for window in image.windows(4 * PAGE).unwrap() {
                let start = window * 4 * PAGE;
                image.read(start, &mut stored[start..][..4 * PAGE]).unwrap();
            }
            prop_assert!(stored == content(&ram));
            prop_assert_eq!(image.state::<String>().unwrap(), "state");
        }

        #[test]
        fn a_cut_off_image_is_refused(lost in 1..3 * PAGE as u64) {
            let (_, file) = saved(&[0, SIZE - 1]);
            file.set_len(file.metadata().unwrap().len() - lost).unwrap();
            prop_assert!(Image::open(file, SHAPE).is_err());
        }
    }
}
