//! Decodes and encodes text files, keeping their byte order mark and line ends.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::jail::caller;

const BYTE_ORDER_MARK: char = '\u{feff}';
const MAX_FILE_BYTES: u64 = 1 << 20;

/// The text of a file that only root or the caller can change. `None` if there is no such file.
pub fn read_trusted(path: &Path) -> Result<Option<String>> {
    let Some(bytes) = caller::read_trusted(path, MAX_FILE_BYTES)? else { return Ok(None) };
    Ok(Some(Text::decode(&bytes).with_context(|| path.display().to_string())?.body))
}

/// A file's text with plain line ends, and what it takes to write it back in the same style.
pub struct Text {
    pub body: String,
    marked: bool,
    crlf: bool,
}

impl Text {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        ensure!(!bytes.contains(&0), "the file looks like UTF-16 or binary data; save it as UTF-8");
        let text = str::from_utf8(bytes).ok().context("the file is not UTF-8; save it as UTF-8")?;
        Ok(Self {
            body: text.trim_start_matches(BYTE_ORDER_MARK).replace("\r\n", "\n"),
            marked: text.starts_with(BYTE_ORDER_MARK),
            crlf: text.contains("\r\n"),
        })
    }

    /// Gives `body` the style of this text.
    pub fn encode(&self, body: &str) -> String {
        let mark = self.marked.then_some(BYTE_ORDER_MARK);
        let body = if self.crlf { body.replace('\n', "\r\n") } else { body.to_owned() };
        mark.into_iter().chain(body.chars()).collect()
    }
}
