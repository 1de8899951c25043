//! Finds the owner's files that an agent's rules name, and reads this project's part of each.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::folder::read_bounded;
use crate::launch::credentials;
use crate::launch::home_rules::{HomeRules, ProjectMark, expand, field};

pub const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_LINE_BYTES: u64 = 1 << 20;
const MAX_DEPTH: usize = 16;
/// Dotfile managers link a listed file or folder, or its entries. Deeper links are not followed.
const MAX_LINK_DEPTH: usize = 1;

/// One of the owner's files.
pub struct Source<'a> {
    /// Relative to the home folder.
    pub path: String,
    pub kind: Kind<'a>,
    real_path: PathBuf,
    metadata: Metadata,
}

/// Says which part of a file is copied, and how two versions of it are merged.
#[derive(Clone, Copy)]
pub enum Kind<'a> {
    Instructions,
    History(Option<&'a ProjectMark>),
}

/// The owner's home, as one project may see it.
pub struct OwnerHome<'a> {
    pub path: &'a Path,
    pub project: &'a str,
    /// The values of the sandbox's secrets.
    pub keys: &'a [String],
}

impl OwnerHome<'_> {
    pub fn sources<'a>(&self, rules: &'a HomeRules) -> Vec<Source<'a>> {
        let slug = self.project.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let instructions = rules.copy.iter().map(|path| (path, Kind::Instructions));
        let history = rules.history.iter().map(|it| (&it.path, Kind::History(it.project.as_ref())));
        let mut found = Vec::new();
        for (path, kind) in instructions.chain(history) {
            self.walk(expand(path, &[("project_slug", &slug)]), kind, 0, &mut found);
        }
        found
    }

    fn walk<'a>(&self, path: String, kind: Kind<'a>, depth: usize, found: &mut Vec<Source<'a>>) {
        let Some((real_path, metadata)) = self.resolve(&path, depth) else { return };
        if metadata.is_file() {
            found.push(Source { path, kind, real_path, metadata });
        } else if metadata.is_dir() && depth < MAX_DEPTH {
            let marker = match kind {
                Kind::History(Some(ProjectMark::File(name))) if depth == 0 => Some(name),
                _ => None,
            };
            for entry in fs::read_dir(real_path).into_iter().flatten().flatten() {
                let Ok(name) = entry.file_name().into_string() else { continue };
                // A repository's configuration can have a token in a remote's address.
                if name != ".git" && marker.is_none_or(|it| self.is_in(&entry.path().join(it))) {
                    self.walk(format!("{path}/{name}"), kind, depth + 1, found);
                }
            }
        }
    }

    /// `None` for what is missing, or must not be copied.
    fn resolve(&self, path: &str, depth: usize) -> Option<(PathBuf, Metadata)> {
        if credentials::is_credential(Path::new(path).file_name()?.as_ref()) {
            return None;
        }
        let path = self.path.join(path);
        let metadata = path.symlink_metadata().ok()?;
        if !metadata.is_symlink() {
            return Some((path, metadata));
        }
        let target = path.canonicalize().ok().filter(|_| depth <= MAX_LINK_DEPTH)?;
        // An agent may have made a link that is in the project, so none of those is followed.
        let folder = path.parent()?.canonicalize().ok()?;
        let next_folder = || Some(folder.join(path.read_link().ok()?).parent()?.to_owned());
        let is_suspect = folder.starts_with(self.project)
            || next_folder()?.canonicalize().ok()?.starts_with(self.project)
                && !target.starts_with(self.project);
        if is_suspect || credentials::is_credential(&target) {
            return None;
        }
        target.metadata().ok().map(|metadata| (target, metadata))
    }

    /// Whether the file holds the project's path.
    fn is_in(&self, file: &Path) -> bool {
        read_bounded(file, MAX_LINE_BYTES)
            .is_ok_and(|it| it.trim_ascii() == self.project.as_bytes())
    }

    /// `None` if no part of the file is this project's.
    pub fn read(&self, source: &Source<'_>) -> io::Result<Option<Vec<u8>>> {
        let is_ours = |line: &[u8], name: &str| {
            let line = serde_json::from_slice(line).unwrap_or_default();
            field(&line, name).is_some_and(|it| it == self.project)
        };
        if let Kind::History(Some(ProjectMark::FirstLine(name))) = source.kind {
            let mut line = Vec::new();
            let file = File::open(&source.real_path)?.take(MAX_LINE_BYTES);
            BufReader::new(file).read_until(b'\n', &mut line)?;
            if !is_ours(&line, name) {
                return Ok(None);
            }
        }
        let mut bytes = read_bounded(&source.real_path, MAX_FILE_BYTES)?;
        if let Kind::History(Some(ProjectMark::EachLine(name))) = source.kind {
            let lines = bytes.split_inclusive(|&byte| byte == b'\n');
            bytes = lines.filter(|line| is_ours(line, name)).collect::<Vec<_>>().concat();
        }
        if let Kind::History(Some(ProjectMark::AnyLine(name))) = source.kind {
            let folder = bytes.split(|&byte| byte == b'\n').find_map(|line| {
                Some(PathBuf::from(field(&serde_json::from_slice(line).ok()?, name)?.as_str()?))
            });
            if folder.is_some_and(|folder| !folder.starts_with(self.project)) {
                return Ok(None);
            }
        }
        self.mask(&mut bytes);
        Ok(Some(bytes))
    }

    pub fn mask(&self, text: &mut [u8]) {
        credentials::mask_values(text, self.keys);
        credentials::mask_keys(text);
    }
}

impl Source<'_> {
    /// Changes whenever the file does.
    pub fn stamp(&self) -> String {
        let it = &self.metadata;
        format!("{} {} {}.{}", it.ino(), it.len(), it.ctime(), it.ctime_nsec())
    }

    pub fn is_executable(&self) -> bool {
        self.metadata.mode() & 0o100 != 0
    }
}
