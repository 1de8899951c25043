//! Files that have a version, and that are replaced whole or not at all. Small ones are JSON.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, LE, U32};

use crate::atomic_file;
use crate::jail::caller;

const MAX_LEN: u64 = 16 << 20;
const MAX_COMPACT_LEN: u64 = 1 << 30;

/// A stored value with the version of its format.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

pub fn check_version(found: u32, known: u32) -> Result<()> {
    ensure!(found == known, "the file's format is version {found}, and this agentvm reads {known}");
    Ok(())
}

/// `None` if there is no such file.
pub fn read<T: DeserializeOwned>(path: &Path, known: u32) -> Result<Option<T>> {
    let Some(json) = caller::read_trusted(path, MAX_LEN)? else { return Ok(None) };
    let parse = || {
        let Versioned::<serde_json::Value> { version, content } =
            serde_json::from_slice(&json).ok().context("the file is cut off or damaged")?;
        check_version(version, known)?;
        serde_json::from_value(content).context("the file is damaged")
    };
    parse().map(Some).with_context(|| format!("cannot use {}", path.display()))
}

pub fn write(path: &Path, version: u32, content: &impl Serialize) -> Result<()> {
    replace(path, &serde_json::to_vec(&Versioned { version, content })?)
}

/// Like [`read`], for a file that is too large for JSON: its version, a CRC-32, and postcard.
pub fn read_compact<T: DeserializeOwned>(path: &Path, known: u32) -> Result<Option<T>> {
    let Some(bytes) = caller::read_trusted(path, MAX_COMPACT_LEN)? else { return Ok(None) };
    let parse = || {
        let ([version, checksum], body) =
            <[U32<LE>; 2]>::read_from_prefix(&bytes).ok().context("the file is cut off")?;
        check_version(version.get(), known)?;
        ensure!(crc32fast::hash(body) == checksum.get(), "the file is damaged");
        postcard::from_bytes(body).context("the file is damaged")
    };
    parse().map(Some).with_context(|| format!("cannot use {}", path.display()))
}

pub fn write_compact(path: &Path, version: u32, content: &impl Serialize) -> Result<()> {
    let body = postcard::to_extend(content, Vec::new())?;
    replace(
        path,
        &[&version.to_le_bytes()[..], &crc32fast::hash(&body).to_le_bytes(), &body].concat(),
    )
}

fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    atomic_file::replace(path, &path.with_extension("new"), 0o600, |file| {
        file.write_all(bytes)?;
        file.sync_data()
    })
    .and_then(|()| atomic_file::sync_name(path))
    .with_context(|| format!("write {}", path.display()))
}
