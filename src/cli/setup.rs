//! `agentvm setup`: prepares this host, or takes that back.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::Globals;
use super::report::print_rows;
use crate::host::{config, setup};
use crate::plan::BackendKind;

/// The arguments of `agentvm setup`.
#[derive(Debug, Args)]
pub struct Setup {
    /// kvm or emulator [default: the recorded one, else kvm where the hardware has it]
    #[arg(long, value_parser = backend)]
    backend: Option<BackendKind>,
    /// Use this uncompressed guest kernel
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// Build the guest kernel from this Linux 6.12 source
    #[arg(long, value_name = "TARBALL", conflicts_with = "kernel")]
    kernel_source: Option<PathBuf>,
    /// Leave the engines' configuration alone
    #[arg(long)]
    no_register: bool,
    /// Make agentvm the engines' default runtime; with the global --profile, under that profile
    #[arg(long, conflicts_with = "no_register")]
    default: bool,
    /// Take agentvm out of the engines' configuration again
    #[arg(long, conflicts_with_all = ["backend", "kernel", "kernel_source"])]
    #[arg(conflicts_with_all = ["no_register", "default"])]
    undo: bool,
    /// For an uninstaller: leave the engines alone that use another copy of agentvm
    #[arg(long, hide = true, requires = "undo")]
    only_this_copy: bool,
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

fn backend(name: &str) -> Result<BackendKind, &'static str> {
    config::parse_backend(name).ok_or("use kvm or emulator")
}

impl Setup {
    pub fn run(self, globals: &Globals) -> Result<()> {
        if self.undo {
            let choices = setup::UndoChoices {
                config: globals.config.as_deref(),
                only_this_copy: self.only_this_copy,
                is_dry_run: self.dry_run,
            };
            return print_rows(self.json, |out| setup::undo(&choices, out));
        }
        let profile = globals.profile();
        let choices = setup::Choices {
            config: globals.config.as_deref(),
            backend: self.backend,
            kernel: self.kernel.as_deref(),
            kernel_source: self.kernel_source.as_deref(),
            register: !self.no_register,
            make_default: self.default,
            profile: profile.as_deref(),
            is_dry_run: self.dry_run,
        };
        print_rows(self.json, |out| setup::run(&choices, out))
    }
}
