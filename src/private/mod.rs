//! Keeps the disks of private folders between runs, and gives each to one container at a time.
//!
//! [`plan::private`](crate::plan::private) decides which disks a container has.

pub mod checkpoint;
mod claim;
mod layout;
mod store;

pub use claim::{Start, claim, copy_for_fork};
pub use layout::layout;
pub use store::{DiskStore, StoredDisk, Use};
