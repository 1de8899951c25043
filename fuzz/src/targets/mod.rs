//! One module for each target.

use crate::cell::Cell;

/// Takes one input, and returns whether the product accepted it.
pub type Body = Box<dyn FnMut(&[u8]) -> bool>;

pub struct Target {
    pub name: &'static str,
    /// Inputs that the product accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
    pub(crate) prepare: fn(Cell) -> Body,
}

mod control;
mod debug;
mod dns;
mod files;
mod git;
mod home;
mod http;
mod packets;
mod plan;
mod review;
mod rules;
mod snapshots;
mod sockets;
mod undo;
mod virtio;

macro_rules! targets {
    ($($name:ident),*) => {
        &[$(Target { name: stringify!($name), seeds: $name::seeds, prepare: $name::prepare }),*]
    };
}

pub static TARGETS: &[Target] = targets![
    control, debug, dns, files, git, home, http, packets, plan, review, rules, snapshots, sockets,
    undo, virtio
];
