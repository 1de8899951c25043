//! Reads `config.json`, or a part of a runtime spec that a command is given.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde::de::DeserializeOwned;

use crate::plan;

const MAX_JSON_LEN: u64 = 6 << 20;

/// The first size of the process's terminal, if it is to have one.
pub fn terminal(process: &oci_spec::runtime::Process) -> Option<oci_spec::runtime::Box> {
    process.terminal().unwrap_or_default().then(|| process.console_size().unwrap_or_default())
}

/// Reads from standard input if `path` is `-`. An error ends with `advice`.
pub fn read_json<T: DeserializeOwned>(path: &Path, advice: &str) -> Result<T> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let file = if path == Path::new("-") {
        agentvm_sys::fd::inherited(0).map(File::from)
    } else {
        File::open(path)
    };
    let read = file.and_then(|file| file.take(MAX_JSON_LEN + 1).read_to_end(&mut bytes));
    read.map_err(|error| anyhow!("cannot read {name}: {error}; {advice}"))?;
    ensure!(
        bytes.len() as u64 <= MAX_JSON_LEN,
        "{name} is larger than {MAX_JSON_LEN} bytes; shorten it"
    );
    plan::parse::json(&bytes)
        .map_err(|error| anyhow!("{name} is not valid: {error}; correct it ({advice})"))
}
