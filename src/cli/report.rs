//! Prints the rows of `setup` and `doctor`, as lines or as one JSON array.

use anyhow::Result;
use serde::Serialize;

use super::output::{print, print_value};
use crate::host::report::{Report, Row, Verdict};

/// Runs `work`, and prints its rows. Those of work that fails halfway are printed too.
pub fn print_rows<T>(json: bool, work: impl FnOnce(&mut Printer) -> Result<T>) -> Result<T> {
    let mut printer = Printer { section: None, json_rows: json.then(Vec::new) };
    let outcome = work(&mut printer);
    printer.json_rows.map_or(Ok(()), |rows| print_value(&rows))?;
    outcome
}

/// The [`Report`] on standard output.
pub struct Printer {
    section: Option<&'static str>,
    /// `None` if each row is printed at once, as a line.
    json_rows: Option<Vec<JsonRow>>,
}

/// A row that needs no other to be understood.
#[derive(Serialize)]
struct JsonRow {
    #[serde(skip_serializing_if = "Option::is_none")]
    section: Option<String>,
    #[serde(flatten)]
    row: Row,
}

impl Report for Printer {
    fn add(&mut self, mut row: Row) -> Result<()> {
        let Some(rows) = &mut self.json_rows else {
            let verdict = row.verdict.map_or("", |verdict| match verdict {
                Verdict::Ok => "ok    ",
                Verdict::Note => "note  ",
                Verdict::Fail => "FAIL  ",
            });
            return print(format_args!("{verdict}{:<11}{}", row.subject, row.text));
        };
        if let Some(last) = rows.last().filter(|_| row.subject.is_empty()) {
            row.subject.clone_from(&last.row.subject);
        }
        rows.push(JsonRow { section: self.section.map(str::to_lowercase), row });
        Ok(())
    }

    fn begin_section(&mut self, heading: &'static str) -> Result<()> {
        match (&self.json_rows, self.section.replace(heading)) {
            (Some(_), _) => Ok(()),
            (None, None) => print(heading),
            (None, Some(_)) => print("").and_then(|()| print(heading)),
        }
    }
}
