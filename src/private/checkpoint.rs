//! Keeps a container's disks in its checkpoint, since the saved guest fits no other state of them.
//!
//! Engines archive a checkpoint's folder, and would fill in the holes of a sparse file. So a disk is
//! stored as a [`Header`], then each run of data after its offset and length, and last a CRC-32.

use std::fs::{self, DirBuilder, File};
use std::io::{BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, LE, U32, U64};

use crate::container::Container;
use crate::{atomic_file, stored};

const VERSION: u32 = 1;
const MAX_RUN: u64 = 1 << 20;
const DAMAGED: &str = "the file is cut off or damaged";

/// The start of a disk's file in a checkpoint.
#[derive(FromBytes, IntoBytes, Immutable, PartialEq)]
#[repr(C)]
struct Header {
    version: U32<LE>,
    len: U64<LE>,
    /// The disk's inode and times. One that still has them need not be restored.
    stamp: [U64<LE>; 5],
}

impl Header {
    fn of(disk: &File) -> Result<Self> {
        let it = disk.metadata()?;
        let stamp =
            [it.ino().cast_signed(), it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()];
        let stamp = stamp.map(|number| number.cast_unsigned().into());
        Ok(Self { version: VERSION.into(), len: it.len().into(), stamp })
    }
}

pub(super) fn file_name(disk: &str) -> String {
    format!("agentvm.{disk}")
}

/// The disks of a new checkpoint. They are removed unless they are published.
pub struct Drafts {
    /// The names that they are to have.
    paths: Vec<PathBuf>,
}

impl Drafts {
    /// Writes the disks of a paused container into `folder`.
    pub fn write(container: &Container, folder: &Path) -> Result<Self> {
        let disks = &container.record.private_disks;
        let drafts =
            Self { paths: disks.iter().map(|it| folder.join(file_name(&it.name))).collect() };
        for (disk, path) in disks.iter().zip(&drafts.paths) {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            let mut options = File::options();
            let out =
                options.write(true).create(true).truncate(true).mode(0o600).open(draft_of(path))?;
            pack(&File::open(&disk.file)?, &out)?;
            out.sync_data()?;
        }
        Ok(drafts)
    }

    /// Puts them in the place of all that an older checkpoint has in `folder`. A guest would corrupt
    /// another checkpoint's disks, so `remove_guest` is called before any disk changes.
    pub fn publish(self, folder: &Path, remove_guest: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut older = Vec::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_name().as_bytes().starts_with(file_name("disk-").as_bytes())
                && !self.paths.iter().any(|path| draft_of(path) == entry.path())
            {
                older.push(entry.path());
            }
        }
        if !older.is_empty() || !self.paths.is_empty() {
            remove_guest()?;
        }
        for path in &older {
            fs::remove_file(path)?;
            atomic_file::sync_name(path)?;
        }
        for path in &self.paths {
            fs::rename(draft_of(path), path)?;
            atomic_file::sync_name(path)?;
        }
        Ok(())
    }
}

impl Drop for Drafts {
    fn drop(&mut self) {
        self.paths.iter().for_each(|path| drop(fs::remove_file(draft_of(path))));
    }
}

fn draft_of(path: &Path) -> PathBuf {
    path.with_added_extension("new")
}

/// Makes `file` the disk that the checkpoint in `folder` has under this name.
pub fn restore(folder: &Path, name: &str, file: &Path) -> Result<()> {
    let path = folder.join(file_name(name));
    let restore = || {
        let mut packed = BufReader::new(File::open(&path)?);
        let header = take::<Header>(&mut packed)?;
        stored::check_version(header.version.get(), VERSION)?;
        if File::open(file).is_ok_and(|disk| Header::of(&disk).is_ok_and(|now| now == header)) {
            return anyhow::Ok(());
        }
        Ok(atomic_file::replace(file, &file.with_extension("new"), 0o600, |disk| {
            unpack(&header, packed, disk).map_err(std::io::Error::other)?;
            disk.sync_data()
        })?)
    };
    restore().with_context(|| format!("cannot use {}", path.display()))
}

fn pack(disk: &File, out: impl Write) -> Result<()> {
    let (mut out, mut checksum) = (BufWriter::new(out), crc32fast::Hasher::new());
    let mut put = |bytes: &[u8]| {
        checksum.update(bytes);
        out.write_all(bytes)
    };
    put(Header::of(disk)?.as_bytes())?;
    let (mut end, mut bytes) = (0, Vec::new());
    loop {
        let start = match rustix::fs::seek(disk, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = rustix::fs::seek(disk, SeekFrom::Hole(start))?.clamp(start + 1, start + MAX_RUN);
        bytes.resize(usize::try_from(end - start)?, 0);
        disk.read_exact_at(&mut bytes, start)?;
        put([start, end - start].map(U64::<LE>::new).as_bytes())?;
        put(&bytes)?;
    }
    put(<[U64<LE>; 2]>::new_zeroed().as_bytes())?;
    out.write_all(&checksum.finalize().to_le_bytes())?;
    Ok(out.flush()?)
}

fn take<T: FromBytes + IntoBytes>(mut packed: impl Read) -> Result<T> {
    let mut value = T::new_zeroed();
    packed.read_exact(value.as_mut_bytes()).ok().context(DAMAGED)?;
    Ok(value)
}

fn unpack(header: &Header, mut packed: impl Read, disk: &File) -> Result<()> {
    let (mut checksum, mut bytes) = (crc32fast::Hasher::new(), Vec::new());
    checksum.update(header.as_bytes());
    loop {
        let run = take::<[U64<LE>; 2]>(&mut packed)?;
        checksum.update(run.as_bytes());
        let [start, len] = run.map(U64::get);
        if len == 0 {
            break;
        }
        ensure!(len <= MAX_RUN && start.saturating_add(len) <= header.len.get(), DAMAGED);
        bytes.resize(usize::try_from(len)?, 0);
        packed.read_exact(&mut bytes).ok().context(DAMAGED)?;
        checksum.update(&bytes);
        disk.write_all_at(&bytes, start)?;
    }
    ensure!(take::<U32<LE>>(packed)? == checksum.finalize(), DAMAGED);
    Ok(disk.set_len(header.len.get())?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..Default::default() })]

        #[test]
        fn a_disk_comes_back_whole_or_is_refused(
            writes in prop::collection::vec((0..3u64 << 20, 1..20_000usize), 0..4),
            damage: prop::sample::Index,
        ) {
            let folder = tempfile::tempdir().unwrap();
            let [old, new, stored] = ["old", "new", "agentvm.disk"].map(|it| folder.path().join(it));
            let disk = File::create_new(&old).unwrap();
            disk.set_len(4 << 20).unwrap();
            for (at, len) in writes {
                disk.write_all_at(&vec![7; len], at).unwrap();
            }
            let mut packed = Vec::new();
            pack(&disk, &mut packed).unwrap();
            fs::write(&stored, &packed).unwrap();
            restore(folder.path(), "disk", &new).unwrap();
            prop_assert!(fs::read(&old).unwrap() == fs::read(&new).unwrap());

            let at = damage.index(packed.len());
            packed[at] ^= 1;
            for bytes in [&packed[..], &packed[..at]] {
                fs::write(&stored, bytes).unwrap();
                prop_assert!(restore(folder.path(), "disk", &new).is_err());
                prop_assert!(fs::read(&old).unwrap() == fs::read(&new).unwrap());
            }
        }
    }
}
