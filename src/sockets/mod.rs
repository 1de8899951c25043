//! The socket relay is the process that joins the guest's Unix sockets to the host's. It exists only
//! if the container has mounted a folder or a socket. `docs/sockets.md` has the design.
//!
//! Each module uses only those listed after it.

mod process;

mod serve;

mod files;

mod mounts;

mod access;

pub mod notify;

mod registry;

pub(crate) use access::{Access, ProfileRules, resolve_rules};
pub(crate) use mounts::{Mount, Shared};
pub(crate) use process::{RelayConfig, spawn};
pub(crate) use registry::Registry;
pub(crate) use serve::start_debug_log;
