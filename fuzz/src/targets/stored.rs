//! Files that a command reads back: the audit log, a checkpoint's disk, a review's base, and an
//! agent's file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};

use agentvm::audit::{self, Entry, Log, TrafficKind};
use agentvm::fs::{Journal, TreePath};
use agentvm::launch::agent::Agent;
use agentvm::policy::Rule;
use agentvm::private::checkpoint;
use agentvm::undo::review::Base;
use zerocopy::IntoBytes;

use super::Body;
use crate::cell::{Cell, write_private};
use crate::input::{Step, script, steps};

/// Writes a file into an empty folder, and returns whether the product accepts it.
type Check = fn(&Path, &[u8]) -> bool;

/// An input's first byte chooses one.
const CHECKS: [Check; 4] = [audit_log, disk, base, agent];

pub fn prepare(cell: Cell) -> Body {
    cell.mount_own_descriptors();
    Box::new(|input| {
        let (mut input, folder) = (Step(input), tempfile::tempdir().unwrap());
        let check = input.choose(&CHECKS);
        check(folder.path(), input.0)
    })
}

/// Whatever an earlier broker has logged, the next one's refusal is listed.
fn audit_log(folder: &Path, lines: &[u8]) -> bool {
    write_private(&folder.join("blocked.0.jsonl"), &[lines, b"\n"].concat());
    let Ok(mut log) = Log::open(folder) else { return false };
    log.append(Entry { host: "new.test".into(), ..Entry::default() }).unwrap();
    let Ok(denied) = audit::denied_hosts(folder, None) else { return false };
    assert!(denied.iter().any(|it| it.host == "new.test"));

    let entries = lines.split(|&byte| byte == b'\n').flat_map(serde_json::from_slice);
    for rule in audit::suggestions(&entries.collect::<Vec<Entry>>(), &[]) {
        assert!(rule.parse::<Rule>().is_ok(), "{rule:?} is suggested, and is no rule");
    }
    denied.len() > 1
}

/// The disk gets every byte that the checkpoint has, or stays as it was.
fn disk(folder: &Path, packed: &[u8]) -> bool {
    let (path, checksum) = (folder.join("disk"), crc32fast::hash(packed).to_le_bytes());
    write_private(&folder.join("agentvm.disk"), &[packed, &checksum].concat());
    write_private(&path, b"old");
    if checkpoint::restore(folder, "disk", &path).is_err() {
        assert_eq!(fs::read(path).unwrap(), b"old");
        return false;
    }
    let (disk, mut packed) = (File::open(path).unwrap(), Step(packed));
    let (_version, [len, ..]) = (packed.take::<u32>(), packed.take::<[u64; 6]>());
    assert_eq!(disk.metadata().unwrap().len(), len);
    let mut written = BTreeMap::new();
    while let [start, len @ 1..=u64::MAX] = packed.take::<[u64; 2]>() {
        written.extend((start..start + len).map(|at| (at, packed.byte())));
    }
    for (at, byte) in written {
        let mut found = [0];
        disk.read_exact_at(&mut found, at).unwrap();
        assert_eq!(found, [byte]);
    }
    true
}

/// The first step is the base, and each other one a record in the file server's journal.
fn base(folder: &Path, input: &[u8]) -> bool {
    let mut steps = steps(input);
    let body = steps.next().unwrap_or_default().0;
    write_private(&folder.join("base"), &[[1, crc32fast::hash(body)].as_bytes(), body].concat());
    let Ok(mut base) = Base::read(folder) else { return false };
    let mut journal = tempfile::tempfile().unwrap();
    for Step(json) in steps {
        write!(journal, "\0{:08x}", crc32fast::hash(json)).unwrap();
        journal.write_all(json).unwrap();
    }
    let before = base.entries().clone();
    base.absorb(&Journal(journal)).unwrap();
    for (path, kept) in before.iter().filter(|(_, entry)| entry.offset.is_some()) {
        assert_eq!(base.get(path), Some(*kept));
    }
    base.write(folder).unwrap();
    assert_eq!(Base::read(folder).unwrap().entries(), base.entries());
    *base.entries() != before
}

/// An agent copies only what is below the home folder, and has no key's value in its environment.
fn agent(folder: &Path, text: &[u8]) -> bool {
    fs::create_dir(folder.join("agents")).unwrap();
    write_private(&folder.join("agents/own.toml"), text);
    let Ok(Agent { home, keys, env, .. }) = Agent::load("own", folder) else { return false };
    let histories = home.history.iter().map(|it| &it.path);
    for path in home.copy.iter().chain(histories).chain(home.settings.keys()) {
        assert!(Path::new(path).components().all(|it| matches!(it, Component::Normal(_))));
    }
    assert!(keys.iter().all(|key| !env.contains_key(key)));
    true
}

fn audit_seed() -> Vec<u8> {
    let line = |sequence, kind, host: &str, rule: Option<&str>| {
        let (time, host, suggestion) =
            ("2030-01-01T00:00:00.000Z".into(), host.into(), rule.map(Into::into));
        let entry =
            Entry { version: 1, sequence, time, kind, host, suggestion, ..Entry::default() };
        serde_json::to_vec(&entry).unwrap()
    };
    let lines = [
        line(1, TrafficKind::Dns, "a.test.open.test", None),
        line(2, TrafficKind::Dns, "a.test", Some("a.test")),
        line(u64::MAX, TrafficKind::Http, "a.test", Some("GET a.test:80/a")),
    ];
    lines.join(&b'\n')
}

fn base_seed() -> Vec<u8> {
    let state = serde_json::json!({"mode": 33188, "size": 1, "modified": 2});
    let entry = |name: &str, offset: Option<u64>| {
        let entry =
            serde_json::json!({"state": state, "offset": offset, "is_ignored": true, "changed": 3});
        (TreePath::from_path(name.as_ref()).unwrap(), serde_json::from_value(entry).unwrap())
    };
    let mut base = Base::default();
    base.extend([entry("a", Some(0)), entry("b", None)]);
    let record = |name: &[u8]| serde_json::to_vec(&(name, &state)).unwrap();
    script(&[
        &[&postcard::to_extend(&base, Vec::new()).unwrap()],
        &[&record(b"a")],
        &[&record(b"b/c")],
    ])
}

pub fn seeds() -> Vec<Vec<u8>> {
    // The version; the length and a stamp; a run of data, and the empty one that ends the file.
    let header = [1u64 << 20, 0, 0, 0, 0, 0];
    let disk =
        [1u32.as_bytes(), header.as_bytes(), [4090u64, 9].as_bytes(), b"new bytes", &[0; 16]];
    let agent = include_bytes!("../../../agents/claude.toml");
    let files = [audit_seed(), disk.concat(), base_seed(), agent.into()];
    (0..).zip(files).map(|(choice, bytes)| [vec![choice], bytes].concat()).collect()
}
