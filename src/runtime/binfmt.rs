//! Reads the host's `binfmt_misc` handlers, which a container under runc would share.

use std::fs;
use std::path::Path;

use agentvm_protocol::spec::BinfmtHandler;
use rustix::fs::{Access, Mode, OFlags};

use crate::plan::binfmt;

const FOLDER: &str = "/proc/sys/fs/binfmt_misc";
const BINFMTFS_MAGIC: rustix::fs::FsWord = 0x4249_4e4d;

/// The enabled handlers that a guest can use, oldest first.
pub fn host_handlers() -> Vec<BinfmtHandler> {
    let folder = Path::new(FOLDER);
    let is_enabled = || fs::read(folder.join("status")).is_ok_and(|it| it == b"enabled\n");
    if !is_mounted() || !is_enabled() {
        return Vec::new();
    }
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let read = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok().filter(|name| name != "register")?;
        binfmt::parse(name, &fs::read_to_string(entry.path()).ok()?)
    };
    let mut handlers: Vec<_> = entries.filter_map(read).filter(has_interpreter).collect();
    // The folder lists the newest first, which is also the one that the kernel tries first.
    handlers.reverse();
    handlers
}

/// Looks without setting off systemd's automount, which would make a start wait.
fn is_mounted() -> bool {
    let folder = rustix::fs::open(FOLDER, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    folder.and_then(rustix::fs::fstatfs).is_ok_and(|system| system.f_type == BINFMTFS_MAGIC)
}

/// A fixed interpreter that was registered from inside a container has no path on the host.
fn has_interpreter(handler: &BinfmtHandler) -> bool {
    let path = &handler.interpreter;
    let can_run = || rustix::fs::access(path, Access::READ_OK | Access::EXEC_OK).is_ok();
    let is_usable = !handler.is_fixed() || (path.is_absolute() && path.is_file() && can_run());
    if !is_usable {
        log::debug!("the binfmt handler {:?} is left out: the host has no {path:?}", handler.name);
    }
    is_usable
}
