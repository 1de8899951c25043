//! Drives the file server with raw FUSE requests, as a guest's kernel would. Needs root.

mod guest;

mod bad_input;
mod files;
mod host_changes;
mod locks;
mod snapshots;
