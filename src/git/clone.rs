//! Writes the `.git` folder of the guest's own repository.
//!
//! It gets copies of all objects, so nothing that the owner prunes can go missing there. The guest
//! may have had the folder already, so no link in it is followed.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, Mode};
use rustix::io::Errno;

use super::{DOT_GIT, Refs, Repository, config};
use crate::fs::copy::{copy_bytes, create_file, give, open_directory};
use crate::fs::{FileStatus, TreePath, timestamps};
use crate::parallel;

/// Where the owner's branches go once the guest has moved its own.
const HOST_BRANCHES: &str = "refs/remotes/host/";
const UNFINISHED: &[u8] = b"tmp_agentvm";
/// The owner's `git gc` can move objects while they are copied. It does so once or twice.
const MAX_ROUNDS: usize = 10;

/// Fills the guest's `.git` folder with objects and refs from the owner's repository.
pub struct GuestDir<'a> {
    original: &'a Repository,
    target: Target,
}

/// The folder that is written.
struct Target {
    directory: File,
    /// Those of the owner's `.git`, so that whoever could write that can write this.
    owner: (u32, u32),
    mode: u32,
}

impl<'a> GuestDir<'a> {
    /// Opens the `.git` in the guest's working tree, and makes it if it is missing.
    pub fn open(original: &'a Repository, work_tree: impl AsFd) -> Result<Self> {
        let status = FileStatus::of(File::open(&original.common_dir)?)?;
        let (owner, mode) = (status.owner(), status.mode() & 0o777);
        let directory =
            make_directory(work_tree, DOT_GIT, owner, mode).context("make the guest's .git")?;
        Ok(Self { original, target: Target { directory, owner, mode } })
    }

    /// Gives it the owner's objects, refs and index. Returns the refs.
    pub fn check_out(&self) -> Result<Refs> {
        // In this order, no ref and no entry of the index can name an object that was not copied.
        let mut refs = self.original.refs()?;
        refs.0.remove(Refs::STASH);
        self.copy_index()?;
        self.copy_objects()?;
        for name in ["shallow", "info/exclude", "info/attributes", "info/sparse-checkout"] {
            self.copy(name)?;
        }
        if FileStatus::of_entry(&self.target.directory, b"config").is_err() {
            self.target.write(
                "config",
                &config::for_guest(&self.original.global_config(), &self.original.config),
            )?;
        }
        self.write_refs(&refs).map(|()| refs)
    }

    /// Gives it the owner's objects, and the owner's branches as those of a remote named `host`.
    pub fn fetch(&self) -> Result<()> {
        let refs = self.original.refs()?;
        self.copy_objects()?;
        for (name, id) in refs.tips() {
            if let Some(branch) = name.strip_prefix(Refs::BRANCHES) {
                self.target
                    .write(&format!("{HOST_BRANCHES}{branch}"), format!("{id}\n").as_bytes())?;
            }
        }
        Ok(())
    }

    fn write_refs(&self, refs: &Refs) -> Result<()> {
        let (loose, packed): (Vec<_>, Vec<_>) =
            refs.0.iter().partition(|(name, _)| *name == Refs::HEAD || refs.follow(name).is_some());
        let lines: String = packed.iter().map(|(name, id)| format!("{id} {name}\n")).collect();
        self.target.write("packed-refs", lines.as_bytes())?;
        if let Some(old) =
            path("refs")?.find(&self.target.directory)?.filter(|it| it.is_directory())
        {
            for name in old.children()? {
                let child = old.proc_path().join(std::ffi::OsString::from_vec(name));
                crate::removal::remove_all(&child)?;
            }
        }
        for name in ["refs/heads", "refs/tags", "hooks"] {
            self.target.subdirectory(&path(name)?)?;
        }
        loose
            .iter()
            .try_for_each(|(name, text)| self.target.write(name, format!("{text}\n").as_bytes()))
    }

    fn copy_index(&self) -> Result<()> {
        let _ = rustix::fs::unlinkat(&self.target.directory, "index", AtFlags::empty());
        self.copy("index")?;
        names_in(&self.original.git_dir)?
            .iter()
            .filter(|it| it.starts_with("sharedindex."))
            .try_for_each(|it| self.copy(it))
    }

    pub fn copy_objects(&self) -> Result<()> {
        let target = &self.target;
        self.target.subdirectory(&path("objects/pack")?)?;
        for objects in self.original.object_dirs()? {
            let mut folders = names_in(&objects)?;
            folders.retain(|name| name.len() == 2 && u8::from_str_radix(name, 16).is_ok());
            // An object that is no longer loose is in a pack by now, and may be let loose again.
            let copy_all = || -> Result<_> {
                let packs = names_in(&objects.join("pack"))?;
                parallel::try_map(&folders, |folder| target.copy_folder(&objects, folder))?;
                target.copy_folder(&objects, "pack")?;
                Ok(packs == names_in(&objects.join("pack"))?)
            };
            let mut rounds = std::iter::repeat_with(copy_all).take(MAX_ROUNDS);
            let Some(done) = rounds.find(|it| !matches!(it, Ok(false))) else {
                bail!("git keeps repacking {}; try again when it has finished", objects.display());
            };
            done.with_context(|| format!("copy {}", objects.display()))?;
        }
        Ok(())
    }

    /// Keeps the time of modification, by which git knows which entries of an index it can trust.
    fn copy(&self, name: &str) -> Result<()> {
        let Some(original) = self.original.open_file(name)? else { return Ok(()) };
        let times = timestamps(FileStatus::of(&original)?.modified());
        self.target.put(name, |file| {
            copy_bytes(&original, file).and_then(|_| Ok(rustix::fs::futimens(file, &times)?))
        })
    }
}

impl Target {
    /// Copies the loose objects or the packs that the guest lacks.
    fn copy_folder(&self, objects: &Path, folder: &str) -> Result<()> {
        let Ok(from) = File::open(objects.join(folder)) else { return Ok(()) };
        let to = self.subdirectory(&path(&format!("objects/{folder}"))?)?;
        let is_object = |name: &str| match name.split_once('.') {
            Some((_, kind)) => ["pack", "idx", "promisor", "mtimes"].contains(&kind),
            None => name.bytes().all(|byte| byte.is_ascii_hexdigit()),
        };
        let mut names = names_in(&objects.join(folder))?;
        // A power cut may have left a copy short.
        let size =
            |folder, name: &str| FileStatus::of_entry(folder, name.as_bytes()).map(|it| it.size());
        names.retain(|name| {
            is_object(name)
                && !size(&to, name).is_ok_and(|it| {
                    it > 0 && size(&from, name).is_ok_and(|own| folder != "pack" || it >= own)
                })
        });
        // git uses a pack from when its index is there.
        names.sort_by_key(|name| name.ends_with(".idx"));
        for name in names {
            let flags = rustix::fs::OFlags::CLOEXEC
                | rustix::fs::OFlags::NOFOLLOW
                | rustix::fs::OFlags::NONBLOCK;
            let mut original = match rustix::fs::openat(&from, &name, flags, Mode::empty()) {
                Err(Errno::NOENT | Errno::LOOP) => continue,
                opened => File::from(opened?),
            };
            let fill = |mut file: &File| std::io::copy(&mut original, &mut file).map(drop);
            self.replace(&to, name.as_bytes(), self.mode & 0o444, fill)?;
        }
        Ok(())
    }

    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.put(name, |mut file| file.write_all(bytes))
    }

    fn put(&self, name: &str, fill: impl FnOnce(&File) -> std::io::Result<()>) -> Result<()> {
        let put = || {
            let whole = path(name)?;
            let (parent, name) = whole.split().context("the name is empty")?;
            self.replace(&self.subdirectory(&parent)?, name, self.mode & 0o666, |file| {
                fill(file).and_then(|()| file.sync_data())
            })
        };
        put().with_context(|| format!("write .git/{name} for the guest"))
    }

    fn replace(
        &self,
        directory: &File,
        name: &[u8],
        mode: u32,
        fill: impl FnOnce(&File) -> std::io::Result<()>,
    ) -> Result<()> {
        let file = create_file(directory, UNFINISHED).or_else(|_| {
            rustix::fs::unlinkat(directory, UNFINISHED, AtFlags::empty())?;
            create_file(directory, UNFINISHED)
        })?;
        fill(&file)?;
        give(&file, b"", self.owner);
        rustix::fs::fchmod(&file, Mode::from_raw_mode(mode))?;
        Ok(rustix::fs::renameat(directory, UNFINISHED, directory, name)?)
    }

    fn subdirectory(&self, path: &TreePath) -> Result<File> {
        let step = |parent: File, name| make_directory(parent, name, self.owner, self.mode);
        Ok(path.names().try_fold(self.directory.try_clone()?, step)?)
    }
}

fn path(text: &str) -> Result<TreePath> {
    Ok(text.as_bytes().to_vec().try_into()?)
}

fn make_directory(
    parent: impl AsFd,
    name: &[u8],
    owner: (u32, u32),
    mode: u32,
) -> rustix::io::Result<File> {
    let is_new = match rustix::fs::mkdirat(&parent, name, Mode::RWXU) {
        Err(Errno::EXIST) => false,
        made => made.map(|()| true)?,
    };
    let directory = open_directory(parent, name)?;
    if is_new {
        give(&directory, b"", owner);
        rustix::fs::fchmod(&directory, Mode::from_raw_mode(mode))?;
    }
    Ok(directory)
}

/// In order. A folder that has gone has none.
fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("list {}", folder.display()))?,
    };
    let mut names: Vec<_> =
        entries.filter_map(|it| it.ok()?.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names)
}
