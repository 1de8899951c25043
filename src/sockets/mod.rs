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

pub use access::Access;
pub(crate) use access::{ProfileRules, resolve_rules};
pub use files::SocketFiles;
pub use mounts::{Mount, MountTable, Shared};
pub(crate) use process::{RelayConfig, spawn};
pub use registry::Registry;
pub use serve::serve;
pub(crate) use serve::start_debug_log;
