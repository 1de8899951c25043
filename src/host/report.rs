//! The rows in which `setup` and `doctor` say what they find and do.

use std::fmt::Display;

use anyhow::Result;
use serde::Serialize;

/// Takes each row as soon as it is known, since the next one can take minutes.
pub trait Report {
    fn add(&mut self, row: Row) -> Result<()>;

    /// The rows that follow belong under this heading.
    fn begin_section(&mut self, heading: &'static str) -> Result<()>;
}

/// One finding or step.
#[derive(Debug, Serialize)]
pub struct Row {
    /// Empty if it is that of the row before.
    pub subject: String,
    /// Only a check has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    pub text: String,
}

/// How a check came out.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Containers run, but less well than they could.
    Note,
    Fail,
}

/// Adds a row that is no check.
pub(super) fn say(out: &mut impl Report, subject: impl Display, text: impl Display) -> Result<()> {
    out.add(Row { subject: subject.to_string(), verdict: None, text: text.to_string() })
}
