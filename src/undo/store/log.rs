//! The files of the undo log, and which of them a power cut can have torn.
//!
//! The log is synced only when the guest syncs and when the container ends. In between, the empty
//! file `N.open-BOOT` says that the segments from N on are being written, during that boot of the
//! host. One from an earlier boot becomes `N.torn`: the segments up to N may lack entries.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::time::ClockId;
use serde::{Deserialize, Serialize};

use super::SnapshotStore;
use crate::fs::NewSegment;
use crate::fs::undo_log::{EMPTY_LEN, Log};
use crate::plan::Settings;

pub(super) const OPEN: &str = "open-";
pub(super) const TORN: &str = "torn";

/// Where in the undo log the files were last as a snapshot has them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LogStart {
    pub segment: u32,
    /// In nanoseconds since the Unix epoch.
    pub time: i64,
    /// False if it is from an earlier release, which did not mark the log as open.
    #[serde(default)]
    is_marked: bool,
}

impl LogStart {
    /// The same place, for files that have stayed as they were there until `time`.
    pub fn at(self, time: i64) -> Self {
        Self { time, ..self }
    }
}

/// The open segments from one snapshot on.
pub struct Segments {
    pub files: Vec<File>,
    since: i64,
    torn: usize,
}

impl Segments {
    /// Whether nothing has been logged.
    pub fn is_empty(&self) -> bool {
        self.files.iter().all(|file| file.metadata().is_ok_and(|it| it.len() <= EMPTY_LEN))
    }

    pub fn log(&self) -> Log<'_> {
        Log { segments: &self.files, since: self.since, torn: self.torn }
    }
}

impl SnapshotStore {
    /// Whether any snapshot needs the undo log.
    pub fn needs_log(&self) -> bool {
        self.snapshots().iter().any(|snapshot| snapshot.log.is_some())
    }

    pub fn log_size(&self) -> u64 {
        self.segment_sizes().iter().map(|&(_, size)| size).sum()
    }

    /// Each segment's number and size, oldest first.
    pub(super) fn segment_sizes(&self) -> Vec<(u32, u64)> {
        let segments = self.files().filter(|(.., kind)| kind == "undo");
        let mut sizes: Vec<_> = segments
            .filter_map(|(path, number, _)| Some((number, fs::metadata(path).ok()?.len())))
            .collect();
        sizes.sort_unstable();
        sizes
    }

    /// How a file server is to write this new segment. If only turns need it, it is optional.
    pub fn for_server(&self, file: File, settings: &Settings) -> NewSegment {
        match self.first_required_segment() {
            Some(_) => NewSegment::required(file, self.room(settings)),
            None => {
                let optional = Some(self.mounts().cloned().unwrap_or_default().project());
                NewSegment { file, room: self.room_for_turns(settings), optional }
            }
        }
    }

    /// Adds an empty segment to the undo log.
    pub fn begin_segment(&self) -> Result<(File, LogStart)> {
        let last = self.last_segment();
        let segment = last.checked_add(1).context("the undo log is too long")?;
        let (own, earlier) = self.open_marks()?;
        if own.is_none() {
            if !earlier.is_empty() {
                self.create(&self.path(last, TORN))?;
            }
            self.create(&self.path(segment, &open_kind()?))?;
            earlier.iter().try_for_each(fs::remove_file)?;
            self.sync_folder()?;
        }
        let time = agentvm_protocol::wall_clock().as_nanos().try_into()?;
        Ok((self.create(&self.path(segment, "undo"))?, LogStart { segment, time, is_marked: true }))
    }

    /// Makes the log last through a power cut. Nothing may be writing to it.
    pub fn close_log(&self) -> Result<()> {
        let Some(first) = self.open_marks()?.0 else { return Ok(()) };
        for (path, ..) in
            self.files().filter(|(_, number, kind)| kind == "undo" && *number >= first)
        {
            File::open(&path)?.sync_data().with_context(|| format!("sync {}", path.display()))?;
        }
        self.sync_folder()?;
        Ok(fs::remove_file(self.path(first, &open_kind()?))?)
    }

    /// Whether the host has gone down, since this start, with changes that may not be in the log.
    pub fn may_be_torn(&self, start: LogStart) -> Result<bool> {
        let uptime = std::time::Duration::try_from(rustix::time::clock_gettime(ClockId::Boottime))?;
        let booted = agentvm_protocol::wall_clock().saturating_sub(uptime).as_nanos().try_into()?;
        Ok(self.last_torn()? >= start.segment || !start.is_marked && start.time < booted)
    }

    pub fn segments_from(&self, start: LogStart) -> Result<Segments> {
        let (last_torn, mut files, mut torn) = (self.last_torn()?, Vec::new(), 0);
        // A power cut can take a whole file.
        let suspect = self.files().filter(|(.., kind)| kind == "undo").map(|(_, number, _)| number);
        let mut suspect: Vec<_> =
            suspect.filter(|it| (start.segment..=last_torn).contains(it)).collect();
        suspect.sort_unstable();
        let sound = start.segment.max(last_torn.saturating_add(1))..=self.last_segment();
        for number in suspect.into_iter().chain(sound) {
            files.push(self.open_file(number, "undo").context("cannot use the undo log")?);
            torn += usize::from(number <= last_torn);
        }
        Ok(Segments { files, since: start.time, torn })
    }

    fn last_segment(&self) -> u32 {
        let starts = self.snapshots().iter().filter_map(|snapshot| Some(snapshot.log?.segment));
        starts.chain(["undo", TORN].map(|kind| self.last_number(kind))).max().unwrap_or(0)
    }

    /// 0 if none is.
    fn last_torn(&self) -> Result<u32> {
        Ok(match self.open_marks()? {
            (_, earlier) if earlier.is_empty() => self.last_number(TORN),
            _ => self.last_segment(),
        })
    }

    /// The number in this boot's mark, and the marks of earlier boots.
    fn open_marks(&self) -> Result<(Option<u32>, Vec<PathBuf>)> {
        let own = open_kind()?;
        let marks = self.files().filter(|(.., kind)| kind.starts_with(OPEN));
        let (own, earlier): (Vec<_>, Vec<_>) = marks.partition(|(.., kind)| *kind == own);
        Ok((own.first().map(|it| it.1), earlier.into_iter().map(|it| it.0).collect()))
    }

    pub(super) fn sync_folder(&self) -> Result<()> {
        let synced = File::open(&self.folder).and_then(|folder| folder.sync_all());
        synced.with_context(|| format!("sync {}", self.folder.display()))
    }
}

fn open_kind() -> Result<String> {
    const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
    let id = fs::read_to_string(BOOT_ID).with_context(|| format!("read {BOOT_ID}"))?;
    Ok(format!("{OPEN}{}", id.trim()))
}
