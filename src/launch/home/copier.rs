//! Brings the owner's changes into the sandbox's home, by a record of what it was last given.
//!
//! The record is in that home, so that the two are always deleted or rewound together. The guest
//! can therefore forge it, which changes only what happens to the guest's own files.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::folder::GuestFolder;
use super::settings::{self, Settings};
use super::sources::{Kind, MAX_FILE_BYTES};
use crate::undo::review::merge_text;

const VERSION: u32 = 1;
const RECORD: &str = ".agentvm/copied.json";
pub const MAX_JSON_BYTES: u64 = 16 << 20;
/// Instructions up to this size are kept a second time, as the base of a later merge.
const MAX_BASE_BYTES: u64 = 1 << 20;

/// What the sandbox was last given.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    version: u32,
    files: BTreeMap<String, Given>,
    /// The stamps of other projects' files, so that they are not read again.
    skipped: BTreeSet<String>,
    settings: BTreeMap<String, Settings>,
}

/// One version of one of the owner's files.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Given {
    stamp: String,
    len: usize,
    digest: String,
}

/// A file that the sandbox should have.
pub struct Offer<'a> {
    pub path: &'a str,
    pub kind: Kind<'a>,
    /// Changes whenever the contents do.
    pub stamp: String,
    pub is_executable: bool,
}

/// One pass over the sandbox's home. Offer it everything, and then call `finish`.
pub struct Copier {
    home: GuestFolder,
    old: Record,
    new: Record,
}

impl Copier {
    pub fn new(home: GuestFolder) -> Self {
        let bytes = home.read(RECORD, MAX_JSON_BYTES).ok().flatten().unwrap_or_default();
        let old = serde_json::from_slice(&bytes).ok().filter(|it: &Record| it.version == VERSION);
        let new = Record { version: VERSION, ..Record::default() };
        Self { home, old: old.unwrap_or_default(), new }
    }

    /// Calls `read` only if the stamp is new. It returns `None` for another project's file.
    pub fn file(
        &mut self,
        offer: Offer<'_>,
        read: impl FnOnce() -> io::Result<Option<Vec<u8>>>,
    ) -> Result<()> {
        let Offer { path, kind, stamp, is_executable } = offer;
        let old = self.old.files.get(path);
        // Until this succeeds, the sandbox has what it had.
        self.new.files.extend(old.map(|old| (path.into(), old.clone())));
        if old.is_some_and(|old| old.stamp == stamp) {
            return Ok(());
        }
        let Some(new) = (if self.old.skipped.contains(&stamp) { None } else { read()? }) else {
            self.new.skipped.insert(stamp);
            return Ok(());
        };
        let given = Given { stamp, len: new.len(), digest: digest(&new) };
        let mut is_merged = true;
        if old.is_none_or(|old| old.digest != given.digest) {
            match self.merged(path, kind, old, &new)? {
                Some(merged) => self.home.write(path, &merged, is_executable)?,
                None => {
                    self.home.write(&format!("{path}.host"), &new, is_executable)?;
                    is_merged = false;
                }
            }
            if matches!(kind, Kind::Instructions) && new.len() as u64 <= MAX_BASE_BYTES {
                self.home.write(&base_path(path), &new, false)?;
            }
        }
        self.new.files.insert(path.into(), given);
        if !is_merged {
            bail!("the sandbox changed it too; yours is beside it there, with .host appended");
        }
        Ok(())
    }

    /// `None` if the guest's changes and the owner's conflict.
    fn merged(
        &self,
        path: &str,
        kind: Kind<'_>,
        old: Option<&Given>,
        new: &[u8],
    ) -> io::Result<Option<Vec<u8>>> {
        let is_old = |bytes: &[u8]| old.is_some_and(|old| old.digest == digest(bytes));
        let guests = self.home.read(path, MAX_FILE_BYTES)?;
        let Some(guests) = guests.filter(|it| it != new && !is_old(it)) else {
            return Ok(Some(new.to_vec()));
        };
        if matches!(kind, Kind::History(_)) && path.ends_with(".jsonl") {
            return Ok(Some(append_new_lines(guests, new)));
        }
        let base = self.home.read(&base_path(path), MAX_BASE_BYTES)?.filter(|it| is_old(it));
        Ok(base.and_then(|base| merge_text([&base, &guests, new])))
    }

    /// `new` is what the file would hold if the guest never changed it.
    pub fn settings(&mut self, path: &str, new: Settings) -> Result<()> {
        let base = self.old.settings.get(path).cloned().unwrap_or_default();
        self.new.settings.insert(path.into(), base.clone());
        match self.home.read(path, MAX_JSON_BYTES)? {
            Some(_) if base == new => {}
            None if new.is_empty() => {}
            None => self.home.write(path, settings::print(path, &new)?.as_bytes(), false)?,
            Some(bytes) => {
                let mut merged = settings::parse(path, &bytes)?;
                settings::merge(&mut merged, &base, &new);
                if merged.is_empty() {
                    self.home.remove(path)?;
                } else {
                    self.home.write(path, settings::print(path, &merged)?.as_bytes(), false)?;
                }
            }
        }
        self.new.settings.insert(path.into(), new);
        Ok(())
    }

    /// Leaves the file as it is. Returns whether it has been given before.
    pub fn keep_settings(&mut self, path: &str) -> bool {
        let given = self.old.settings.get(path).cloned();
        given.map(|it| self.new.settings.insert(path.into(), it)).is_some()
    }

    /// Removes what the owner has removed, unless the guest changed it, and saves the record.
    pub fn finish(self) -> Result<()> {
        let gone = self.old.files.iter().filter(|(path, _)| !self.new.files.contains_key(*path));
        // A forged record could otherwise have us read without end.
        let mut budget = 4 * MAX_FILE_BYTES;
        for (path, old) in gone {
            let limit = (old.len as u64).min(MAX_FILE_BYTES).min(budget);
            budget -= limit;
            if matches!(self.home.read(path, limit), Ok(Some(it)) if digest(&it) == old.digest) {
                let _ = self.home.remove(path);
            }
            let _ = self.home.remove(&base_path(path));
        }
        if self.new != self.old {
            self.home.write(RECORD, &serde_json::to_vec(&self.new)?, false)?;
        }
        Ok(())
    }
}

/// Merges two logs, to which each side has only appended.
fn append_new_lines(mut log: Vec<u8>, other: &[u8]) -> Vec<u8> {
    let is_end = |byte: &u8| *byte == b'\n';
    let mut missing: BTreeSet<_> = other.split_inclusive(is_end).collect();
    if log.last().is_some_and(|it| !is_end(it)) {
        log.push(b'\n');
    }
    for line in log.split_inclusive(is_end) {
        missing.remove(line);
    }
    let added = other.split_inclusive(is_end).filter(|line| missing.contains(line));
    let added = added.collect::<Vec<_>>().concat();
    log.extend(added);
    log
}

pub fn digest(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

fn base_path(path: &str) -> String {
    format!(".agentvm/base/{}", digest(path.as_bytes()))
}
