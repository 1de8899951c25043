//! Keeps a privileged container's firewall from failing open in silence. Its rules apply only in its
//! own guest, and not to the containers that share its network.

use std::os::fd::BorrowedFd;

use super::Reply;
use super::forwarding::write_if_ready;

const WARNING: &str = "agentvm: this container has set a firewall rule that does not apply to the \
    other containers in its network, which have other kernels; run it under runc, or set \
    separate_network_stacks = true in config.toml\n";

/// What is known of the container's firewall and its neighbours.
#[derive(Default)]
pub struct Firewall {
    is_set: bool,
    has_neighbours: bool,
}

impl Firewall {
    /// Warns in the container's log if there is a neighbour, and only once whatever the guest says.
    pub fn on_set(&mut self, log: Option<BorrowedFd<'_>>) {
        if !std::mem::replace(&mut self.is_set, true) && self.has_neighbours {
            write_if_ready(log, WARNING.as_bytes());
        }
    }

    pub fn add_neighbour(&mut self) -> Reply {
        self.has_neighbours = true;
        if self.is_set { Reply::FirewallSet } else { Reply::Done }
    }
}
