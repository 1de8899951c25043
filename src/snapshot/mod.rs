//! Templates and checkpoints.
