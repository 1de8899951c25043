//! A guest's file and its name, as review shows them, merges them, and takes ignore rules from them.

use std::fs::{self, File};

use agentvm::fs::TreePath;
use agentvm::undo::review::patch::{FileDiff, Style};
use agentvm::undo::review::{Blob, IgnoreRules, merge_text};

use super::Body;
use crate::cell::Cell;

const SEPARATOR: u8 = 0xff;
const ESCAPE: u8 = 0x1b;

pub fn prepare(cell: Cell) -> Body {
    cell.mount_own_descriptors();
    let folder = tempfile::tempdir().unwrap();
    Box::new(move |input| {
        let parts: Vec<_> = input.splitn(4, |&byte| byte == SEPARATOR).collect();
        let [name, base, owners, guests] = parts[..] else { return false };
        let Ok(path) = TreePath::try_from(name.to_vec()) else { return false };
        let blob = |bytes| {
            fs::write(folder.path().join("file"), bytes).unwrap();
            let file = TreePath::try_from(b"file".to_vec()).unwrap();
            Blob::read(File::open(folder.path()).unwrap(), &file).unwrap()
        };
        check_patch(&FileDiff::new(path.clone(), [blob(base), blob(guests)]).unwrap());
        assert!(merge_text([base, base, guests]).is_none_or(|merged| merged == guests));
        assert_eq!(merge_text([base, owners, guests]), merge_text([base, guests, owners]));
        let mut rules = IgnoreRules::default();
        rules.add_gitignore(&TreePath::default(), guests);
        rules.matches(&path, false);
        true
    })
}

fn check_patch(diff: &FileDiff) {
    for style in [Style::Exact, Style::Readable { has_colour: false }] {
        let mut patch = Vec::new();
        assert!(diff.write(style, &mut patch).unwrap());
        assert!(!patch.contains(&ESCAPE));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    vec![
        b"src/a.log\xffa\nb\nc\n\xffA\nb\nc\n\xffa\nb\n**/[a-c]*.log\n!b".into(),
        b"a\x1b\"b\xff\0\x01\xff\xff\x1b[K\r\n".into(),
    ]
}
