//! A container's state directory, hooks and lifecycle.
