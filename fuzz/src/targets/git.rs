//! The objects, packed refs and index of a guest's repository, and the file server's journal of what
//! it has copied.

use std::fs;
use std::io::Write;

use agentvm::fs::undo_log::PackedRefs;
use agentvm::fs::{CopyRecord, Journal};
use agentvm::git::{ObjectId, check};

use super::{Body, packs};
use crate::cell::Cell;

const ID: &str = "4b825dc642cb6eb9a060e54bf8d69288fbee4904";

pub fn prepare(cell: Cell) -> Body {
    cell.mount_own_descriptors();
    let repository = packs::new_repository("/project".as_ref());
    let hash = ID.parse::<ObjectId>().unwrap().kind();
    Box::new(move |input| match input.split_first().map(|(kind, bytes)| (kind % 6, bytes)) {
        Some((0, bytes)) => {
            check::commit(bytes, hash).map(|it| (it.tree(), it.parents().count())).is_ok()
        }
        Some((1, bytes)) => check::tree(bytes, hash).is_ok_and(|tree| {
            for name in tree.entries.iter().map(|it| it.filename.to_ascii_lowercase()) {
                assert!(
                    !matches!(&name[..], b"" | b"." | b".." | b".git") && !name.contains(&b'/')
                );
            }
            true
        }),
        Some((2, bytes)) => check::gitmodules(bytes).is_ok(),
        Some((4, bytes)) => PackedRefs::parse(bytes)
            .inspect(|refs| assert_eq!(PackedRefs::parse(&refs.to_bytes()).as_ref(), Some(refs)))
            .is_some(),
        Some((5, bytes)) => {
            fs::write(repository.git_dir().join("index"), bytes).unwrap();
            repository.tracked().is_ok_and(|paths| {
                assert!(paths.iter().all(|(path, _)| path.as_path().is_relative()));
                !paths.is_empty()
            })
        }
        Some((_, json)) => {
            let mut file = tempfile::tempfile().unwrap();
            write!(file, "\0{:08x}", crc32fast::hash(json))
                .and_then(|()| file.write_all(json))
                .unwrap();
            Journal(file).read(0, |_: CopyRecord| ()).unwrap() > 0
        }
        None => false,
    })
}

pub fn seeds() -> Vec<Vec<u8>> {
    let who = "A <a@b.test> 1 +0100";
    let commit =
        format!("\0tree {ID}\nparent {ID}\nauthor {who}\ncommitter {who}\ngpgsig a\n b\n\nc\n");
    let tree = format!("\x01100644 .gitmodules\0{0}40000 git\0{0}", "i".repeat(20));
    let modules = "\x02[submodule \"a\"]\n\tpath = a\n\turl = ../a.git\n";
    let record = "\x03[[97,47,98],{\"mode\":33188,\"size\":1,\"modified\":2}]";
    let refs = format!("\x04# pack-refs with: peeled\n{ID} refs/tags/a\n^{ID}\n");
    let texts = [&commit, &tree, modules, record, &refs].map(|text| text.as_bytes().to_vec());
    texts.into_iter().chain([index(2, b"a/b\0\0\0\0\0\0\0"), index(4, b"\0a/b\0")]).collect()
}

/// An index with one file, whose name is spelled as that version has it, and a cache of trees.
fn index(version: u32, name: &[u8]) -> Vec<u8> {
    let numbers = [version, 1, 0, 0, 0, 0, 0, 0, 0o100_644, 0, 0, 0].map(u32::to_be_bytes);
    let cache = b"TREE\0\0\0\x06\0-1 0\n";
    [b"\x05DIRC", numbers.as_flattened(), &[7; 20], &[0, 3], name, cache, &[0; 20]].concat()
}
