//! Git repositories, read and written through a library. The `git` program is never run.
//!
//! The owner's [`Repository`] is trusted. The guest gets a [clone](GuestDir) of it, which is not:
//! only a jailed [`Reader`] opens that, and each object from there is [checked](check).

mod import;

mod clone;
mod reader;

pub mod check;
mod repository;

mod compare;
mod config;
mod refs;

pub use clone::GuestDir;
pub use gix_hash::ObjectId;
pub use import::{Commit, CommittedFiles, Import};
pub use reader::{MAX_OBJECT_LEN, Reader, serve};
pub use refs::Refs;
pub use repository::{Repository, TreeEdit, is_git_dir};

/// The name of a repository's folder in its working tree.
pub const DOT_GIT: &[u8] = b".git";

/// Whether git would take this name for [`DOT_GIT`] on some file system.
pub fn is_dot_git(name: &[u8]) -> bool {
    use gix_validate::path::component::Error;
    // Only these can begin another spelling of it, and most names are spared the full check.
    matches!(name, [b'.' | b'g' | b'G' | 0xe2 | 0xef, ..])
        && matches!(check::name(name, false), Err(Error::DotGitDir))
}
