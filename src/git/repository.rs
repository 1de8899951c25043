//! A repository of the owner's. Only new objects and branches of our own are ever written to it.

use std::fs;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bstr::ByteSlice;
use gix_hash::ObjectId;
use gix_object::tree::{Editor, EntryKind};
use gix_object::{FindExt, FindHeader, Kind, Write};
use gix_ref::Target;
use gix_ref::store::WriteReflog;
use gix_ref::transaction::{PreviousValue, RefEdit};

use super::Refs;
use super::compare::Comparer;
use crate::fs::{Owner, TreePath};

const IDENTITY: (&str, &str) = ("agentvm", "agentvm@localhost");

/// Reads one of the owner's git repositories, and adds objects and our own branches to it.
pub struct Repository {
    /// Has this working tree's `HEAD` and index.
    pub(super) git_dir: PathBuf,
    /// Has what a repository's working trees share.
    pub(super) common_dir: PathBuf,
    pub(super) config: gix_config::File,
    pub hash: gix_hash::Kind,
    pub(super) objects: gix_odb::Handle,
    owner: Owner,
}

/// A path, with the mode and the object that it is to have.
pub type TreeEdit = (TreePath, Option<(u32, ObjectId)>);

/// Whether git would take this folder for a repository's own.
pub fn is_git_dir(path: &Path) -> bool {
    let has_store = path.join("objects").is_dir() && path.join("refs").is_dir();
    path.join("HEAD").is_file() && (has_store || path.join("commondir").is_file())
}

fn read_small(path: &Path) -> std::io::Result<Vec<u8>> {
    const MAX_LEN: u64 = 1 << 20;
    let mut bytes = Vec::new();
    let file = fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    file.take(MAX_LEN).read_to_end(&mut bytes).map(|_| bytes)
}

/// To open a FIFO, which a guest may have left in a mount, would wait for ever.
fn refuse_special(path: &Path) -> Result<()> {
    let is_special = path.metadata().is_ok_and(|it| !it.is_file());
    ensure!(!is_special, "{} is not a regular file; remove it", path.display());
    Ok(())
}

/// The folder that a file such as `.git` or `commondir` names.
fn follow(file: &Path, prefix: &str) -> Option<PathBuf> {
    let text = read_small(file).ok()?;
    let path = text.strip_prefix(prefix.as_bytes())?.trim_end_with(|c| c == '\n' || c == '\r');
    file.parent()?.join(path.to_path().ok()?).canonicalize().ok()
}

impl Repository {
    /// `None` if `work_tree` is not the top of a repository's working tree.
    pub fn open(work_tree: &Path) -> Result<Option<Self>> {
        Self::find(work_tree)
            .with_context(|| format!("read the repository in {}", work_tree.display()))
    }

    fn find(work_tree: &Path) -> Result<Option<Self>> {
        let dot_git = work_tree.join(".git");
        let git_dir = if dot_git.is_file() {
            follow(&dot_git, "gitdir: ")
        } else {
            dot_git.canonicalize().ok()
        };
        let Some(git_dir) = git_dir.filter(|it| is_git_dir(it)) else { return Ok(None) };
        let common_dir = follow(&git_dir.join("commondir"), "").unwrap_or_else(|| git_dir.clone());

        let mut config = gix_config::File::default();
        for file in [common_dir.join("config"), git_dir.join("config.worktree")] {
            if file.is_file() {
                config.append(gix_config::File::from_path_no_includes(
                    file,
                    gix_config::Source::Local,
                )?)?;
            }
        }
        ensure!(
            config.string("extensions.refstorage").is_none_or(|it| it == "files"),
            "reftable is not supported; run `git refs migrate --ref-format=files` there"
        );
        ensure!(
            belongs_to(&git_dir, work_tree, &config),
            ".git leads to {}, which belongs to another working tree; run `git worktree repair` \
             there, or remove .git",
            git_dir.display()
        );
        let hash = match config.string("extensions.objectformat") {
            Some(format) if format == "sha256" => gix_hash::Kind::Sha256,
            _ => gix_hash::Kind::Sha1,
        };
        refuse_special(&common_dir.join("objects/info/alternates"))?;
        let objects = gix_odb::at(common_dir.join("objects"), hash)?;
        let status = fs::metadata(&common_dir)?;
        let owner = Owner { uid: status.uid(), gid: status.gid() };
        Ok(Some(Self { git_dir, common_dir, config, hash, objects, owner }))
    }

    pub fn git_dir(&self) -> &Path {
        &self.git_dir
    }

    pub fn common_dir(&self) -> &Path {
        &self.common_dir
    }

    fn ref_store(&self) -> gix_ref::file::Store {
        let (git_dir, common_dir) = (self.git_dir.clone(), self.common_dir.clone());
        let mut store = match git_dir == common_dir {
            true => gix_ref::file::Store::at(git_dir, self.hash),
            false => gix_ref::file::Store::for_linked_worktree(git_dir, common_dir, self.hash),
        };
        store.write_reflog = WriteReflog::Always;
        store
    }

    pub fn refs(&self) -> Result<Refs> {
        Refs::read(&self.ref_store())
            .with_context(|| format!("read the refs in {}", self.git_dir.display()))
    }

    /// The paths in the index, each with whether it is a submodule.
    pub fn tracked(&self) -> Result<Vec<(TreePath, bool)>> {
        let path = self.git_dir.join("index");
        refuse_special(&path)?;
        let index = gix_index::File::at_or_default(&path, self.hash, true, Default::default());
        let index = index.with_context(|| format!("read {}", path.display()))?;
        let entries = index.entries().iter().filter_map(|entry| {
            Some((entry.path(&index).to_vec().try_into().ok()?, entry.mode.is_submodule()))
        });
        Ok(entries.collect())
    }

    /// The global settings of the repository's owner, which most people keep their name in. A file
    /// that cannot be read has none.
    pub(super) fn global_config(&self) -> Vec<gix_config::File> {
        let Some(home) = self.owners_home() else { return Vec::new() };
        let read = |path: &Path| Ok(read_small(path)?.to_str()?.parse()?);
        let files = [".config/git/config", ".gitconfig"].map(|name| home.join(name));
        files.iter().filter(|it| it.is_file()).flat_map(|it| self.as_owner(|| read(it))).collect()
    }

    fn owners_home(&self) -> Option<PathBuf> {
        let account = nix::unistd::User::from_uid(self.owner.uid.into()).ok().flatten();
        let own_home = std::env::home_dir().filter(|_| self.owner.uid == Owner::of_process().uid);
        own_home.or(account.map(|it| it.dir))
    }

    /// The owner's ignore rules for all repositories, from `core.excludesFile` or git's default.
    pub fn global_ignore(&self) -> Vec<u8> {
        let (home, global) = (self.owners_home().unwrap_or_default(), self.global_config());
        let mut configs = global.iter().chain([&self.config]).rev();
        let named = configs.find_map(|it| Some(it.string("core.excludesfile")?.to_string()));
        let name = named.as_deref().unwrap_or("~/.config/git/ignore");
        let path = name.strip_prefix("~/").map_or_else(|| name.into(), |it| home.join(it));
        let read = || Ok(if path.is_file() { read_small(&path)? } else { Vec::new() });
        self.as_owner(read).unwrap_or_default()
    }

    /// The ignore rules that are in no `.gitignore`.
    pub fn exclude(&self) -> Vec<u8> {
        read_small(&self.common_dir.join("info/exclude")).unwrap_or_default()
    }

    pub fn kind_of(&self, id: ObjectId) -> Result<Option<Kind>> {
        Ok(self.objects.try_header(&id)?.map(|header| header.kind))
    }

    /// The bytes of a commit or a tree, if this repository has it.
    pub(super) fn read(&self, id: ObjectId, kind: Kind) -> Result<Option<Vec<u8>>> {
        if kind == Kind::Blob || self.kind_of(id)? != Some(kind) {
            return Ok(None);
        }
        Ok(Some(self.objects.find(&id, &mut Vec::new())?.data.to_vec()))
    }

    /// Whether it fetches objects that it lacks when it needs them.
    pub(super) fn is_partial(&self) -> bool {
        let mut remotes = self.config.sections_by_name("remote").into_iter().flatten();
        remotes.any(|it| it.contains_value_name("promisor"))
            || self.config.string("extensions.partialclone").is_some()
    }

    pub fn is_checked_out(&self, branch: &str) -> bool {
        let others =
            fs::read_dir(self.common_dir.join("worktrees")).into_iter().flatten().flatten();
        let mut git_dirs = others.map(|it| it.path()).chain([self.common_dir.clone()]);
        git_dirs.any(|git_dir| {
            ["HEAD", "rebase-merge/head-name", "rebase-apply/head-name"].iter().any(|file| {
                let text = fs::read_to_string(git_dir.join(file)).unwrap_or_default();
                text.trim().trim_start_matches("ref: ") == branch
            })
        })
    }

    /// New files must belong to the repository's owner, also when root makes them.
    fn as_owner<T>(&self, write: impl FnOnce() -> Result<T>) -> Result<T> {
        self.owner.create(Owner::of_process(), || Ok(write()))?
    }

    pub fn write(&self, kind: Kind, size: u64, bytes: &mut dyn Read) -> Result<ObjectId> {
        let store = gix_odb::loose::Store::at(self.common_dir.join("objects"), self.hash);
        let written = self.as_owner(|| Ok(store.write_stream(kind, size, bytes)?));
        written.with_context(|| format!("add an object to {}", self.common_dir.display()))
    }

    pub fn write_blob(&self, size: u64, bytes: &mut dyn Read) -> Result<ObjectId> {
        self.write(Kind::Blob, size, bytes)
    }

    /// Moves, makes or removes a branch, unless someone else has just moved it from `old`.
    pub fn set_branch(
        &self,
        name: &str,
        old: Option<ObjectId>,
        new: Option<ObjectId>,
    ) -> Result<()> {
        // The objects must be on the disk before a ref leads to them.
        rustix::fs::syncfs(fs::File::open(&self.common_dir)?)?;
        let expected = old.map_or(PreviousValue::MustNotExist, |id| {
            PreviousValue::MustExistAndMatch(Target::Object(id))
        });
        let edit = match new {
            Some(id) => RefEdit::update(name.try_into()?, id, expected, "agentvm accept"),
            None => RefEdit::delete(name.try_into()?, expected),
        };
        let (store, time) = (self.ref_store(), now());
        let (name_of_ours, email) = (IDENTITY.0.into(), IDENTITY.1.into());
        let author = gix_actor::SignatureRef { name: name_of_ours, email, time: &time };
        let written = self.as_owner(|| {
            let prepared =
                store.transaction().prepare([edit], Default::default(), Default::default())?;
            Ok(prepared.commit(author).map(drop)?)
        });
        written.with_context(|| format!("write {name} in {}", self.common_dir.display()))?;
        Ok(rustix::fs::syncfs(fs::File::open(&self.common_dir)?)?)
    }

    fn tree_of(&self, commit: Option<ObjectId>) -> Result<ObjectId> {
        let Some(commit) = commit else { return Ok(self.hash.empty_tree()) };
        Ok(self.objects.find_commit(&commit, &mut Vec::new())?.tree())
    }

    fn tree(&self, id: ObjectId) -> Result<gix_object::Tree> {
        if id.is_empty_tree() {
            return Ok(gix_object::Tree::empty());
        }
        Ok(self.objects.find_tree(&id, &mut Vec::new())?.into_owned())
    }

    /// The files and links that `new` has otherwise than `old`, or that only one of them has.
    pub fn changed_paths(
        &self,
        old: Option<ObjectId>,
        new: Option<ObjectId>,
    ) -> Result<Vec<TreePath>> {
        let trees = [self.tree_of(old)?, self.tree_of(new)?];
        Ok(Comparer::default().compare(trees, |id| self.tree(id))?.into_keys().collect())
    }

    /// Adds a commit with these edits on top of `parent`. `None` if they change nothing.
    pub fn commit(
        &self,
        parent: Option<ObjectId>,
        edits: &[TreeEdit],
        message: &str,
    ) -> Result<Option<ObjectId>> {
        let old = self.tree_of(parent)?;
        let mut editor = Editor::new(self.tree(old)?, &self.objects, self.hash);
        for (path, _) in edits.iter().filter(|(_, new)| new.is_none()) {
            editor.remove_if_leaf(path.names().map(ByteSlice::as_bstr))?;
        }
        for (path, (mode, id)) in edits.iter().filter_map(|(path, new)| Some((path, (*new)?))) {
            let kind = match mode {
                _ if mode & libc::S_IFMT == libc::S_IFLNK => EntryKind::Link,
                _ if mode & 0o100 != 0 => EntryKind::BlobExecutable,
                _ => EntryKind::Blob,
            };
            editor.upsert(path.names().map(ByteSlice::as_bstr), kind, id)?;
        }
        let tree = editor.write(|tree| {
            let mut bytes = Vec::new();
            gix_object::WriteTo::write_to(tree, &mut bytes)?;
            super::check::tree(&bytes, self.hash)?;
            self.write(Kind::Tree, bytes.len() as u64, &mut &bytes[..])
        })?;
        if tree == old {
            return Ok(None);
        }
        let who = format!("{} <{}> {}", IDENTITY.0, IDENTITY.1, now());
        let parent = parent.map(|id| format!("parent {id}\n")).unwrap_or_default();
        let text = format!("tree {tree}\n{parent}author {who}\ncommitter {who}\n\n{message}\n");
        self.write(Kind::Commit, text.len() as u64, &mut text.as_bytes()).map(Some)
    }

    /// This repository's folder of objects, and those that it borrows from.
    pub(super) fn object_dirs(&self) -> Result<Vec<PathBuf>> {
        let own = self.common_dir.join("objects");
        let borrowed = gix_odb::alternate::resolve(own.clone(), &self.common_dir)?;
        Ok([own].into_iter().chain(borrowed).collect())
    }

    /// A file that each working tree has of its own, or else one that they share.
    pub(super) fn open_file(&self, name: &str) -> Result<Option<fs::File>> {
        let is_shared = matches!(name, "shallow" | "info/exclude" | "info/attributes");
        match fs::File::open(if is_shared { &self.common_dir } else { &self.git_dir }.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => Ok(Some(
                opened.with_context(|| format!("open {name} in {}", self.git_dir.display()))?,
            )),
        }
    }
}

/// A `.git` that leads to some other repository would hand that to the guest, and a guest with a
/// directly written mount could have left it.
fn belongs_to(git_dir: &Path, work_tree: &Path, config: &gix_config::File) -> bool {
    let Ok(work_tree) = work_tree.canonicalize() else { return false };
    let named = config
        .string("core.worktree")
        .and_then(|it| git_dir.join(it.to_path().ok()?).canonicalize().ok());
    if git_dir.starts_with(&work_tree) {
        true
    } else if git_dir.join("commondir").exists() {
        // The working tree that it names has gone if this one has been moved.
        follow(&git_dir.join("gitdir"), "").is_none_or(|it| it.parent() == Some(&work_tree))
    } else {
        named.map_or(!git_dir.ends_with(".git"), |named| named == work_tree)
    }
}

fn now() -> String {
    format!("{} +0000", agentvm_protocol::wall_clock().as_secs())
}
