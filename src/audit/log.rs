//! Writes and reads the audit log, which has the firewall's decisions, one JSON object to a line.
//!
//! Allowed and blocked traffic have a pair of files each, so that no amount of ordinary work
//! pushes out a refusal. When one of a pair is full, the other is emptied and takes over.

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::files;

const VERSION: u32 = 1;
const FILES: [[&str; 2]; 2] =
    [["allowed.0.jsonl", "allowed.1.jsonl"], ["blocked.0.jsonl", "blocked.1.jsonl"]];

/// Says whether the firewall let some traffic through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Allow,
    #[default]
    Deny,
    /// Let through only because the profile's mode is `audit`.
    WouldDeny,
    /// Held for the owner's answer, because the profile's mode is `ask`. Nothing has left yet.
    Ask,
}

/// The protocol of the traffic that an entry is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TrafficKind {
    Dns,
    #[default]
    Tcp,
    Tls,
    Http,
    Udp,
    Ping,
    /// A Unix socket, whose path on the host is the entry's `host`.
    Unix,
}

/// One line of the audit log: what the guest tried to reach, and what the firewall decided.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The log fills in these three.
    pub version: u32,
    pub sequence: u64,
    pub time: String,
    pub decision: Outcome,
    pub kind: TrafficKind,
    pub host: String,
    pub port: Option<u16>,
    pub address: Option<IpAddr>,
    pub method: Option<String>,
    /// Without the query, which often holds a credential.
    pub path: Option<String>,
    pub rule: Option<String>,
    pub reason: String,
    /// The names of those that were swapped in.
    pub secrets: Vec<String>,
    /// A rule that would have allowed it.
    pub suggestion: Option<String>,
}

/// Appends entries to a sandbox's audit log, whose size is bounded.
#[derive(Debug)]
pub struct Log {
    pairs: [Pair; 2],
    sequence: u64,
}

/// Two log files that take turns: when one is full, the other is emptied and takes over.
#[derive(Debug)]
struct Pair {
    /// The first is the one in use.
    files: [File; 2],
    len: u64,
}

impl Log {
    /// Goes on after what an earlier run of the container has logged.
    pub fn open(folder: &Path) -> Result<Self> {
        let mut sequence = 0;
        let mut open_pair = |names: [&str; 2]| -> Result<Pair> {
            let open = |name| -> Result<_> {
                let lines = read_lines(folder, name)?;
                let last = parse(&lines).next_back().transpose()?.map_or(0, |it| it.sequence);
                Ok((last, lines.len() as u64, files::open(folder, name)?))
            };
            let mut both = [open(names[0])?, open(names[1])?];
            both.sort_by_key(|&(last, ..)| std::cmp::Reverse(last));
            sequence = sequence.max(both[0].0);
            Ok(Pair { len: both[0].1, files: both.map(|(.., file)| file) })
        };
        Ok(Self { pairs: [open_pair(FILES[0])?, open_pair(FILES[1])?], sequence })
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.pairs.iter().flat_map(|pair| &pair.files).map(File::as_raw_fd)
    }

    pub fn append(&mut self, entry: Entry) -> io::Result<()> {
        // An earlier broker, which its guest may have taken over, chose where this starts.
        self.sequence = self.sequence.saturating_add(1);
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let entry = Entry { version: VERSION, sequence: self.sequence, time, ..entry };
        let mut line = serde_json::to_vec(&entry)?;
        line.push(b'\n');
        let pair = &mut self.pairs[usize::from(entry.decision != Outcome::Allow)];
        if pair.len + line.len() as u64 > files::MAX_LEN {
            pair.files[1].set_len(0)?;
            pair.files.reverse();
            pair.len = 0;
        }
        pair.files[0].write_all_at(&line, pair.len)?;
        pair.len += line.len() as u64;
        Ok(())
    }
}

/// Leaves out a line that is still being written, or that a crash has cut off.
fn read_lines(folder: &Path, name: &str) -> io::Result<Vec<u8>> {
    let mut bytes = files::read(folder, name)?;
    bytes.truncate(whole_lines_len(&bytes));
    Ok(bytes)
}

/// Leaves out damaged lines.
fn parse(lines: &[u8]) -> impl DoubleEndedIterator<Item = Result<Entry>> {
    /// Reads only an entry's version, so that a newer format is told from a damaged line.
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    lines.split(|&byte| byte == b'\n').filter_map(|line| {
        let Versioned { version } = serde_json::from_slice(line).ok()?;
        let parse = || {
            ensure!(version == VERSION, "the audit log is from a newer agentvm; use that one");
            Ok(serde_json::from_slice(line)?)
        };
        Some(parse())
    })
}

/// The entries for all that was not simply allowed, oldest first.
pub(super) fn read_blocked(folder: &Path) -> Result<Vec<Entry>> {
    Reader::of_files(folder.to_owned(), &FILES[1]).read_new()
}

/// Reads a sandbox's audit log, and returns each entry once.
pub struct Reader {
    folder: PathBuf,
    /// Each file's name, and the lines that it had at the last call. Sequence numbers would not
    /// tell what is new, since one forged number would hide every later entry.
    seen: Vec<(&'static str, Vec<u8>)>,
}

impl Reader {
    pub fn new(folder: PathBuf) -> Self {
        Self::of_files(folder, FILES.as_flattened())
    }

    fn of_files(folder: PathBuf, names: &[&'static str]) -> Self {
        Self { folder, seen: names.iter().map(|&name| (name, Vec::new())).collect() }
    }

    /// What has been logged since the last call, oldest first.
    pub fn read_new(&mut self) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for (name, seen) in &mut self.seen {
            let lines = read_lines(&self.folder, name)?;
            for entry in parse(unseen(&lines, seen)) {
                entries.push(entry?);
            }
            *seen = lines;
        }
        entries.sort_by(|a, b| (a.sequence, &a.time).cmp(&(b.sequence, &b.time)));
        Ok(entries)
    }
}

/// The lines from the first one that differs. The file may have been emptied since `seen` was read,
/// or while either was.
fn unseen<'a>(lines: &'a [u8], seen: &[u8]) -> &'a [u8] {
    let same = lines.iter().zip(seen).take_while(|(a, b)| a == b).count();
    &lines[whole_lines_len(&lines[..same])..]
}

fn whole_lines_len(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_that_was_cut_short_repeats_no_line() {
        let seen = b"a1\na2\n";
        assert_eq!(unseen(b"a1\n", seen), b"");
        assert_eq!(unseen(b"a1\na2\na3\n", seen), b"a3\n");
        assert_eq!(unseen(b"a4\n", seen), b"a4\n");
    }

    #[test]
    fn the_highest_sequence_number_hides_no_later_entry() {
        let folder = tempfile::tempdir().unwrap();
        let last = Entry { version: VERSION, sequence: u64::MAX, ..Entry::default() };
        let line = serde_json::to_string(&last).unwrap() + "\n";
        std::fs::write(folder.path().join(FILES[1][0]), line).unwrap();
        let mut follower = Reader::new(folder.path().into());
        assert_eq!(follower.read_new().unwrap().len(), 1);
        Log::open(folder.path()).unwrap().append(Entry::default()).unwrap();
        assert_eq!(read_blocked(folder.path()).unwrap().len(), 2);
        assert_eq!(follower.read_new().unwrap().len(), 1);
    }

    #[test]
    fn a_follower_gets_each_entry_once_while_the_files_take_turns() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = Log::open(folder.path()).unwrap();
        let (mut follower, mut read) = (Reader::new(folder.path().into()), Vec::new());
        for _ in 0..10 {
            for _ in 0..7 {
                log.append(Entry { host: "a".repeat(60_000), ..Entry::default() }).unwrap();
            }
            read.extend(follower.read_new().unwrap().iter().map(|it| it.sequence));
        }
        assert_eq!(read, Vec::from_iter(1..=70));
    }

    #[test]
    fn a_file_is_read_only_up_to_its_limit() {
        let folder = tempfile::tempdir().unwrap();
        Log::open(folder.path()).unwrap().append(Entry::default()).unwrap();
        files::open(folder.path(), FILES[1][0]).unwrap().set_len(1 << 40).unwrap();
        assert_eq!(read_blocked(folder.path()).unwrap().len(), 1);
    }

    #[test]
    fn a_flood_stays_bounded_and_pushes_out_no_refusal() {
        let folder = tempfile::tempdir().unwrap();
        let mut reader = Reader::new(folder.path().into());
        Log::open(folder.path()).unwrap().append(Entry::default()).unwrap();
        let mut log = Log::open(folder.path()).unwrap();
        let allowed =
            Entry { decision: Outcome::Allow, host: "a".repeat(9999), ..Entry::default() };
        (0..500).for_each(|_| log.append(allowed.clone()).unwrap());

        let entries = reader.read_new().unwrap();
        assert!((100..220).contains(&entries.len()));
        assert_eq!((entries[0].sequence, entries[0].decision), (1, Outcome::Deny));
        assert_eq!(entries.last().unwrap().sequence, 501);

        Log::open(folder.path()).unwrap().append(allowed).unwrap();
        assert_eq!(
            reader.read_new().unwrap().iter().map(|it| it.sequence).collect::<Vec<_>>(),
            [502]
        );
    }
}
