//! `spec`: writes a sample `config.json`.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;
use rustix::process::{getegid, geteuid};

use crate::plan;

/// The arguments of `agentvm spec`.
#[derive(Debug, Args)]
pub struct Spec {
    /// The folder to write config.json in
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    bundle: PathBuf,
    /// Write one that this user can run without being root
    #[arg(long)]
    rootless: bool,
}

impl Spec {
    pub fn run(self) -> Result<()> {
        let path = self.bundle.join("config.json");
        let ids = self.rootless.then(|| (geteuid().as_raw(), getegid().as_raw()));
        let json = serde_json::to_string_pretty(&plan::sample(ids))? + "\n";
        match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                bail!("File config.json exists. Remove it first")
            }
            file => file
                .and_then(|mut file| file.write_all(json.as_bytes()))
                .with_context(|| format!("write {}", path.display())),
        }
    }
}
