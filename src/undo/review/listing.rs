//! Walks a tree that may be changing, several directories at a time.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use rustix::fs::Dir;
use rustix::io::Errno;

use crate::fs::copy::is_placeholder;
use crate::fs::{FileState, FileStatus, TreePath};
use crate::parallel;

/// The most paths in one tree, by [weight](TreePath::weight). Ignored folders that nobody has
/// looked into do not count.
pub const MAX_PATHS: usize = 2_000_000;
const BATCH: usize = 256;

/// One entry of a [`Listing`], with its state and its time of change.
pub struct Listed {
    pub path: TreePath,
    pub state: FileState,
    pub changed: i64,
}

/// The entries of one directory, as [`walk`] read them.
#[derive(Default)]
pub struct Listing {
    pub directory: TreePath,
    pub entries: Vec<Listed>,
    pub is_placeholder: bool,
    /// Whether it is closed to us, or has an entry whose path is too long to use.
    pub is_incomplete: bool,
}

impl Listing {
    pub fn has(&self, name: &[u8]) -> bool {
        self.entries.iter().any(|entry| entry.path.names().next_back() == Some(name))
    }
}

/// Hands each directory to `visit`, parents first, with the value that came with it. `visit` adds
/// the subdirectories that it wants.
pub fn walk<T: Default + Sync>(
    root: &OwnedFd,
    mut visit: impl FnMut(Listing, T, &mut Vec<(TreePath, T)>) -> Result<()>,
) -> Result<()> {
    let (mut waiting, count) = (vec![(TreePath::default(), T::default())], AtomicUsize::new(0));
    while !waiting.is_empty() {
        let batch = waiting.split_off(waiting.len().saturating_sub(BATCH));
        let listings = parallel::try_map(&batch, |(path, _)| {
            list(root, path, &count).with_context(|| format!("list /{path}"))
        })?;
        ensure!(
            count.load(Ordering::Relaxed) <= MAX_PATHS,
            "the folder has over {MAX_PATHS} files, or too many with long paths"
        );
        for (listing, (_, value)) in listings.into_iter().zip(batch) {
            visit(listing, value, &mut waiting)?;
        }
    }
    Ok(())
}

/// What goes away meanwhile is left out. Stops when it has taken `count` past [`MAX_PATHS`].
fn list(root: &OwnedFd, path: &TreePath, count: &AtomicUsize) -> Result<Listing> {
    let mut listing = Listing { directory: path.clone(), ..Listing::default() };
    let Some(found) = path.find(root)?.filter(|it| it.is_directory()) else { return Ok(listing) };
    let directory = match crate::fs::copy::open_directory(&found.handle, b".") {
        Err(Errno::NOENT) => return Ok(listing),
        Err(Errno::ACCESS) => return Ok(Listing { is_incomplete: true, ..listing }),
        opened => opened?,
    };
    listing.is_placeholder = is_placeholder(&directory);
    for entry in Dir::new(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if matches!(name, b"." | b"..") {
            continue;
        }
        let child = path.join(name);
        let weight = child.as_ref().map_or(1, TreePath::weight);
        if count.fetch_add(weight, Ordering::Relaxed) > MAX_PATHS {
            break;
        }
        let status = match FileStatus::of_entry(&found.handle, name) {
            Err(Errno::NOENT) => continue,
            status => status?,
        };
        match (child, FileState::of(&status)) {
            (Ok(path), Some(state)) => {
                listing.entries.push(Listed { path, state, changed: status.changed() })
            }
            (Err(_), _) => listing.is_incomplete = true,
            _ => {}
        }
    }
    Ok(listing)
}
