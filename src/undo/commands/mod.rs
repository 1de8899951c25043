//! One function for each command that people run on a [`NamedContainer`](super::NamedContainer).

pub mod copies;
pub mod prune;
pub mod review;
pub mod snapshots;
