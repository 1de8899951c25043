//! A guest's repository, whole or damaged, as its reader serves it and its commits are imported.

use std::collections::BTreeMap;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{fs, thread};

use agentvm::git::{self, Import, ObjectId, Reader, Refs, Repository, check};
use anyhow::{Context, Result};
use flate2::Compression;
use flate2::read::ZlibEncoder;
use gix_object::Kind;

use super::Body;
use crate::cell::Cell;
use crate::input::{Step, script, steps};

// A step is one of these and an object's bytes. A delta has the kind of the object before it.
const COMMIT: u8 = 1;
const TREE: u8 = 2;
const BLOB: u8 = 3;
const TAG: u8 = 4;
const OFFSET_DELTA: u8 = 6;
const REF_DELTA: u8 = 7;
/// Added to one of the first four, keeps the object out of the pack.
const LOOSE: u8 = 8;
/// Begins a step that damages the latest object before it is compressed, or else a file.
const HARM: u8 = 0xf0;

/// In an object, these and the 15 bytes after each stand for the ids of the objects before it.
const HEX_ID: u8 = 0xd0;
const RAW_ID: u8 = 0xe0;

/// The product's limit is over the fuzzer's.
const MAX_OBJECT_LEN: usize = 1 << 20;

struct Object {
    id: ObjectId,
    kind: Kind,
    bytes: Vec<u8>,
    form: u8,
    /// What is compressed: the bytes, perhaps after a header, or a delta.
    stored: Vec<u8>,
}

pub fn prepare(cell: Cell) -> Body {
    cell.mount_own_descriptors();
    Box::new(|input| {
        let [guest, owner] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let owner = new_repository(owner.path());
        let objects = write_guests(guest.path(), input, &owner);
        let (ours, theirs) = UnixStream::pair().unwrap();
        let (git_dir, hash) = (guest.path(), owner.hash);
        let imported = thread::scope(|scope| {
            scope.spawn(move || git::serve(git_dir, &theirs, hash, MAX_OBJECT_LEN));
            import(ours, &owner)
        });
        objects.iter().for_each(|object| check_whole(object, &owner));
        imported.inspect(|&tip| assert!(owner.kind_of(tip).unwrap().is_some())).is_ok()
    })
}

pub fn new_repository(work_tree: &Path) -> Repository {
    write_skeleton(&work_tree.join(".git"));
    Repository::open(work_tree).unwrap().unwrap()
}

fn write_skeleton(git_dir: &Path) {
    for folder in ["objects/pack", "refs"] {
        fs::create_dir_all(git_dir.join(folder)).unwrap();
    }
    fs::write(git_dir.join("HEAD"), "ref: refs/heads/main\n").unwrap();
}

fn import(socket: UnixStream, owner: &Repository) -> Result<ObjectId> {
    let mut reader = Reader::unjailed(socket)?;
    let tip = reader.refs.resolve(Refs::HEAD).context("there is no HEAD")?;
    let mut import = Import::new(&mut reader, owner);
    let commits = import.list(tip, |_| Ok(true))?;
    import.files_of(&commits)?;
    import.copy(tip).map(|()| tip)
}

/// Even an import that fails must leave only sound objects, each with all that it names.
fn check_whole(Object { id, kind, bytes, .. }: &Object, owner: &Repository) {
    let kind_of = |id| owner.kind_of(id).unwrap();
    if kind_of(*id).is_none() {
        return;
    }
    match kind {
        Kind::Commit => {
            let commit = check::commit(bytes, owner.hash).unwrap();
            assert_eq!(kind_of(commit.tree()), Some(Kind::Tree));
            assert!(commit.parents().all(|id| kind_of(id) == Some(Kind::Commit)));
        }
        Kind::Tree => {
            let tree = check::tree(bytes, owner.hash).unwrap();
            for entry in tree.entries.iter().filter(|it| !it.mode.is_commit()) {
                let wanted = if entry.mode.is_tree() { Kind::Tree } else { Kind::Blob };
                assert_eq!(kind_of(entry.oid.into()), Some(wanted));
            }
        }
        Kind::Blob => {}
        Kind::Tag => panic!("a tag was imported"),
    }
}

/// Writes the guest's repository, whose branch is at the last object.
fn write_guests(git_dir: &Path, input: &[u8], owner: &Repository) -> Vec<Object> {
    let (mut objects, mut harms) = (Vec::<Object>::new(), Vec::new());
    for step in steps(input) {
        match (step.0, objects.last_mut()) {
            ([HARM, 0, harm @ ..], Some(latest)) => Step(harm).damage(&mut latest.stored),
            ([HARM, harm @ ..], _) => harms.push(Step(harm)),
            _ => objects.extend(Object::new(step, &objects, owner)),
        }
    }
    let [pack, index] = pack(&objects);
    let refs = objects.last().map(|tip| format!("{} refs/heads/main\n", tip.id));
    let mut files = vec![
        ("packed-refs".to_owned(), refs.unwrap_or_default().into_bytes()),
        ("objects/pack/pack-a.pack".into(), pack),
        ("objects/pack/pack-a.idx".into(), index),
    ];
    for object in objects.iter().filter(|it| it.form > LOOSE) {
        let id = object.id.to_string();
        files.push((format!("objects/{}/{}", &id[..2], &id[2..]), compress(&object.stored)));
    }
    for mut harm in harms {
        let file = harm.index(files.len());
        harm.damage(&mut files[file].1);
    }
    write_skeleton(git_dir);
    for (name, bytes) in files {
        let path = git_dir.join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
    }
    objects
}

impl Object {
    fn new(mut step: Step<'_>, earlier: &[Self], owner: &Repository) -> Option<Self> {
        let form = step.byte() % (2 * LOOSE);
        let expand = |&byte: &u8| match (byte & 0xf0, earlier.get(usize::from(byte & 0xf))) {
            (HEX_ID, Some(object)) => object.id.to_string().into_bytes(),
            (RAW_ID, Some(object)) => object.id.as_bytes().into(),
            _ => vec![byte],
        };
        let bytes: Vec<_> = step.0.iter().flat_map(expand).collect();
        let (kind, stored) = if let OFFSET_DELTA | REF_DELTA = form {
            let base = earlier.last()?;
            (base.kind, delta(&base.bytes, &bytes))
        } else {
            let kinds = [Kind::Commit, Kind::Tree, Kind::Blob, Kind::Tag];
            let kind = *kinds.get(usize::from((form % LOOSE).checked_sub(COMMIT)?))?;
            let header = (form > LOOSE).then(|| format!("{kind} {}\0", bytes.len()));
            (kind, [header.unwrap_or_default().as_bytes(), &bytes].concat())
        };
        let id = gix_object::compute_hash(owner.hash, kind, &bytes).ok()?;
        Some(Self { id, kind, bytes, form, stored })
    }
}

/// Copies the start that both have, and inserts the rest.
fn delta(base: &[u8], bytes: &[u8]) -> Vec<u8> {
    let shared = base.iter().zip(bytes).take(255).take_while(|(old, new)| old == new).count();
    let mut delta = [varint(base.len()), varint(bytes.len())].concat();
    if shared > 0 {
        delta.extend([0x90, shared.try_into().unwrap()]);
    }
    for chunk in bytes[shared..].chunks(127) {
        delta.push(chunk.len().try_into().unwrap());
        delta.extend(chunk);
    }
    delta
}

/// A pack and its index. Their checksums are zeros, since the reader does not look at them.
fn pack(objects: &[Object]) -> [Vec<u8>; 2] {
    let word = |number: usize| u32::try_from(number).unwrap().to_be_bytes();
    let count = objects.iter().filter(|it| it.form < LOOSE).count();
    let mut pack = [*b"PACK", word(2), word(count)].concat();
    let (mut offsets, mut previous) = (BTreeMap::new(), 0);
    for (number, object) in objects.iter().enumerate().filter(|(_, it)| it.form < LOOSE) {
        let (offset, len) = (pack.len(), object.stored.len());
        let first = object.form << 4 | low_bits(len) & 0xf;
        pack.extend(if len < 16 {
            vec![first]
        } else {
            [vec![first | 0x80], varint(len >> 4)].concat()
        });
        match (object.form, offset - previous) {
            (OFFSET_DELTA, distance @ ..128) => pack.push(low_bits(distance)),
            (OFFSET_DELTA, distance) => {
                pack.extend([low_bits((distance >> 7) - 1) | 0x80, low_bits(distance)]);
            }
            (REF_DELTA, _) => pack.extend(objects[number - 1].id.as_bytes()),
            _ => {}
        }
        pack.extend(compress(&object.stored));
        offsets.entry(object.id).or_insert(offset);
        previous = offset;
    }
    pack.extend([0; 20]);

    let up_to = |byte| word(offsets.keys().filter(|id| id.as_bytes()[0] <= byte).count());
    let mut index = [*b"\xfftOc", word(2)].concat();
    index.extend((0..=u8::MAX).flat_map(up_to));
    index.extend(offsets.keys().flat_map(|id| id.as_bytes()));
    index.extend(offsets.keys().flat_map(|_| word(0)));
    index.extend(offsets.values().flat_map(|&offset| word(offset)));
    index.extend([0; 40]);
    [pack, index]
}

fn varint(number: usize) -> Vec<u8> {
    match number >> 7 {
        0 => vec![low_bits(number)],
        rest => [vec![low_bits(number) | 0x80], varint(rest)].concat(),
    }
}

fn low_bits(number: usize) -> u8 {
    number.to_le_bytes()[0] & 0x7f
}

fn compress(bytes: &[u8]) -> Vec<u8> {
    let mut compressed = Vec::new();
    ZlibEncoder::new(bytes, Compression::fast()).read_to_end(&mut compressed).unwrap();
    compressed
}

pub fn seeds() -> Vec<Vec<u8>> {
    let rest = b"\nauthor A <a@b.test> 1 +0100\ncommitter A <a@b.test> 1 +0100\n\nsubject\n";
    let history = |loose: u8, delta: u8| {
        script(&[
            &[&[BLOB + loose], b"[submodule \"a\"]\n\tpath = a\n"],
            &[&[TREE], b"100644 .gitmodules\0\xe0", b"160000 a\0\xe0"],
            &[&[delta], b"100644 .gitmodules\0\xe0", b"40000 d\0\xe1", b"120000 l\0\xe0"],
            &[&[HARM, 0]],
            &[&[TAG], b"object \xd0\ntype blob\ntag a\n\n"],
            &[&[COMMIT + loose], b"tree \xd1", rest],
            &[&[COMMIT], b"tree \xd2\nparent \xd4", rest],
            &[&[delta], b"tree \xd2\nparent \xd4\nparent \xd5", rest],
            &[&[HARM, 1, 12, 0, 0]],
            &[&[HARM, 2, 8, 4, 0]],
        ])
    };
    vec![history(0, OFFSET_DELTA), history(LOOSE, REF_DELTA)]
}
