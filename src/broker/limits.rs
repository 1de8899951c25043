//! Bounds what a guest can make the broker hold. `docs/network.md` lists the limits.

use std::cell::Cell;
use std::ops::Deref;
use std::rc::Rc;

/// For the broker's own sockets, and for accepting a connection only to refuse it.
const SPARE_DESCRIPTORS: usize = 64;

/// The most sockets and buffered bytes that a guest may have in the broker.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// TCP and Unix connections.
    pub connections: usize,
    /// TCP listeners and bound UDP ports.
    pub claims: usize,
    /// Ports that the guest only sends UDP or pings from.
    pub ephemeral_ports: usize,
    /// TCP bytes on their way through, in each direction.
    pub buffered_bytes: usize,
}

impl Limits {
    /// The usual limits, lowered if need be so that the broker never runs out of descriptors.
    pub fn within(descriptors: usize) -> Self {
        let sixth = descriptors.saturating_sub(SPARE_DESCRIPTORS) / 6;
        Self {
            connections: (4 * sixth).min(16384),
            claims: sixth.min(4096),
            ephemeral_ports: sixth.min(4096),
            buffered_bytes: 4 << 20,
        }
    }
}

/// Counts the bytes that all connections have buffered, against one shared limit.
#[derive(Clone, Debug)]
pub struct Budget {
    limit: usize,
    spent: Rc<Cell<usize>>,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, spent: Rc::default() }
    }

    pub fn left(&self) -> usize {
        self.limit.saturating_sub(self.spent.get())
    }

    pub fn hold(&self, mut bytes: Vec<u8>) -> Chunk {
        bytes.shrink_to_fit();
        let chunk = Chunk { bytes, spent: Rc::clone(&self.spent) };
        self.spent.set(self.spent.get() + chunk.cost());
        chunk
    }
}

/// A buffer whose bytes count against a [`Budget`] until it is dropped.
#[derive(Debug)]
pub struct Chunk {
    bytes: Vec<u8>,
    spent: Rc<Cell<usize>>,
}

impl Chunk {
    /// Includes the bookkeeping, which is most of what a tiny chunk takes.
    fn cost(&self) -> usize {
        self.bytes.len() + 128
    }
}

impl Deref for Chunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.spent.set(self.spent.get() - self.cost());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tables_together_fit_the_descriptors() {
        for descriptors in [64, 1024, 20_000, 1 << 20] {
            let Limits { connections, claims, ephemeral_ports, .. } = Limits::within(descriptors);
            assert!(connections + claims + ephemeral_ports + SPARE_DESCRIPTORS <= descriptors);
        }
    }

    #[test]
    fn a_dropped_chunk_is_paid_back() {
        let budget = Budget::new(1000);
        let chunk = budget.hold(vec![0; 1000]);
        assert_eq!(budget.left(), 0);
        drop(chunk);
        assert_eq!(budget.left(), 1000);
    }
}
