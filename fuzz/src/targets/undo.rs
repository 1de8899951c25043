//! The undo log of a guest's changes, and a comparison and a rewind by it, whole or damaged.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use agentvm::fs::undo_log::{self, Log, Rewind, SIDES, Scope, Summary};
use agentvm::fs::{NewSegment, ShareOptions};

use super::{Body, files};
use crate::cell::Cell;
use crate::input::{Step, script, steps};
use crate::view::{self, Client, View};

// Any other first byte begins a request.
const SNAPSHOT: u8 = 0xf0;
const HARM: u8 = 0xf1;

const LOG_ROOM: u64 = 256 << 10;
/// The log's header ends with its committed length.
const HEADER_LEN: usize = 32;
/// An entry begins with its record's length and checksum.
const ENTRY_HEAD_LEN: usize = 8;

/// Each path's mode and owner, and a checksum of its bytes or its target.
type Contents = BTreeMap<PathBuf, (u32, u32, u32)>;

pub fn prepare(cell: Cell) -> Body {
    let view = View::new(cell);
    Box::new(move |input| view.with_tree(|| change_and_rewind(&view, input)))
}

fn change_and_rewind(view: &View, input: &[u8]) -> bool {
    let before = contents(Path::new(view::PATH));
    let mut client = Client::mount(view, ShareOptions::default(), u32::MAX);
    let (mut segments, mut harms) = (Vec::new(), Vec::new());
    for step in [Step(&[SNAPSHOT])].into_iter().chain(steps(input)) {
        match step.0 {
            [SNAPSHOT, ..] => {
                let segment = tempfile::tempfile().unwrap();
                let log = Some(NewSegment::required(segment.try_clone().unwrap(), LOG_ROOM));
                client.server.recorder().record(log).unwrap();
                segments.push(segment);
            }
            [HARM, harm @ ..] => harms.push((segments.len() - 1, Step(harm))),
            _ => drop(client.ask(step)),
        }
    }
    drop(client);
    harms.iter().for_each(|&(segment, harm)| damage(&segments[segment], harm));

    let whole = Log { segments: &segments, since: i64::MAX, torn: 0 };
    assert!(Summary::of(whole, &Scope::whole_view()).is_ok() || !harms.is_empty());

    let root = File::open(view::PATH).unwrap();
    let latest = Log { segments: &segments[segments.len() - 1..], ..whole };
    for to in [None, Some(latest)] {
        compare(&root, (whole, to), harms.is_empty().then_some(&before));
    }

    let log = (tempfile::tempfile().unwrap(), true);
    let rewound = Rewind::plan(root.as_fd(), &segments, i64::MAX)
        .and_then(|rewind| rewind.apply(log, |_, _| {}));
    if harms.is_empty() {
        rewound.as_ref().expect("a sound log can be rewound by");
        assert_eq!(contents(Path::new(view::PATH)), before);
    }
    rewound.is_ok_and(|plan| !plan.steps.is_empty())
}

/// Does what `diff --from` does. `before` is the tree at the log's start, if the log is sound.
fn compare(root: &File, ends: (Log<'_>, Option<Log<'_>>), before: Option<&Contents>) {
    let out = tempfile::tempdir().unwrap();
    let (folder, scope) = (File::open(out.path()).unwrap(), Scope::whole_view());
    let compared = undo_log::compare(root.as_fd(), ends, &scope, &|_| true, folder.as_fd());
    let Some(before) = before else { return };
    let (copies, now) = (contents(out.path()), contents(Path::new(view::PATH)));
    // A copy has neither the owner nor the special bits, and a special file has no copy.
    let look = |tree: &Contents, path: PathBuf| {
        let &(mode, _, checksum) = tree.get(&path)?;
        matches!(mode & libc::S_IFMT, libc::S_IFREG | libc::S_IFDIR | libc::S_IFLNK)
            .then_some((mode & !0o7000, checksum))
    };
    let originals = [Some(before), ends.1.is_none().then_some(&now)];
    for path in compared.expect("a sound log can be compared by").paths {
        for (side, original) in SIDES.into_iter().zip(originals) {
            let Some(original) = original else { continue };
            let copy = look(&copies, out.path().join(side).join(path.as_path()));
            let wanted = look(original, Path::new(view::PATH).join(path.as_path()));
            assert_eq!(copy, wanted, "{side}/{path}");
        }
    }
}

fn contents(path: &Path) -> Contents {
    let status = fs::symlink_metadata(path).unwrap();
    let (mut all, mut bytes) = (BTreeMap::new(), Vec::new());
    if status.is_dir() {
        all.extend(fs::read_dir(path).unwrap().flat_map(|entry| contents(&entry.unwrap().path())));
    } else if status.is_symlink() {
        bytes = fs::read_link(path).unwrap().into_os_string().into_encoded_bytes();
    } else if status.is_file() {
        File::open(path).unwrap().take(LOG_ROOM).read_to_end(&mut bytes).unwrap();
    }
    all.insert(path.into(), (status.mode(), status.uid(), crc32fast::hash(&bytes)));
    all
}

/// Damages a record and corrects its checksum, as a machine that was taken over could; or any bytes.
fn damage(segment: &File, mut harm: Step<'_>) {
    let mut log = vec![0; segment.metadata().unwrap().len().try_into().unwrap()];
    segment.read_exact_at(&mut log, 0).unwrap();
    let record_at = |at: usize| {
        let mut entry = Step(&log[at..]);
        let [len, checksum] = entry.take::<[u32; 2]>();
        let record = entry.0.get(..len as usize).filter(|it| (1..4096).contains(&it.len()))?;
        (crc32fast::hash(record) == checksum).then(|| (at, record.to_vec()))
    };
    match (HEADER_LEN..log.len()).filter_map(record_at).nth(harm.byte().into()) {
        Some((at, mut record)) => {
            let end = at + ENTRY_HEAD_LEN + record.len();
            harm.damage(&mut record);
            let head = [record.len().try_into().unwrap(), crc32fast::hash(&record)];
            log.splice(at..end, [head.map(u32::to_le_bytes).concat(), record].concat());
            let committed = log.len().to_le_bytes();
            log[HEADER_LEN - committed.len()..HEADER_LEN].copy_from_slice(&committed);
        }
        None => harm.damage(&mut log),
    }
    segment.set_len(0).and_then(|()| segment.write_all_at(&log, 0)).unwrap();
}

pub fn seeds() -> Vec<Vec<u8>> {
    let sound = files::changes(&[SNAPSHOT]);
    let harmed = sound.iter().map(|changes| script(&[&[changes], &[&[HARM, 1, 0, 0, 0]]]));
    harmed.chain(sound.clone()).collect()
}
