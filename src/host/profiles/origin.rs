//! Remembers where a profile's value was written, for the mistakes that show only after layering.

use std::fmt::Display;
use std::path::Path;

use anyhow::{Error, anyhow};

/// The file that is being parsed.
#[derive(Clone, Copy, Default)]
pub struct Origin<'a> {
    /// `None` if the caller names the file in its own errors.
    pub file: Option<&'a Path>,
    /// Where relative paths start. Without it, they are refused.
    pub folder: Option<&'a Path>,
}

impl Origin<'_> {
    pub fn line(self, number: usize) -> Line {
        Line(match self.file {
            Some(file) => format!("{}: line {number}", file.display()),
            None => format!("line {number}"),
        })
    }
}

/// A line of a file, as an error names it. The default is for values that no file gave.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Line(String);

impl Line {
    pub fn error(&self, message: impl Display) -> Error {
        match self.0.as_str() {
            "" => anyhow!("{message:#}"),
            line => anyhow!("{line}: {message:#}"),
        }
    }
}
