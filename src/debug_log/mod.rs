//! Carries a sandbox's debug log from its jailed processes to `agentvm debug`.
//!
//! Code logs with `log::debug!` or `log::trace!`, and names a [`Topic`] as the target. While nobody
//! listens, the `log` crate's level check is all that runs. `agentvm debug` gives each process a
//! [`Subscription`], whose socket the process writes to without ever waiting. Nothing is stored.
//!
//! A line must hold no secret, no contents of a file and no payload of a packet.

mod console;
mod filter;
mod reader;
mod record;
mod writer;

pub use console::write_console;
pub use filter::{Filter, Level, Topic};
pub use reader::{RateLimit, Reader};
pub use record::Record;
pub use writer::{Subscription, descriptor, is_enabled, write};
