//! The workflows of `docs/undo.md` and `docs/review.md`. Each takes a [`Subject`], does the work
//! and returns a report. `cli` only parses the arguments and prints that report.

pub mod copies;
pub mod prune;
pub mod review;
pub mod snapshots;
mod subject;

pub use subject::{Search, Subject};
