//! An image's index, a checkpoint's header, and a store's index and catalogue, each damaged.
//!
//! Checksums are corrected, as a machine that was taken over could. The `virtio` and `files` targets
//! damage the state of the devices and of the file server.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use agentvm::arch::host::{CounterMeter, cpu_features};
use agentvm::host::config::Config;
use agentvm::machine::{BootSource, Image};
use agentvm::plan::{BackendKind, Settings, Shape};
use agentvm::snapshot;
use agentvm::undo::store::{Snapshot, SnapshotStore};
use anyhow::Result;
use serde_json::json;

use super::Body;
use crate::cell::{Cell, write_private};
use crate::input::{Step, script, steps};

const SHAPE: Shape = Shape::fixed(64, 1);
const PAGE: usize = 4096;
/// A store's index has its checksum here, and its body after that.
const INDEX_CHECKSUM: std::ops::Range<usize> = 20..24;

pub fn prepare(_: Cell) -> Body {
    let folder = Some("/agentvm".into());
    let config = Config { cache_dir: folder.clone(), data_dir: folder, ..Config::default() };
    let settings = config.settings(BackendKind::Kvm).unwrap();
    let manifest = manifest();
    Box::new(move |input| {
        let mut steps = steps(input);
        let kind = steps.next().unwrap().byte();
        let harm = |bytes: &mut Vec<u8>| steps.for_each(|step: Step<'_>| step.damage(bytes));
        let folder = tempfile::tempdir().unwrap();
        match kind % 4 {
            0 => Image::open(file_of(&image(harm)), SHAPE).map(|image| read(&image, SHAPE)),
            1 => open_checkpoint(folder.path(), &settings, &manifest, harm),
            2 => use_shelf(folder.path(), &settings, "catalogue.json", harm),
            _ => use_shelf(folder.path(), &settings, "1.index", |bytes| {
                harm(bytes);
                if let Some(body) = bytes.get(INDEX_CHECKSUM.end..) {
                    let checksum = crc32fast::hash(body).to_le_bytes();
                    bytes[INDEX_CHECKSUM].copy_from_slice(&checksum);
                }
            }),
        }
        .is_ok()
    })
}

/// Three pages in two extents, after an empty header.
fn image(harm: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let extents = vec![(0, PAGE), (9 * PAGE, 11 * PAGE)];
    let index = (&extents, b"state".to_vec(), (&extents, &extents[..1]));
    let mut index = postcard::to_extend(&index, Vec::new()).unwrap();
    harm(&mut index);
    let footer = [index.len().try_into().unwrap(), crc32fast::hash(&index)].map(u32::to_le_bytes);
    [vec![0; Image::HEADER_LEN], vec![7; 3 * PAGE], index, footer.concat()].concat()
}

fn file_of(bytes: &[u8]) -> File {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(bytes, 0).map(|()| file).unwrap()
}

/// The pieces of an image that was accepted must be in order, in RAM, and in their files.
fn read(image: &Image, shape: Shape) {
    let mut end = 0;
    for extent in image.pieces().iter().map(|piece| &piece.extent) {
        assert!(end <= extent.start && extent.end <= (shape.memory_mib as usize) << 20);
        image.read(extent.start, &mut vec![0; extent.len()]).unwrap();
        end = extent.end;
    }
}

fn manifest() -> Vec<u8> {
    let sound = image(|_| {});
    let host = json!({
        "backend": "kvm",
        "protocol": agentvm_protocol::VERSION,
        "cpu_features": cpu_features(),
        "tsc_khz": CounterMeter::start().khz(20_000),
    });
    let (size, checksum) = (sound.len(), crc32fast::hash(&sound[Image::HEADER_LEN..]));
    let manifest = json!({"shape": SHAPE, "size": size, "checksum": checksum, "host": host});
    [b"agentvm snapshot\x01\0\0\0", manifest.to_string().as_bytes()].concat()
}

fn open_checkpoint(
    folder: &Path,
    settings: &Settings,
    manifest: &[u8],
    harm: impl FnOnce(&mut Vec<u8>),
) -> Result<()> {
    let mut bytes = manifest.to_vec();
    harm(&mut bytes);
    bytes.resize(Image::HEADER_LEN, b' ');
    bytes.extend(&image(|_| {})[Image::HEADER_LEN..]);
    write_private(&folder.join("agentvm.snapshot"), &bytes);
    if let (shape, BootSource::Snapshot(image)) = snapshot::open(folder, settings)? {
        read(&image, shape);
    }
    Ok(())
}

/// Takes a snapshot, damages one of its files, and goes on using the store.
fn use_shelf(
    folder: &Path,
    settings: &Settings,
    name: &str,
    harm: impl FnOnce(&mut Vec<u8>),
) -> Result<()> {
    let add = |store: &mut SnapshotStore| {
        let mut snapshot = Snapshot::default();
        (snapshot.label, snapshot.log) =
            (store.new_label(None, false)?, Some(store.begin_segment()?.1));
        store.add(snapshot, None, (file_of(&image(|_| {})), SHAPE), settings)
    };
    add(&mut SnapshotStore::open(folder).unwrap()).unwrap();
    let path = SnapshotStore::folder_in(folder).join(name);
    let mut bytes = fs::read(&path).unwrap();
    harm(&mut bytes);
    write_private(&path, &bytes);

    let mut store = SnapshotStore::open(folder)?;
    add(&mut store)?;
    for snapshot in store.snapshots() {
        let (shape, image) = store.load(snapshot, settings)?;
        read(&image, shape);
        snapshot.log.map(|start| store.segments_from(start)).transpose()?;
    }
    store.remove(&["1".into()])
}

pub fn seeds() -> Vec<Vec<u8>> {
    (0..4).map(|kind| script(&[&[&[kind]], &[&[0; 3]]])).collect()
}
