//! Finds out whether file systems answer, without waiting on one that hangs.
//!
//! A call to a hung network or FUSE file system has no deadline, and may outlast SIGKILL. So a
//! process that holds nothing of the command's makes the calls.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use agentvm_sys::mount::{self, Tree};
use agentvm_sys::{errors, fd, process};
use anyhow::{Result, bail};
use rustix::event::PollFlags;
use rustix::fs::{AtFlags, StatxFlags};

/// As long as the file server gives a request.
const TIMEOUT: Duration = Duration::from_secs(10);

const NO_ANSWER: &str = "the host's file system does not answer a request for";

pub fn message(subject: &str) -> String {
    format!("{NO_ANSWER} {subject}; try again when it does")
}

/// Whether an error, which may have come from another process, has that [`message`].
pub fn is_stall(error: &anyhow::Error) -> bool {
    errors::one_line(error).contains(NO_ANSWER)
}

/// Fails, naming the path, if the file system of one of the host's paths does not answer.
pub fn check_paths(paths: impl IntoIterator<Item = PathBuf>) -> Result<()> {
    check(&paths.into_iter().collect::<Vec<_>>(), None, |path| mount::locate(path).ok())
}

/// The same for paths in the tree at `root`.
pub fn check_paths_in(root: BorrowedFd<'_>, paths: &[PathBuf]) -> Result<()> {
    check(paths, Some(root), |path| Tree::new(root).find(path).ok())
}

fn check(
    paths: &[PathBuf],
    keep: Option<BorrowedFd<'_>>,
    locate: impl Fn(&Path) -> Option<OwnedFd>,
) -> Result<()> {
    if paths.is_empty() {
        return Ok(());
    }
    let ((mut answers, mut writer), null) = (io::pipe()?, File::open("/dev/null")?);
    let helper = process::fork(move || {
        (0..3).try_for_each(|number| fd::place(null.as_fd(), number))?;
        let keep = keep.into_iter().chain([writer.as_fd(), null.as_fd()]);
        fd::close_all_except(&keep.map(|it| it.as_raw_fd()).collect::<Vec<_>>())?;
        for path in paths {
            // No cache of the kernel's answers these, and an error is an answer too.
            if let Some(file) = locate(path) {
                let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
                let _ = rustix::fs::statx(&file, "", flags, StatxFlags::BASIC_STATS);
                let _ = rustix::fs::fstatfs(&file);
            }
            writer.write_all(&[0])?;
        }
        Ok(0)
    })?;
    for path in paths {
        if !fd::ready_within(answers.as_fd(), PollFlags::IN, TIMEOUT)? {
            helper.kill();
            if helper.ends_within(Duration::from_millis(200))? {
                helper.wait()?;
            }
            bail!(message(&errors::printable(&path.to_string_lossy())));
        }
        if answers.read(&mut [0])? == 0 {
            break;
        }
    }
    Ok(helper.wait().map(drop)?)
}
