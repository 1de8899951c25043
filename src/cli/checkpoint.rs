//! `checkpoint` and `restore`: save a container to a folder, and make one from it.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;

use super::create::Run;
use super::{Globals, Target};

/// The flags of both. Those that let CRIU attempt something ask for what a VM's memory holds
/// anyway.
#[derive(Debug, Args)]
struct Image {
    /// The folder of the checkpoint
    #[arg(long, value_name = "DIR", default_value = "checkpoint")]
    image_path: PathBuf,
    /// Accepted; there are no work files
    #[arg(long, value_name = "DIR")]
    work_path: Option<PathBuf>,
    /// Accepted; connections inside the container survive, and others are reset
    #[arg(long)]
    tcp_established: bool,
    #[arg(long, hide = true)]
    ext_unix_sk: bool,
    #[arg(long, hide = true)]
    shell_job: bool,
    #[arg(long, hide = true)]
    file_locks: bool,
    #[arg(long, hide = true)]
    auto_dedup: bool,
    #[arg(long, hide = true, value_parser = ["", "soft", "full", "strict", "ignore"])]
    manage_cgroups_mode: Option<String>,
    #[arg(long, hide = true)]
    empty_ns: Vec<String>,
    #[arg(long, hide = true)]
    lazy_pages: bool,
}

/// The arguments of `agentvm checkpoint`.
#[derive(Debug, Args)]
pub struct Checkpoint {
    #[command(flatten)]
    image: Image,
    /// Do not end and delete the container afterwards
    #[arg(long)]
    leave_running: bool,
    #[arg(long, hide = true)]
    tcp_skip_in_flight: bool,
    #[arg(long, hide = true)]
    link_remap: bool,
    #[arg(long, hide = true)]
    pre_dump: bool,
    #[arg(long, hide = true)]
    parent_path: Option<PathBuf>,
    #[arg(long, hide = true)]
    page_server: Option<String>,
    #[arg(long, hide = true)]
    status_fd: Option<i32>,
    #[command(flatten)]
    target: Target,
}

impl Checkpoint {
    pub fn run(self, globals: &Globals) -> Result<()> {
        refuse(&[
            ("--lazy-pages", self.image.lazy_pages),
            ("--page-server", self.page_server.is_some()),
            ("--parent-path", self.parent_path.is_some()),
            ("--pre-dump", self.pre_dump),
            ("--status-fd", self.status_fd.is_some()),
        ])?;
        crate::runtime::checkpoint(
            self.target.lock(globals)?,
            &self.image.image_path,
            self.leave_running,
        )
    }
}

/// The arguments of `agentvm restore`.
#[derive(Debug, Args)]
pub struct Restore {
    #[command(flatten)]
    image: Image,
    #[arg(long, hide = true)]
    tcp_close: bool,
    #[arg(long, hide = true)]
    lsm_profile: Option<String>,
    #[arg(long, hide = true)]
    lsm_mount_context: Option<String>,
    #[command(flatten)]
    run: Run,
}

impl Restore {
    pub fn run(self, globals: &Globals) -> Result<i32> {
        refuse(&[("--lazy-pages", self.image.lazy_pages)])?;
        self.run.run_from(globals, Some(&self.image.image_path))
    }
}

fn refuse(flags: &[(&str, bool)]) -> Result<()> {
    match flags.iter().find(|(_, is_given)| *is_given) {
        Some((flag, _)) => bail!(
            "{flag} is not supported: a checkpoint is one whole image of the VM; drop the flag"
        ),
        None => Ok(()),
    }
}
