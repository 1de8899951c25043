//! Drives the file server with raw FUSE requests, as a guest's kernel would. Needs root.

mod deeds;
mod guest;

mod bad_input;
mod compare;
mod fewer_requests;
mod files;
mod git_objects;
mod hide;
mod host_changes;
mod locks;
mod moving;
mod parallel;
mod remote;
mod review;
mod snapshots;
mod undo;
