//! One container's state on the host, and the OCI operations that need nothing else.
//!
//! Profiles, snapshots and review build on this module, and [`runtime`](crate::runtime) ties them
//! into `create`, `start` and `delete`.

pub mod debug;
mod exec;
mod lifecycle;

pub mod enter;

mod data;
mod store;

pub mod host_process;
mod id;
mod io;
mod limits;
mod lock;
pub mod procfs;
mod record;
mod spec;

pub use data::{ContainerData, ContainerInfo, remove_all};
pub use exec::Exec;
pub use id::Id;
pub use io::{Attached, Io};
pub use lock::{FolderLock, Locked};
pub use record::{PrivateDisk, ProcessId, ProfileState, Record, State, Status};
pub use spec::{read_json, terminal};
pub use store::{Container, NotFound, Socket, Store};
