//! `diff`, `accept`, `discard` and `refresh`, over all of a container's mounts under review.

mod accept;
mod between;
mod diff;
mod settle;

mod open;

pub use accept::{AcceptOptions, Accepted, Choice, accept};
pub use between::SnapshotDiff;
pub use diff::{Diff, FileSummary};
pub use open::{Conflicts, LeftOut};
pub use settle::{discard, refresh, undo};
