//! `setup`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::Globals;
use crate::host::{config, setup};
use crate::plan::BackendKind;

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
    /// Leave Docker's and Podman's configuration alone
    #[arg(long)]
    no_register: bool,
}

fn backend(name: &str) -> Result<BackendKind, &'static str> {
    config::parse_backend(name).ok_or("use kvm or emulator")
}

impl Setup {
    pub fn run(self, globals: &Globals) -> Result<()> {
        let choices = setup::Choices {
            config: globals.config.as_deref(),
            backend: self.backend,
            kernel: self.kernel.as_deref(),
            kernel_source: self.kernel_source.as_deref(),
            register: !self.no_register,
        };
        setup::run(&choices, &mut std::io::stdout())
    }
}
