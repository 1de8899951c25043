//! Classifies a path in a git folder by its name alone.

use crate::fs::path::TreePath;

/// What git uses a path in its folder for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GitFileKind {
    /// A file that is named after its contents: a loose object, part of a pack, or an LFS object.
    Object,
    /// A folder of objects, or anything else in one.
    Store,
    /// Something in `refs/`.
    Ref,
    PackedRefs,
    /// A reflog, or a list that git can make again. Any version of it is valid.
    Record,
}

/// The role of the path that has these names below a git folder.
pub fn file_kind(names: &[&[u8]]) -> Option<GitFileKind> {
    let is_hex = |name: &[u8], lengths: &[usize]| {
        lengths.contains(&name.len()) && name.iter().all(u8::is_ascii_hexdigit)
    };
    let name = *names.last()?;
    if name.ends_with(b".lock") {
        return None;
    }
    Some(match names {
        [b"objects", fan, _] if is_hex(fan, &[2]) && is_hex(name, &[38, 62]) => GitFileKind::Object,
        [b"objects", b"pack", _] if is_part_of_pack(name) => GitFileKind::Object,
        [b"objects", b"info", b"commit-graphs", _] if name.ends_with(b".graph") => {
            GitFileKind::Object
        }
        [b"lfs", b"objects", _, _, _] if is_hex(name, &[64]) => GitFileKind::Object,
        [b"objects", b"info", b"packs" | b"commit-graph"]
        | [b"objects", b"info", b"commit-graphs", b"commit-graph-chain"]
        | [b"objects", b"pack", b"multi-pack-index"]
        | [b"info", b"refs"]
        | [b"logs", ..] => GitFileKind::Record,
        [b"objects", ..] | [b"lfs", b"objects", ..] => GitFileKind::Store,
        [b"refs", ..] => GitFileKind::Ref,
        [b"packed-refs"] => GitFileKind::PackedRefs,
        _ => return None,
    })
}

fn is_part_of_pack(name: &[u8]) -> bool {
    const ENDINGS: [&str; 6] = [".pack", ".idx", ".rev", ".bitmap", ".mtimes", ".promisor"];
    let is_temporary = name.starts_with(b".") || name.starts_with(b"tmp_");
    !is_temporary && ENDINGS.iter().any(|ending| name.ends_with(ending.as_bytes()))
}

/// Whether the path would hold objects or packed refs, if it were in a git folder.
pub fn may_be_referred_to(path: &TreePath) -> bool {
    let names: Vec<_> = path.names().collect();
    (names.len().saturating_sub(5)..names.len()).any(|start| {
        matches!(file_kind(&names[start..]), Some(GitFileKind::Object | GitFileKind::PackedRefs))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn temporary_files_and_locks_are_no_objects() {
        let hash = "0123456789abcdef".repeat(4);
        for (path, expected) in [
            (format!("objects/ab/{}", &hash[..38]), Some(GitFileKind::Object)),
            (format!("objects/ab/{}", &hash[..62]), Some(GitFileKind::Object)),
            (format!("objects/pack/pack-{hash}.idx"), Some(GitFileKind::Object)),
            (format!("lfs/objects/01/23/{hash}"), Some(GitFileKind::Object)),
            (format!("objects/pack/.tmp-7-pack-{hash}.pack"), Some(GitFileKind::Store)),
            ("objects/ab/tmp_obj_x".into(), Some(GitFileKind::Store)),
            ("objects/info/alternates".into(), Some(GitFileKind::Store)),
            ("refs/heads/main.lock".into(), None),
            ("hooks/pre-commit".into(), None),
        ] {
            let names: Vec<_> = path.split('/').map(str::as_bytes).collect();
            assert_eq!(file_kind(&names), expected, "{path}");
        }
    }
}
