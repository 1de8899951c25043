//! A container's state and lifecycle: all that runc's commands do, apart from their syntax.

mod bundle;
mod checkpoint;
mod create;
mod exec;
mod guard;
mod hide;
mod hold;
mod id;
mod inheritance;
mod io;
mod kept;
mod lifecycle;
mod origin;
mod procfs;
mod record;
mod review;
mod rewind;
mod sandbox;
mod snapshots;
mod store;
mod tracked;
mod usage;
mod visit;

pub use bundle::{default_shape, read_json, terminal};
pub use create::{Created, Creation, create};
pub use exec::Exec;
pub use guard::{read_ca_file, read_secret};
pub use id::Id;
pub use io::{Attached, Io};
pub use kept::{Kept, Label, Lock};
pub use origin::WEAKER_COPY;
pub use record::{Record, State, Status};
pub use rewind::Conflicts;
pub use store::{Container, NotFound, Store};
pub use usage::Resources;
