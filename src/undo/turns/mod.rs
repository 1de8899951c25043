//! Takes a snapshot of the project's files whenever an agent waits for its model.

mod snapshotter;
mod take;

pub use snapshotter::spawn_snapshotter;
