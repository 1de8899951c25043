//! Finds a guest's new commits, and copies their objects into the owner's repository.

use std::collections::{BTreeSet, HashSet};
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use bstr::ByteSlice;
use gix_hash::ObjectId;
use gix_object::Kind;

use super::compare::{ChangedFiles, Comparer};
use super::{Reader, Repository, check};
use crate::fs::TreePath;

const MAX_COMMITS: usize = 100_000;
const MAX_OBJECTS: usize = 2_000_000;
const MAX_BYTES: u64 = 16 << 30;
/// For a commit, a tree or a `.gitmodules`, which are read whole.
const MAX_PARSED_LEN: u64 = 8 << 20;
/// For all the trees on the way to one file.
const MAX_WAITING_LEN: usize = 64 << 20;
const MAX_SHOWN_LEN: usize = 200;

/// One of the guest's new commits, with its author and subject shortened for display.
#[derive(Clone, Debug)]
pub struct Commit {
    pub id: ObjectId,
    pub parents: Vec<ObjectId>,
    pub author: String,
    pub subject: String,
}

/// What some commits do to files.
pub struct CommittedFiles {
    /// Each path that one of them changes, even if a later one changes it back.
    pub touched: BTreeSet<TreePath>,
    /// How the newest differs from the commit that they began at.
    pub net: ChangedFiles,
}

/// Reads and copies one repository's new commits, within limits on their number and size.
pub struct Import<'a> {
    from: &'a mut Reader,
    to: &'a Repository,
    objects: usize,
    bytes: u64,
    comparer: Comparer,
}

/// A pending step in copying objects, which writes each one after those that it names.
enum Task {
    Visit(ObjectId, Kind),
    /// All that the object names has been written.
    Write(Kind, Vec<u8>),
}

impl<'a> Import<'a> {
    pub fn new(from: &'a mut Reader, to: &'a Repository) -> Self {
        Self { from, to, objects: 0, bytes: 0, comparer: Comparer::default() }
    }

    /// The commits from `tip` back to those that are not new, newest first.
    pub fn list(
        &mut self,
        tip: ObjectId,
        is_new: impl Fn(ObjectId) -> Result<bool>,
    ) -> Result<Vec<Commit>> {
        let (mut commits, mut seen, mut waiting) = (Vec::new(), HashSet::new(), vec![tip]);
        while let Some(id) = waiting.pop() {
            if !seen.insert(id) || !is_new(id)? {
                continue;
            }
            let bytes = self.read(id, Kind::Commit)?;
            let commit =
                check::commit(&bytes, self.to.hash).with_context(|| format!("commit {id}"))?;
            let shown = |text: &[u8]| text.chars().take(MAX_SHOWN_LEN).collect();
            let parents: Vec<_> = commit.parents().collect();
            self.objects += parents.len();
            ensure!(self.objects <= MAX_COMMITS, "there are over {MAX_COMMITS} new commits");
            waiting.extend(parents.iter().rev());
            let author = shown(commit.author.split_str(" <").next().unwrap_or_default());
            let subject = shown(commit.message.lines().next().unwrap_or_default());
            commits.push(Commit { id, parents, author, subject });
        }
        Ok(commits)
    }

    /// `commits` are from [`Import::list`].
    pub fn files_of(&mut self, commits: &[Commit]) -> Result<CommittedFiles> {
        let mut touched = BTreeSet::new();
        for Commit { id, parents, .. } in commits {
            let mut files = self.compare(parents.first().copied(), *id)?;
            // As in `git show`, a merge changes only what it has from none of its parents.
            for parent in parents.iter().skip(1) {
                let others = self.compare(Some(*parent), *id)?;
                files.retain(|path, _| others.contains_key(path));
            }
            touched.extend(files.into_keys());
        }
        let ids: HashSet<_> = commits.iter().map(|it| it.id).collect();
        let start = commits.iter().flat_map(|it| it.parents.first()).find(|it| !ids.contains(*it));
        let net = commits.first().map(|tip| self.compare(start.copied(), tip.id)).transpose()?;
        Ok(CommittedFiles { touched, net: net.unwrap_or_default() })
    }

    fn compare(&mut self, old: Option<ObjectId>, new: ObjectId) -> Result<ChangedFiles> {
        let hash = self.to.hash;
        let mut tree_of =
            |id| anyhow::Ok(check::commit(&self.read(id, Kind::Commit)?, hash)?.tree());
        let trees = [old.map_or(Ok(hash.empty_tree()), &mut tree_of)?, tree_of(new)?];
        let mut comparer = std::mem::take(&mut self.comparer);
        let files = comparer.compare(trees, |id| {
            let bytes = self.read(id, Kind::Tree)?;
            let tree = gix_object::TreeRef::from_bytes(&bytes, hash);
            Ok(tree.with_context(|| format!("the tree {id} is damaged"))?.into_owned())
        });
        self.comparer = comparer;
        files
    }

    /// Copies a commit and all that it leads to. An object is written only after those that it
    /// names, so an import that is cut off leaves the repository sound.
    pub fn copy(&mut self, tip: ObjectId) -> Result<()> {
        let (mut tasks, mut waiting_len) = (vec![Task::Visit(tip, Kind::Commit)], 0);
        while let Some(task) = tasks.pop() {
            let (id, kind) = match task {
                Task::Visit(id, kind) => (id, kind),
                Task::Write(kind, bytes) => {
                    waiting_len -= bytes.len();
                    self.to.write(kind, bytes.len() as u64, &mut &bytes[..])?;
                    continue;
                }
            };
            if let Some(present) = self.to.kind_of(id)? {
                ensure!(present == kind, "{id} is a {present}, and is used as a {kind}");
                continue;
            }
            self.objects += 1;
            ensure!(self.objects <= MAX_OBJECTS, "the commits have over {MAX_OBJECTS} new objects");
            if kind == Kind::Blob {
                self.copy_blob(id)?;
                continue;
            }
            let bytes = self.read(id, kind)?;
            let named = self.named_by(kind, &bytes).with_context(|| format!("{kind} {id}"))?;
            waiting_len += bytes.len();
            ensure!(waiting_len <= MAX_WAITING_LEN, "the commits' trees are too large");
            tasks.push(Task::Write(kind, bytes));
            tasks.extend(named);
        }
        Ok(())
    }

    fn named_by(&mut self, kind: Kind, bytes: &[u8]) -> Result<Vec<Task>> {
        if kind == Kind::Commit {
            let commit = check::commit(bytes, self.to.hash)?;
            let parents = commit.parents().map(|id| Task::Visit(id, Kind::Commit));
            return Ok([Task::Visit(commit.tree(), Kind::Tree)]
                .into_iter()
                .chain(parents)
                .collect());
        }
        let mut named = Vec::new();
        // A submodule's commit is in another repository.
        for entry in
            check::tree(bytes, self.to.hash)?.entries.iter().filter(|it| !it.mode.is_commit())
        {
            if check::is_gitmodules(entry.filename) {
                check::gitmodules(&self.read(entry.oid.into(), Kind::Blob)?)?;
            }
            let kind = if entry.mode.is_tree() { Kind::Tree } else { Kind::Blob };
            named.push(Task::Visit(entry.oid.into(), kind));
        }
        Ok(named)
    }

    fn copy_blob(&mut self, id: ObjectId) -> Result<()> {
        let (size, mut bytes) = match self.from.object(id)? {
            Some((Kind::Blob, bytes)) => (bytes.limit(), bytes),
            None if self.to.is_partial() => return Ok(()),
            _ => bail!("the blob {id} is missing"),
        };
        self.bytes = self.bytes.saturating_add(size);
        ensure!(
            self.bytes <= MAX_BYTES,
            "the commits have over {} GiB of new files",
            MAX_BYTES >> 30
        );
        // Bytes that end early must fail the write, or its header would have the wrong size.
        let mut exact = (&mut bytes).chain(CutOff).take(size);
        ensure!(self.to.write_blob(size, &mut exact)? == id, "the blob {id} is damaged");
        Ok(())
    }

    fn read(&mut self, id: ObjectId, kind: Kind) -> Result<Vec<u8>> {
        if kind == Kind::Tree && id.is_empty_tree() {
            return Ok(Vec::new());
        }
        // The guest need not have kept what it was given.
        if let Some(bytes) = self.to.read(id, kind)? {
            return Ok(bytes);
        }
        let found = self.from.object(id)?.filter(|(found, _)| *found == kind);
        let (_, mut stream) = found.with_context(|| format!("the {kind} {id} is missing"))?;
        ensure!(stream.limit() <= MAX_PARSED_LEN, "the {kind} {id} is too large");
        let mut bytes = Vec::new();
        self.bytes += stream.read_to_end(&mut bytes)? as u64;
        ensure!(
            self.bytes <= MAX_BYTES,
            "the commits have over {} GiB of new objects",
            MAX_BYTES >> 30
        );
        ensure!(
            gix_object::compute_hash(self.to.hash, kind, &bytes)? == id,
            "the {kind} {id} is damaged"
        );
        Ok(bytes)
    }
}

/// A reader that always fails, chained after a blob's bytes so that an early end is an error.
struct CutOff;

impl Read for CutOff {
    fn read(&mut self, _: &mut [u8]) -> std::io::Result<usize> {
        Err(std::io::ErrorKind::UnexpectedEof.into())
    }
}
