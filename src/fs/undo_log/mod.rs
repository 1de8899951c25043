//! The undo log, which saves files as they were before the guest changed them, and sets them back.
//!
//! The log is a series of segments, and a snapshot begins one. What a path or a byte held at a
//! snapshot is the first thing that the segments from there on say of it. A rewind therefore sets
//! files to a state rather than reversing steps, so one that is cut off can simply be run again.
//! It logs its own changes like the guest's, so later snapshots stay within reach.

mod compare;
mod rewind;
mod summary;

mod recorder;

mod git;
mod scope;

mod history;

mod log;
mod ranges;

pub use compare::{Differences, SIDES, compare};
pub use git::PackedRefs;
pub(super) use log::abandon;
pub use log::{ABANDONED_LEN, EMPTY_LEN, Log, note_copying};
pub(super) use recorder::Recorder;
pub use rewind::{Action, Rewind, RewindPlan};
pub use scope::{Reach, Scope};
pub use summary::{ChangeKind, ChangedPath, Summary, is_git_bookkeeping};
