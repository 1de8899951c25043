//! Takes a container's snapshots, and reaches its files as the undo log knows them.

mod compare;
mod save;

mod files;
mod mounts;

pub use compare::{Comparison, compare};
pub use files::{Files, power_cut_warning};
pub use mounts::{check_mounts, mounts_of};
pub use save::{SUSPENDED, note_base, open_for_adding, remove, save_guest, suspend, take};
