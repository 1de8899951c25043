//! guest-init is PID 1 of the guest: it builds the container and runs its processes. It learns of
//! its container over the control channel and nowhere else, so that a booted guest can serve as the
//! template for any container.

mod additions;
mod binfmt;
mod boot;
mod cgroup;
mod clock;
mod container;
mod credentials;
mod descriptors;
mod drain;
mod early_signals;
mod files;
mod kernel;
mod kernel_log;
mod network;
mod page_cache;
mod paths;
mod process_list;
mod program;
mod rootfs;
mod services;
mod spawn;
mod supervisor;

use std::convert::Infallible;

fn main() {
    let Err(error) = run();
    // The kernel panics when we exit, which ends the VM.
    kernel::log_error(&error);
}

fn run() -> anyhow::Result<Infallible> {
    supervisor::Supervisor::new(boot::boot()?)?.run()
}
