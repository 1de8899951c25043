//! Reads TOML with errors of one line, and changes it without disturbing its comments.

use std::ops::Range;

use anyhow::{Result, anyhow};
use toml_edit::{Document, DocumentMut, Item, TableLike, Value};

pub fn parse(text: &str) -> Result<Document<&str>> {
    Document::parse(text).map_err(|error| {
        let line = line_of(text, error.span());
        // Text that was copied from a web page looks right with one of these in it.
        let is_invisible = |c: &char| (c.is_whitespace() && !c.is_ascii()) || *c == '\u{200b}';
        let reason = match text.lines().nth(line - 1).and_then(|it| it.chars().find(is_invisible)) {
            Some(c) => format!("it has the invisible character U+{:04X}; retype it", u32::from(c)),
            None => error.message().replace('\n', ", "),
        };
        anyhow!("line {line}: this is not TOML: {reason}")
    })
}

pub fn line_of(text: &str, span: Option<Range<usize>>) -> usize {
    let start = span.map_or(0, |span| span.start);
    1 + text.bytes().take(start).filter(|&byte| byte == b'\n').count()
}

/// Sets a key, and keeps the comments above and beside it.
pub fn set(table: &mut dyn TableLike, key: &str, new: impl Into<Value>) {
    let mut new = new.into();
    match table.get_mut(key).and_then(Item::as_value_mut) {
        Some(old) => {
            *new.decor_mut() = old.decor().clone();
            *old = new;
        }
        None => drop(table.insert(key, Item::Value(new))),
    }
}

/// A file's text while it is being changed.
pub struct Draft {
    /// The text of a file that has nothing but comments. What is added goes below them.
    heading: String,
    document: DocumentMut,
}

impl Draft {
    pub fn parse(text: &str) -> Result<Self> {
        let document = parse(text)?.into_mut();
        if !document.is_empty() {
            return Ok(Self { heading: String::new(), document });
        }
        let heading = text.lines().map(|line| format!("{line}\n")).collect();
        Ok(Self { heading, document: DocumentMut::new() })
    }

    pub fn root(&mut self) -> &mut dyn TableLike {
        self.document.as_table_mut()
    }

    pub fn finish(self) -> String {
        self.heading + &self.document.to_string()
    }
}
