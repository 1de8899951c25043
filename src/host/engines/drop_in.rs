//! What Podman and CRI-O have in common: TOML files that override each other, with one of ours among
//! them that `setup` writes anew each time.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use toml_edit::{DocumentMut, Item};

use crate::host::{edit, toml};

/// The first line of a file that is all ours.
pub const HEADING: &str = "# From `agentvm setup`, which replaces this file. Do not edit it.\n";

/// One of an engine's files.
pub struct Layer {
    pub path: PathBuf,
    pub file: DocumentMut,
}

impl Layer {
    /// `None` if the file is missing or cannot be read. The engine reports the latter itself.
    pub fn read(path: PathBuf) -> Option<Self> {
        let text = edit::read_text(&path).ok().filter(|_| path.exists())?;
        Some(Self { file: toml::parse(&text).ok()?.into_mut(), path })
    }

    pub fn get(&self, keys: &[&str]) -> Option<&Item> {
        toml::get(self.file.as_table(), keys)
    }

    /// The keys and values of a table, which may be missing.
    pub fn entries(&self, keys: &[&str]) -> impl Iterator<Item = (&str, &Item)> + use<'_> {
        self.get(keys).and_then(Item::as_table_like).into_iter().flat_map(|table| table.iter())
    }

    #[cfg(test)]
    pub fn of(path: &str, text: &str) -> Self {
        Self { path: path.into(), file: text.parse().unwrap() }
    }
}

/// The files in a folder, in the order in which an engine reads them.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// What a file of ours registers.
#[derive(Debug, Default, PartialEq)]
pub struct Runtimes {
    /// The program of each runtime, by the runtime's name.
    pub programs: BTreeMap<String, String>,
    pub default: Option<String>,
}

impl Runtimes {
    /// Keeps what `newer` does not mention, as an edit of the file would.
    pub fn updated(mut self, newer: Self) -> Self {
        self.programs.extend(newer.programs);
        Self { default: newer.default.or(self.default), ..self }
    }
}
