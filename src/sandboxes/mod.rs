//! Finds the caller's containers on this host by name, whichever engine made them.

pub mod stopped;

mod running;

pub use running::{Sandbox, find, list, roots_in_use, surely_names};
