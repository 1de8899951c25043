//! A key of the configuration with its value, whose errors name its line.

use std::fmt::Display;

use anyhow::{Result, anyhow};
use toml_edit::{Item, Key, TableLike};

use super::toml;

/// One key of the configuration file, with its value.
pub struct Entry<'a> {
    text: &'a str,
    pub key: &'a Key,
    pub item: &'a Item,
}

impl<'a> Entry<'a> {
    /// `text` is that of the whole file.
    pub fn all_in(table: &'a dyn TableLike, text: &'a str) -> impl Iterator<Item = Self> {
        let pairs = table.iter().filter_map(|(name, _)| table.get_key_value(name));
        pairs.map(move |(key, item)| Self { text, key, item })
    }

    pub fn error(&self, message: impl Display) -> anyhow::Error {
        anyhow!("line {}: {message}", self.line())
    }

    pub fn line(&self) -> usize {
        toml::line_of(self.text, self.key.span())
    }

    /// The line of each item, if the value is a list.
    pub fn lines_of_list(&self) -> impl Iterator<Item = usize> {
        let items = self.item.as_array().into_iter().flatten();
        items.map(|item| toml::line_of(self.text, item.span()))
    }

    pub fn check_version(&self, known: i64) -> Result<()> {
        let version = self.item.as_integer().ok_or_else(|| self.must_be("a number, unquoted"))?;
        if version != known {
            return Err(self.error(format!(
                "this agentvm reads only `version = {known}`; a newer file needs a newer agentvm"
            )));
        }
        Ok(())
    }

    pub fn must_be(&self, what: &str) -> anyhow::Error {
        self.error(format!("{} must be {what}", self.key.get().escape_debug()))
    }

    pub fn entries(&self) -> Result<impl Iterator<Item = Self>> {
        let table = self.item.as_table_like().ok_or_else(|| self.must_be("a table"))?;
        Ok(Self::all_in(table, self.text))
    }

    /// An error of `parse` names the line of its own string.
    pub fn list<T>(&self, mut parse: impl FnMut(&str) -> Result<T>) -> Result<Vec<T>> {
        let wrong = || self.must_be(r#"a list of strings, such as ["a", "b"]"#);
        let values = self.item.as_array().ok_or_else(wrong)?.iter();
        values
            .map(|value| {
                parse(value.as_str().ok_or_else(wrong)?).map_err(|error| {
                    anyhow!("line {}: {error:#}", toml::line_of(self.text, value.span()))
                })
            })
            .collect()
    }

    pub fn string<T>(&self, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        let text = self.item.as_str().ok_or_else(|| self.must_be("a string, in quotes"))?;
        parse(text.trim()).map_err(|error| self.error(format!("{}: {error:#}", self.key.get())))
    }

    pub fn flag(&self) -> Result<bool> {
        self.item.as_bool().ok_or_else(|| self.must_be("true or false, unquoted"))
    }

    pub fn unknown(&self, keys: &str) -> anyhow::Error {
        self.error(format!("unknown key {:?}; the keys here are {keys}", self.key.get()))
    }
}
