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
mod holds;
mod home;
mod http;
mod packets;
mod packs;
mod plan;
mod relay;
mod review;
mod rules;
mod snapshots;
mod sockets;
mod stored;
mod undo;
mod virtio;

macro_rules! targets {
    ($($name:ident),*) => {
        &[$(Target { name: stringify!($name), seeds: $name::seeds, prepare: $name::prepare }),*]
    };
}

pub static TARGETS: &[Target] = targets![
    control, debug, dns, files, git, holds, home, http, packets, packs, plan, relay, review, rules,
    snapshots, sockets, stored, undo, virtio
];
