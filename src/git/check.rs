//! Refuses the objects that `git fsck` would complain of, or that a checkout could be led astray by.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use bstr::ByteSlice;
use gix_hash::ObjectId;
use gix_object::tree::EntryKind;
use gix_object::{CommitRef, TreeRef, WriteTo};
use gix_validate::path::component;

pub(super) fn name(name: &[u8], is_link: bool) -> Result<(), component::Error> {
    let options =
        component::Options { protect_windows: false, protect_hfs: true, protect_ntfs: true };
    let mode = is_link.then_some(component::Mode::Symlink);
    // NTFS takes a backslash for a slash.
    let mut parts =
        name.split(|&byte| byte == b'\\').filter(|it| !matches!(*it, b"" | b"." | b".."));
    if let Some(error) = parts.find_map(|part| component(part.as_bstr(), mode, options).err()) {
        return Err(error);
    }
    component(name.as_bstr(), mode, component::Options { protect_ntfs: false, ..options }).map(drop)
}

pub fn commit(bytes: &[u8], hash: gix_hash::Kind) -> Result<CommitRef<'_>> {
    let commit = CommitRef::from_bytes(bytes, hash).ok().context("the commit is malformed")?;
    ensure!(!bytes.contains(&0), "the commit has a NUL in it");
    ensure!(
        [commit.author, commit.committer].iter().all(|line| is_signature(line).is_some())
            && commit.extra_headers.iter().all(|(key, _)| *key != "author"),
        "the commit's author or committer is malformed"
    );
    Ok(commit)
}

/// `NAME <EMAIL> SECONDS +HHMM`
fn is_signature(line: &[u8]) -> Option<()> {
    let (name, rest) = line.split_once_str(" <")?;
    let (email, time) = rest.split_once_str("> ")?;
    let (seconds, zone) = time.to_str().ok()?.split_once(' ')?;
    let digits = zone.strip_prefix(['+', '-'])?;
    let is_sound = [name, email].iter().all(|it| it.find_byteset("<>\n").is_none())
        && seconds.parse::<i64>().is_ok_and(|it| it >= 0 && it.to_string() == seconds)
        && digits.len() == 4
        && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_sound.then_some(())
}

pub fn tree(bytes: &[u8], hash: gix_hash::Kind) -> Result<TreeRef<'_>> {
    let mut tree = TreeRef::from_bytes(bytes, hash).ok().context("the tree is malformed")?;
    let mut names = HashSet::new();
    for entry in &mut tree.entries {
        let (is_link, text) = (entry.mode.is_link(), entry.filename);
        ensure!(
            name(text, is_link).is_ok() && names.insert(text),
            "git forbids the name {text:?} there"
        );
        ensure!(!ObjectId::from(entry.oid).is_null(), "{text:?} has no id");
        let is_file = matches!(entry.mode.kind(), EntryKind::Blob | EntryKind::BlobExecutable);
        ensure!(is_file || !is_gitmodules(text), "{text:?} is not a regular file");
        entry.mode = entry.mode.kind().into();
    }
    ensure!(tree.entries.is_sorted(), "the tree is out of order");
    let mut usual = Vec::new();
    tree.write_to(&mut usual)?;
    ensure!(usual == bytes, "the tree has a mode that git does not write");
    Ok(tree)
}

pub(super) fn is_gitmodules(text: &[u8]) -> bool {
    matches!(name(text, true), Err(component::Error::SymlinkedGitModules))
}

pub fn gitmodules(bytes: &[u8]) -> Result<()> {
    let meta = gix_config::file::Metadata::api();
    let file = gix_config::File::from_bytes_no_includes(bytes, meta, Default::default());
    let file = file.ok().context(".gitmodules is malformed")?;
    for section in file.sections_by_name("submodule").into_iter().flatten() {
        let name = section.header().subsection_name().unwrap_or_default();
        let begins =
            |key, mark: &str| section.values(key).iter().any(|it| it.starts_with_str(mark));
        let has_line_end = |url: &bstr::BString| {
            url.contains(&b'\n') || url.to_ascii_lowercase().contains_str("%0a")
        };
        ensure!(
            gix_validate::submodule::name(name).is_ok()
                && !(begins("url", "-") || begins("path", "-") || begins("update", "!"))
                && !section.values("url").iter().any(has_line_end),
            "git forbids what .gitmodules says of {name:?}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use gix_hash::Kind::Sha1;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn tree_of(entries: &[&str]) -> Vec<u8> {
        entries.iter().flat_map(|it| [it.as_bytes(), &[0], &[7; 20]].concat()).collect()
    }

    #[test]
    fn a_tree_that_fsck_would_refuse_is_refused() {
        let sound = ["100644 .gitmodules", "100755 a.b", "40000 a", "120000 b\\c", "160000 c:"];
        tree(&tree_of(&sound), Sha1).unwrap();
        for entries in [
            &["40000 .git"][..],
            &["40000 .GIT"],
            &["40000 git~1"],
            &["40000 a\\.git"],
            &["40000 .g\u{200c}it"],
            &["40000 .."],
            &["100644 a/b"],
            &["120000 .gitmodules"],
            &["040000 a"],
            &["100666 a"],
            &["100644 b", "100644 a"],
            &["100644 a", "100644 a.b", "40000 a"],
        ] {
            assert!(tree(&tree_of(entries), Sha1).is_err(), "{entries:?}");
        }
    }

    #[test]
    fn a_commit_needs_a_sound_author() {
        let is_sound = |who: &str| {
            let text = format!("tree {}\nauthor {who}\ncommitter {who}\n\nm\n", Sha1.empty_tree());
            commit(text.as_bytes(), Sha1).is_ok()
        };
        assert!(is_sound("A B <a@b> 1 -0130") && is_sound("A <> 0 +0000"));
        for who in ["A", "A<a> 1 +0000", "A <a> 01 +0000", "A <a> 1 0000", "A <a<b> 1 +0000"] {
            assert!(!is_sound(who), "{who}");
        }
    }

    #[test]
    fn a_submodule_cannot_name_an_option_a_command_or_a_place_outside() {
        gitmodules(b"[submodule \"a/b\"]\npath = a/b\nurl = ../b.git\n").unwrap();
        for text in ["\"../a\"]", "\"a\"]\nurl = -u", "\"a\"]\nupdate = !x", "\"a\"]\nurl = x%0A"] {
            assert!(gitmodules(format!("[submodule {text}\n").as_bytes()).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_tree_that_passes_has_only_names_that_stay_inside_it(
            entries in prop::collection::vec("(100644|40000|120000|0644) [./a\\\\]{0,2}(git|GIT)?", 1..3),
        ) {
            let bytes = tree_of(&entries.iter().map(String::as_str).collect::<Vec<_>>());
            for entry in tree(&bytes, Sha1).map_or(Vec::new(), |it| it.entries) {
                let name = entry.filename.to_ascii_lowercase();
                prop_assert!(!matches!(&name[..], b"" | b"." | b".." | b".git") && !name.contains(&b'/'));
            }
        }
    }
}
