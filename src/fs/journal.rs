//! Appends records to a file, and reads them back.
//!
//! A record is a NUL, a CRC-32 in hexadecimal, and JSON. One that a full disk or a power cut has
//! damaged is skipped, and spoils no other.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::status::FileStatus;

/// Some millions of paths.
const MAX_LEN: u64 = 1 << 30;
const MAX_RECORD_LEN: u64 = 64 << 10;

/// An append-only file of JSON records, each with a checksum.
#[derive(Debug)]
pub struct Journal(pub File);

impl Journal {
    /// The file is open for appending.
    pub fn append(&self, records: &[impl Serialize]) -> io::Result<()> {
        if FileStatus::of(&self.0)?.size() >= MAX_LEN {
            return Err(rustix::io::Errno::DQUOT.into());
        }
        let mut text = String::new();
        for record in records {
            let json = serde_json::to_string(record)?;
            text += &format!("\0{:08x}{json}", crc32fast::hash(json.as_bytes()));
        }
        (&self.0).write_all(text.as_bytes())
    }

    /// Hands over the records from `offset` on, and returns the offset after the last whole one.
    pub fn read<T: DeserializeOwned>(
        &self,
        offset: u64,
        mut take: impl FnMut(T),
    ) -> io::Result<u64> {
        (&self.0).seek(SeekFrom::Start(offset))?;
        let mut reader = BufReader::new((&self.0).take(MAX_LEN.saturating_sub(offset)));
        let (mut position, mut end, mut bytes) = (offset, offset, Vec::new());
        while reader.by_ref().take(MAX_RECORD_LEN).read_until(0, &mut bytes)? > 0 {
            position += bytes.len() as u64;
            if let Some(record) = parse(bytes.strip_suffix(&[0]).unwrap_or(&bytes)) {
                take(record);
                end = position;
            }
            bytes.clear();
        }
        Ok(end)
    }
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (checksum, json) = bytes.split_at_checked(8)?;
    let is_whole = checksum == format!("{:08x}", crc32fast::hash(json)).as_bytes();
    serde_json::from_slice(json).ok().filter(|_| is_whole)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_was_cut_off_spoils_no_other_and_reading_goes_on_where_it_ended() {
        let path = tempfile::NamedTempFile::new().unwrap();
        let journal = Journal(File::options().read(true).append(true).open(&path).unwrap());
        journal.append(&["one", "two"]).unwrap();
        journal.0.set_len(journal.0.metadata().unwrap().len() - 2).unwrap();
        journal.append(&["three"]).unwrap();
        let mut read = Vec::new();
        let end = journal.read(0, |word: String| read.push(word)).unwrap();
        journal.append(&["four"]).unwrap();
        journal.read(end, |word| read.push(word)).unwrap();
        assert_eq!(read, ["one", "three", "four"]);
    }
}
