//! Everything that takes a container's work back, copies it or holds it for review: the features
//! of `docs/undo.md`, `docs/turns.md` and `docs/review.md`.
//!
//! A command finds a [`NamedContainer`], calls one function here, and prints the report that it
//! gets. The undo log itself is written by the file server, in [`undo_log`](crate::fs::undo_log).

pub(crate) mod commands;

mod named;
mod startup;
mod turns;

mod fork;
pub(crate) mod rewind;

mod snapshots;

mod live;
pub mod review;

pub mod store;

pub(crate) use named::{NamedContainer, Search};
pub(crate) use startup::{Startup, after_exit, has_saved_guest, is_suspended, with_work};
pub(crate) use turns::spawn_snapshotter;
