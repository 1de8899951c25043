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
mod memory;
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
use std::io::{self, Write};

use agentvm_sys::kernel_identity::{self, KernelIdentity};

fn main() {
    // `agentvm doctor` needs a static program for a container, and this is the one that it has.
    if std::env::args_os().nth(1).is_some_and(|argument| argument == kernel_identity::FLAG) {
        let _ = KernelIdentity::own().and_then(|kernel| writeln!(io::stdout(), "{kernel}"));
        return;
    }
    let Err(error) = run();
    // The kernel panics when we exit, which ends the VM.
    kernel::log_error(&error);
}

fn run() -> anyhow::Result<Infallible> {
    supervisor::Supervisor::new(boot::boot()?)?.run()
}
