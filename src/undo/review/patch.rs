//! Writes the difference between two versions of a file, as a patch that `git apply` takes.

use std::io::{self, Write};

use rustix::fs::FileType;
use similar::{DiffOp, DiffTag};

use super::binary::{object_name, quote, write_literal};
use super::blob::Blob;
use super::inert::{is_inert, write_inertly};
use super::merge::{compare, lines};
use crate::fs::TreePath;

/// `git apply` takes no patch of 1 GiB.
const MAX_LEN: u64 = 512 << 20;
const CONTEXT_LINES: usize = 3;
const LINK: u32 = 0o120_000;

/// Whether a patch is written for `git apply` or for a person to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// Every byte, for `git apply`.
    Exact,
    /// For a person: binary files are only named, and control characters are spelt out.
    Readable { has_colour: bool },
}

/// One file's part of a patch. At least one side is there, and neither is a directory.
pub struct FileDiff {
    /// Differs from `path` for a file that has been renamed.
    pub old_path: TreePath,
    pub path: TreePath,
    pub old: Option<Blob>,
    pub new: Option<Blob>,
    pub risk: Option<&'static str>,
    pub is_conflict: bool,
}

fn git_mode(blob: &Blob) -> u32 {
    match blob.state.kind() {
        FileType::Symlink => LINK,
        _ if blob.state.mode & 0o100 == 0 => 0o100_644,
        _ => 0o100_755,
    }
}

fn text_of(blob: Option<&Blob>) -> Option<Vec<&[u8]>> {
    blob.map_or(Some(Vec::new()), |blob| lines(blob.bytes()?))
}

impl FileDiff {
    /// `None` if neither side is a file or a link.
    pub fn new(path: TreePath, sides: [Option<Blob>; 2]) -> Option<Self> {
        let [old, new] = sides.map(|side| side.filter(|it| !it.state.is_directory()));
        let is_file = old.is_some() || new.is_some();
        is_file.then(|| Self {
            old_path: path.clone(),
            path,
            old,
            new,
            risk: None,
            is_conflict: false,
        })
    }

    fn has_same_content(&self) -> io::Result<bool> {
        self.old
            .as_ref()
            .zip(self.new.as_ref())
            .map_or(Ok(false), |(old, new)| old.has_same_content(new))
    }

    /// How many lines it adds and removes, unless it is not text.
    pub fn line_counts(&self) -> io::Result<Option<(usize, usize)>> {
        if self.has_same_content()? {
            return Ok(Some((0, 0)));
        }
        Ok(text_of(self.old.as_ref()).zip(text_of(self.new.as_ref())).map(|(old, new)| {
            let edits = compare(&old, &new).into_iter().filter(|edit| edit.tag() != DiffTag::Equal);
            edits.fold((0, 0), |(a, r), it| (a + it.new_range().len(), r + it.old_range().len()))
        }))
    }

    /// Returns false if the patch names the file, and cannot hold its bytes.
    pub fn write(&self, style: Style, out: &mut impl Write) -> io::Result<bool> {
        let (old, new) = (self.old.as_ref(), self.new.as_ref());
        // git has no patch that turns a link into a file, or the reverse.
        if old.zip(new).is_some_and(|(old, new)| old.state.kind() != new.state.kind()) {
            let is_whole = self.write_sides([old, None], [&self.old_path; 2], style, out)?;
            return Ok(self.write_sides([None, new], [&self.path; 2], style, out)? && is_whole);
        }
        self.write_sides([old, new], [&self.old_path, &self.path], style, out)
    }

    fn write_sides(
        &self,
        [old, new]: [Option<&Blob>; 2],
        [from, to]: [&TreePath; 2],
        style: Style,
        out: &mut impl Write,
    ) -> io::Result<bool> {
        let (a, b) = (quote("a/", from.as_bytes()), quote("b/", to.as_bytes()));
        let (modes, is_same) = (
            [old, new].map(|it| it.map(git_mode)),
            old.and(new).is_some() && self.has_same_content()?,
        );
        if is_same && from == to && modes[0] == modes[1] {
            let [old, new] = [old, new].map(|it| it.map_or(0, |it| it.state.mode & 0o777));
            let note = format!("# {b}: mode {old:o} => {new:o}\n");
            return if old == new {
                Ok(true)
            } else {
                out.write_all(note.as_bytes()).map(|()| true)
            };
        }
        let mut head = format!("diff --git {a} {b}\n");
        head += &match modes {
            [None, Some(mode)] => format!("new file mode {mode:o}\n"),
            [Some(mode), None] => format!("deleted file mode {mode:o}\n"),
            [Some(old), Some(new)] if old != new => format!("old mode {old:o}\nnew mode {new:o}\n"),
            _ => String::new(),
        };
        if from != to {
            let (from, to) = (quote("", from.as_bytes()), quote("", to.as_bytes()));
            head += if is_same { "similarity index 100%\n" } else { "" };
            head += &format!("rename from {from}\nrename to {to}\n");
        }
        let (a, b) = (old.map_or("/dev/null", |_| &a), new.map_or("/dev/null", |_| &b));
        let mut hunks = Vec::new();
        let texts = text_of(old).zip(text_of(new));
        if let Some((old, new)) = texts.as_ref().filter(|_| !is_same) {
            write_hunks(&mut hunks, old, new)?;
        }
        let names = if hunks.is_empty() { String::new() } else { format!("--- {a}\n+++ {b}\n") };
        let is_binary = texts.is_none() && !is_same;

        if let Style::Readable { has_colour } = style {
            head += &if is_binary { format!("Binary files {a} and {b} differ\n") } else { names };
            return write_readably(out, &head, &hunks, has_colour).map(|()| true);
        }
        if is_same {
            return out.write_all(head.as_bytes()).map(|()| true);
        }
        let is_usable = |blob: Option<&Blob>| {
            blob.is_none_or(|it| it.state.size <= MAX_LEN && it.reader().is_some())
        };
        if !is_usable(old) || !is_usable(new) {
            return writeln!(out, "# Binary files {a} and {b} differ").map(|()| false);
        }
        let name =
            |blob: Option<&Blob>| match blob.and_then(|it| Some((it.state.size, it.reader()?))) {
                Some((size, bytes)) => object_name(size, bytes),
                None => Ok("0".repeat(40)),
            };
        let mode = modes[0].filter(|_| modes[0] == modes[1]).map(|it| format!(" {it:o}"));
        writeln!(out, "{head}index {}..{}{}", name(old)?, name(new)?, mode.unwrap_or_default())?;
        if !is_binary && is_inert(&hunks) {
            out.write_all(names.as_bytes())?;
            return out.write_all(&hunks).map(|()| true);
        }
        writeln!(out, "GIT binary patch")?;
        for blob in [new, old] {
            let bytes = blob.and_then(Blob::reader).unwrap_or(Box::new(io::empty()));
            write_literal(out, blob.map_or(0, |it| it.state.size), bytes)?;
        }
        // Text still has to be read, and `git apply` skips what it takes for a comment.
        write_inertly(out, "# ", names.as_bytes())?;
        write_inertly(out, "# ", &hunks).map(|()| true)
    }
}

/// In git's colours.
fn write_readably(
    out: &mut impl Write,
    head: &str,
    hunks: &[u8],
    has_colour: bool,
) -> io::Result<()> {
    let head = head.as_bytes().split_inclusive(|&byte| byte == b'\n').map(|line| (line, "1"));
    let hunks = hunks.split_inclusive(|&byte| byte == b'\n').map(|line| match line[0] {
        b'+' => (line, "32"),
        b'-' => (line, "31"),
        b'@' => (line, "36"),
        _ => (line, ""),
    });
    head.chain(hunks).try_for_each(|(line, colour)| {
        if !has_colour || colour.is_empty() {
            return write_inertly(out, "", line);
        }
        let mut text = Vec::new();
        write_inertly(&mut text, &format!("\x1b[{colour}m"), line)?;
        text.pop();
        out.write_all(&[&text[..], b"\x1b[m\n"].concat())
    })
}

fn write_hunks(out: &mut impl Write, old: &[&[u8]], new: &[&[u8]]) -> io::Result<()> {
    // How many more lines the new file has than the old, before the hunk.
    let mut growth = 0;
    for hunk in similar::group_diff_ops(compare(old, new), CONTEXT_LINES) {
        let old_len: usize = hunk.iter().map(|edit| edit.old_range().len()).sum();
        let new_len: usize = hunk.iter().map(|edit| edit.new_range().len()).sum();
        let start =
            hunk.iter().map(DiffOp::old_range).find(|it| !it.is_empty()).map_or(0, |it| it.start);
        let span = |start: usize, len| format!("{},{len}", start + usize::from(len > 0));
        let new_start = start.saturating_add_signed(growth);
        writeln!(out, "@@ -{} +{} @@", span(start, old_len), span(new_start, new_len))?;
        growth += new_len.cast_signed() - old_len.cast_signed();
        for edit in hunk {
            if edit.tag() == DiffTag::Equal {
                write_lines(out, b' ', &old[edit.old_range()])?;
            } else {
                write_lines(out, b'-', old.get(edit.old_range()).unwrap_or_default())?;
                write_lines(out, b'+', new.get(edit.new_range()).unwrap_or_default())?;
            }
        }
    }
    Ok(())
}

fn write_lines(out: &mut impl Write, mark: u8, lines: &[&[u8]]) -> io::Result<()> {
    lines.iter().try_for_each(|line| {
        let end: &[u8] =
            if line.ends_with(b"\n") { b"" } else { b"\n\\ No newline at end of file\n" };
        out.write_all(&[&[mark], *line, end].concat())
    })
}
