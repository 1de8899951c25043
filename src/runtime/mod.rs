//! The OCI operations that involve a container's profile, snapshots or reviews: `create`, `start`,
//! `delete`, `checkpoint` and `restore`. The others are methods of
//! [`Container`](crate::container::Container).

mod checkpoint;
mod create;
mod start;

mod delete;
mod host_mounts;
mod init;
mod neighbours;
mod notify;
mod oom_reporter;
mod socket_plan;

mod binfmt;
mod bundle;

pub use bundle::read_spec;
pub use checkpoint::checkpoint;
pub use create::{CreateOptions, Created, create};
pub use delete::{delete, delete_after_error};
pub use notify::Notifier;
pub use start::start;
