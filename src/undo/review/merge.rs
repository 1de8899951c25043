//! Merges two versions of a file that both come from one base.

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustix::fs::FileType;
use similar::{Algorithm, DiffOp, DiffTag};

use super::blob::Blob;

/// After this, the rest of a file counts as replaced.
const TIMEOUT: Duration = Duration::from_secs(2);
/// Comparing takes about a hundred bytes for each line.
const MAX_LINES: usize = 500_000;

/// The outcome of a three-way merge of one path.
pub enum Merge {
    /// Ours is like theirs already.
    Agreed,
    /// Only they have changed it.
    Theirs,
    Merged {
        mode: u32,
        bytes: Vec<u8>,
    },
    Conflict,
}

/// `theirs` differs from `base`.
pub fn merge(base: Option<&Blob>, ours: Option<&Blob>, theirs: Option<&Blob>) -> io::Result<Merge> {
    if Blob::is_same(ours, theirs)? {
        return Ok(Merge::Agreed);
    }
    if Blob::is_same(ours, base)? {
        return Ok(Merge::Theirs);
    }
    Ok(match (base, ours, theirs) {
        // A directory cannot take a file's place in one step, or the reverse, so a command that
        // was killed may have left neither.
        (Some(base), None, Some(theirs))
            if base.state.is_directory() != theirs.state.is_directory() =>
        {
            Merge::Theirs
        }
        (Some(base), Some(ours), Some(theirs)) => {
            merge_files([base, ours, theirs]).unwrap_or(Merge::Conflict)
        }
        _ => Merge::Conflict,
    })
}

fn merge_files(files: [&Blob; 3]) -> Option<Merge> {
    let mode = pick(files.map(|it| it.state.mode))?;
    let [base, ours, theirs] =
        files.map(|it| it.bytes().filter(|_| it.state.kind() == FileType::RegularFile));
    let all = [base?, ours?, theirs?];
    let bytes = pick(all).map(<[u8]>::to_vec).or_else(|| merge_text(all))?;
    Some(Merge::Merged { mode, bytes })
}

/// The one that differs from the base, unless both do, and in different ways.
fn pick<T: PartialEq>([base, ours, theirs]: [T; 3]) -> Option<T> {
    if ours == base { Some(theirs) } else { (theirs == base || theirs == ours).then_some(ours) }
}

/// Its lines, unless it is binary or has too many.
pub fn lines(bytes: &[u8]) -> Option<Vec<&[u8]>> {
    let is_text = !bytes.contains(&0) && memchr::memchr_iter(b'\n', bytes).count() <= MAX_LINES;
    is_text.then(|| bytes.split_inclusive(|&byte| byte == b'\n').collect())
}

pub fn compare(old: &[&[u8]], new: &[&[u8]]) -> Vec<DiffOp> {
    similar::capture_diff_slices_deadline(
        Algorithm::Myers,
        old,
        new,
        Some(Instant::now() + TIMEOUT),
    )
}

/// Some of the base's lines, and the lines that one side has in their place.
type Hunk<'a> = (Range<usize>, &'a [&'a [u8]]);

fn hunks<'a>(base: &[&[u8]], side: &'a [&'a [u8]]) -> Vec<Hunk<'a>> {
    let (mut hunks, mut old, mut new) = (Vec::new(), 0, 0);
    for run in compare(base, side)
        .chunk_by(|a, b| (a.tag() == DiffTag::Equal) == (b.tag() == DiffTag::Equal))
    {
        let old_end = old + run.iter().map(|it| it.old_range().len()).sum::<usize>();
        let new_end = new + run.iter().map(|it| it.new_range().len()).sum::<usize>();
        if run[0].tag() != DiffTag::Equal {
            hunks.push((old..old_end, &side[new..new_end]));
        }
        (old, new) = (old_end, new_end);
    }
    hunks
}

/// As in git, edits conflict if they overlap or touch, unless they are the same.
pub fn merge_text([base, ours, theirs]: [&[u8]; 3]) -> Option<Vec<u8>> {
    let (base, ours, theirs) = (lines(base)?, lines(ours)?, lines(theirs)?);
    let mut all = [hunks(&base, &ours), hunks(&base, &theirs)].concat();
    all.sort_by_key(|(range, _)| (range.start, range.end));
    all.dedup();
    if all.windows(2).any(|pair| pair[1].0.start <= pair[0].0.end) {
        return None;
    }
    let (mut merged, mut next) = (Vec::new(), 0);
    for (range, replacement) in all {
        merged.extend(base[next..range.start].iter().chain(replacement).flat_map(|it| *it));
        next = range.end;
    }
    merged.extend(base[next..].concat());
    Some(merged)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each line of the base is kept, dropped, replaced or followed by another.
    fn edited(edits: &[u8], side: u8) -> Vec<u8> {
        let line = |(at, edit): (usize, &u8)| match edit {
            0 => String::new(),
            1 => format!("new {at} by both\n"),
            2 => format!("new {at} by {side}\n"),
            3 => format!("{at}\nafter {at} by {side}\n"),
            _ => format!("{at}\n"),
        };
        edits.iter().enumerate().map(line).collect::<String>().into()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn text_merges_as_git_merges_it(
            ours in prop::collection::vec(0..24u8, 12),
            theirs in prop::collection::vec(0..24u8, 12),
        ) {
            let texts = [edited(&[9; 12], 0), edited(&ours, 1), edited(&theirs, 2)];
            let folder = tempfile::tempdir().unwrap();
            for (name, text) in ["base", "ours", "theirs"].iter().zip(&texts) {
                std::fs::write(folder.path().join(name), text).unwrap();
            }
            let mut git = Command::new("git");
            git.args(["merge-file", "-p", "ours", "base", "theirs"]).current_dir(&folder);
            let gits = git.output().unwrap();
            let expected = gits.status.success().then_some(gits.stdout);
            prop_assert_eq!(merge_text([&texts[0], &texts[1], &texts[2]]), expected);
        }
    }

    #[test]
    fn binary_files_are_not_merged() {
        assert_eq!(merge_text([b"a\n\0\nb\n", b"A\n\0\nb\n", b"a\n\0\nB\n"]), None);
    }
}
