//! Shell completions and man pages, both made from the command line's own description.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Command};
use clap_complete::Shell;

use super::output::print_lines;

/// The arguments of `agentvm completions`.
#[derive(Debug, Args)]
pub struct Completions {
    /// The shell that is to read them
    shell: Shell,
}

/// The arguments of `agentvm man-pages`.
#[derive(Debug, Args)]
pub struct ManPages {
    /// Where to write them
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

impl Completions {
    pub fn run(self, mut command: Command) -> Result<()> {
        // The generator panics if it cannot write, as when a pipe's reader has gone.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "agentvm", &mut script);
        print_lines(String::from_utf8(script)?.trim_end())
    }
}

impl ManPages {
    pub fn run(self, command: Command) -> Result<()> {
        std::fs::create_dir_all(&self.folder)
            .and_then(|()| clap_mangen::generate_to(command, &self.folder))
            .with_context(|| format!("write man pages into {}", self.folder.display()))
    }
}
