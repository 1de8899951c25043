//! Reads TOML with errors of one line, and changes it without disturbing its comments.

use std::ops::Range;

use anyhow::{Context, Result, anyhow};
use toml_edit::{Array, Document, DocumentMut, Item, RawString, Table, TableLike, Value};

pub fn parse(text: &str) -> Result<Document<&str>> {
    Document::parse(text).map_err(|error| {
        let line = line_of(text, error.span());
        // Text that was copied from a web page looks right with one of these in it.
        let is_invisible = |c: &char| (c.is_whitespace() && !c.is_ascii()) || *c == '\u{200b}';
        let reason = match text.lines().nth(line - 1).and_then(|it| it.chars().find(is_invisible)) {
            Some(c) => {
                format!("the line has the invisible character U+{:04X}; retype it", u32::from(c))
            }
            None => error.message().replace('\n', ", "),
        };
        anyhow!("line {line}: the file is not TOML: {reason}")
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

/// Appends to a list, on a line of its own if the list ends with a line break.
pub fn push(list: &mut Array, text: &str) {
    let last = list.iter().last().map(|item| item.decor().clone()).unwrap_or_default();
    let end = [spacing(last.suffix()), spacing(Some(list.trailing()))].concat();
    let Some((comments, before_bracket)) = end.rsplit_once('\n') else { return list.push(text) };
    let indent = spacing(last.prefix()).rsplit_once('\n').map_or("    ", |(_, indent)| indent);
    if let Some(item) = list.iter_mut().last() {
        item.decor_mut().set_suffix("");
    }
    list.push_formatted(Value::from(text).decorated(format!("{comments}\n{indent}"), ""));
    list.set_trailing_comma(true);
    list.set_trailing(format!("\n{before_bracket}"));
}

/// Removes an item of a list with the comment beside it, and keeps the comments before it.
pub fn remove_item(list: &mut Array, index: usize) {
    let removed = list.remove(index);
    let before = spacing(removed.decor().prefix());
    // What follows a comma belongs to the next item, or to the end of the list.
    let join = |after: &str| match (before.rsplit_once('\n'), after.split_once('\n')) {
        (Some((above, _)), Some((_, below))) => format!("{above}\n{below}"),
        (None, Some(_)) => after.to_owned(),
        (_, None) => before.to_owned(),
    };
    if let Some(next) = list.get_mut(index).map(Value::decor_mut) {
        next.set_prefix(join(spacing(next.prefix())));
    } else {
        let end = [spacing(removed.decor().suffix()), spacing(Some(list.trailing()))].concat();
        if end.contains('\n') || before.contains('\n') {
            list.set_trailing(join(&end));
        }
    }
}

/// The spaces and comments beside a value.
fn spacing(text: Option<&RawString>) -> &str {
    text.and_then(RawString::as_str).unwrap_or_default()
}

/// The item that `keys` lead to.
pub fn get<'a>(root: &'a dyn TableLike, keys: &[&str]) -> Option<&'a Item> {
    let (last, parents) = keys.split_last()?;
    parents.iter().try_fold(root, |table, key| table.get(key)?.as_table_like())?.get(last)
}

pub fn get_table<'a>(root: &'a mut dyn TableLike, keys: &[&str]) -> Option<&'a mut dyn TableLike> {
    keys.iter().try_fold(root, |table, key| table.get_mut(key)?.as_table_like_mut())
}

/// Like [`get_table`], but makes what is missing. A new table has a header only if it gets values.
pub fn table<'a>(root: &'a mut dyn TableLike, keys: &[&str]) -> Result<&'a mut dyn TableLike> {
    keys.iter().try_fold(root, |parent, key| {
        if !parent.contains_key(key) {
            let mut new = Table::new();
            new.set_implicit(true);
            parent.insert(key, Item::Table(new));
        }
        let table = parent.get_mut(key).and_then(Item::as_table_like_mut);
        table.with_context(|| format!("{key} must be a table; correct the file first"))
    })
}

/// Returns how many it removed.
pub fn remove_keys(table: &mut dyn TableLike, is_doomed: impl Fn(&str) -> bool) -> usize {
    let keys = table.iter().map(|(key, _)| key).filter(|key| is_doomed(key));
    let keys: Vec<String> = keys.map(str::to_owned).collect();
    keys.iter().filter_map(|key| table.remove(key)).count()
}

/// If the string at `keys` is one of ours, makes it what it was `before`.
pub fn restore_value(
    root: &mut dyn TableLike,
    before: &dyn TableLike,
    keys: &[&str],
    is_ours: fn(&str) -> bool,
) {
    let is_changed = get(root, keys).and_then(Item::as_str).is_some_and(is_ours);
    let Some((key, parents)) = keys.split_last().filter(|_| is_changed) else { return };
    let Some(table) = get_table(root, parents) else { return };
    match get(before, keys)
        .and_then(Item::as_value)
        .filter(|old| !old.as_str().is_some_and(is_ours))
    {
        Some(old) => set(table, key, old.clone()),
        None => drop(table.remove(key)),
    }
}

/// Removes the tables on the way to `keys` that are empty, and were not there `before`.
pub fn prune(root: &mut dyn TableLike, before: &dyn TableLike, mut keys: &[&str]) {
    while let Some((key, parents)) = keys.split_last() {
        let is_empty =
            get(root, keys).and_then(Item::as_table_like).is_some_and(|it| it.is_empty());
        if is_empty
            && get(before, keys).is_none()
            && let Some(parent) = get_table(root, parents)
        {
            parent.remove(key);
        }
        keys = parents;
    }
}

/// A TOML document that is being changed, with its comments and layout kept.
pub struct TomlEditor {
    /// The text of a file that has nothing but comments. What is added goes below them.
    heading: String,
    document: DocumentMut,
}

impl TomlEditor {
    pub fn parse(text: &str) -> Result<Self> {
        let document = parse(text)?.into_mut();
        if !document.is_empty() {
            return Ok(Self { heading: String::new(), document });
        }
        let heading = text.lines().map(|line| format!("{line}\n")).collect();
        Ok(Self { heading, document: DocumentMut::new() })
    }

    /// A file's only comments hang on what we added below them, and go when that is removed.
    pub fn keep_heading_of(&mut self, before: &str) {
        if self.text().trim().is_empty() && parse(before).is_ok_and(|before| before.is_empty()) {
            before.clone_into(&mut self.heading);
        }
    }

    pub fn root(&mut self) -> &mut dyn TableLike {
        self.document.as_table_mut()
    }

    pub fn text(&self) -> String {
        format!("{}{}", self.heading, self.document)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_builds_on_a_broken_one_gets_an_error() {
        let text = format!("[p]\nk{}.a.b= 1\nk.a.b= 2", "=".repeat(114));
        assert!(parse(&text).unwrap_err().to_string().starts_with("line 2: the file is not TOML"));
    }
}
