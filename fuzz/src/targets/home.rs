//! The files in a sandbox's home that `launch` reads back: settings, history and its own record.

use std::fs;
use std::path::Path;

use agentvm::launch::agent::Agent;
use agentvm::launch::home::{self, HomeOptions};

use super::Body;
use crate::cell::Cell;

/// Each with what the owner has in it, which is also its seed.
const FILES: [(&str, &str); 6] = [
    (".claude/settings.json", r#"{"model": "a", "permissions": {"deny": ["b"]}}"#),
    (".claude.json", r#"{"theme": "dark", "projects": {"/project": {}}}"#),
    (".claude/history.jsonl", "{\"display\": \"a\", \"project\": \"/project\"}\n"),
    (".claude/CLAUDE.md", "a\nb\n"),
    (".codex/config.toml", "model = \"a\"\n[tui]\nb = [1]\n"),
    (".agentvm/copied.json", r#"{"files": {}, "settings": {".claude.json": {"theme": 1}}}"#),
];

pub fn prepare(cell: Cell) -> Body {
    cell.mount_own_descriptors();
    let owner = tempfile::tempdir().unwrap();
    FILES.iter().for_each(|(name, text)| write(&owner.path().join(name), text.as_bytes()));
    let agents = ["claude", "codex"].map(|name| Agent::load(name, owner.path()).unwrap());
    Box::new(move |input| {
        let Some((&choice, bytes)) = input.split_first() else { return false };
        let (name, _) = FILES[usize::from(choice) % FILES.len()];
        let sandbox = tempfile::tempdir().unwrap();
        write(&sandbox.path().join(name), bytes);
        let options = HomeOptions {
            owner_home: owner.path(),
            sandbox_home: sandbox.path(),
            project: Path::new("/project"),
            placeholders: &[],
            keys: &[],
        };
        home::prepare(&agents[usize::from(name.starts_with(".codex"))], &options).unwrap();
        for (name, text) in FILES {
            assert_eq!(fs::read_to_string(owner.path().join(name)).unwrap(), text);
        }
        true
    })
}

fn write(path: &Path, bytes: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
}

pub fn seeds() -> Vec<Vec<u8>> {
    (0..).zip(FILES).map(|(choice, (_, text))| [&[choice], text.as_bytes()].concat()).collect()
}
