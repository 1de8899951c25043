//! Brings a container back to a snapshot, after saving the state that it leaves.

mod at_start;
mod guest;
mod turns;

mod files_only;

mod report;

pub use guest::start_from_snapshot;
pub use report::{Conflicts, Extent, RewindOptions, Rewound, Saved};

pub(super) use at_start::rewind_at_start;
pub(super) use files_only::{rewind_mounts, rewind_stopped_mounts};
pub(super) use guest::rewind;
pub(super) use turns::{rewind_project, undo};
