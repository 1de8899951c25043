//! Registers the host's `binfmt_misc` handlers with the guest's kernel.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use agentvm_protocol::spec::{BinfmtHandler, BinfmtPattern};
use agentvm_sys::mount;
use anyhow::{Context, Result};
use rustix::mount::MountAttrFlags;

use crate::kernel;
use crate::paths::HOST_TREE;

const FOLDER: &str = "/proc/sys/fs/binfmt_misc";

/// A handler that the kernel refuses is only logged, since few containers need any.
pub fn register(handlers: &[BinfmtHandler]) -> Result<()> {
    if handlers.is_empty() {
        return Ok(());
    }
    // The kernel keeps its handlers for as long as this is mounted.
    let folder = mount::create("binfmt_misc", &["source=binfmt_misc"], MountAttrFlags::empty())?;
    mount::attach(folder, mount::locate(FOLDER)?)?;
    for handler in handlers {
        let registered = fs::write(format!("{FOLDER}/register"), rule(handler).as_bytes());
        if let Err(error) = registered.with_context(|| format!("register {:?}", handler.name)) {
            kernel::log_error(&error);
        }
    }
    Ok(())
}

/// The first character separates the fields. Any but a null could be part of a name or a path.
fn rule(handler: &BinfmtHandler) -> OsString {
    let escape = |bytes: &[u8]| bytes.iter().map(|it| format!("\\x{it:02x}")).collect::<String>();
    let pattern = match &handler.pattern {
        BinfmtPattern::Extension(extension) => format!("E\0\0{extension}\0"),
        BinfmtPattern::Magic { offset, bytes, mask } => {
            format!("M\0{offset}\0{}\0{}", escape(bytes), escape(mask))
        }
    };
    let root = if handler.is_fixed() { HOST_TREE } else { "" };
    let mut rule = OsString::from(format!("\0{}\0{pattern}\0{root}", handler.name));
    rule.push(&handler.interpreter);
    rule.push(format!("\0{}", handler.flags));
    rule
}
