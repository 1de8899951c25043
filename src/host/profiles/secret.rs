//! Parses and merges the `secrets.NAME` tables of a profile.

use std::time::Duration;

use anyhow::Result;

use super::origin::{Line, Origin};
use super::values;
use crate::host::entry::Entry;
use crate::policy::{Rule, Secret, SecretLocation, SecretSource};

const KEYS: &str = "file, command, interval, env, hosts, header, query and placeholder";
const DEFAULT_INTERVAL: Duration = Duration::from_secs(300);

/// A secret as one table gives it. Other layers may give the keys that it lacks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PartialSecret {
    pub name: String,
    /// It is left out if it has no value, as a preset's secrets are.
    pub is_optional: bool,
    pub source: Option<SecretSource>,
    line: Line,
    interval: Option<Duration>,
    hosts: Vec<Rule>,
    location: Option<SecretLocation>,
    placeholder: Option<String>,
}

impl PartialSecret {
    pub fn parse(table: &Entry<'_>, origin: Origin<'_>) -> Result<Self> {
        let name = table.key.get();
        if !table.item.is_table_like() || values::variable_name(name).is_err() {
            return Err(table.error(
                "a secret is a table with a variable's name: [profiles.NAME.secrets.API_KEY]",
            ));
        }
        let line = origin.line(table.line());
        let mut secret = Self { name: name.into(), line, ..Self::default() };
        let (mut sources, mut locations) = (Vec::new(), Vec::new());
        for entry in table.entries()? {
            match entry.key.get() {
                "file" => sources
                    .push(SecretSource::File(entry.string(|it| values::path(it, origin.folder))?)),
                "command" => sources.push(command(&entry, origin)?),
                "env" => sources.push(SecretSource::Env(entry.string(values::variable_name)?)),
                "interval" => secret.interval = Some(entry.string(values::duration)?),
                "hosts" => secret.hosts = entry.list(values::destination)?,
                "header" => {
                    locations.push(SecretLocation::Header(entry.string(values::header_name)?))
                }
                "query" => {
                    locations.push(SecretLocation::Query(entry.string(values::parameter_name)?))
                }
                "placeholder" => {
                    secret.placeholder = Some(entry.string(values::custom_placeholder)?)
                }
                _ => return Err(entry.unknown(KEYS)),
            }
        }
        for (count, keys) in
            [(sources.len(), "file, command or env"), (locations.len(), "header or query")]
        {
            if count > 1 {
                return Err(table.error(format!("the secret {name} needs either {keys}; keep one")));
            }
        }
        (secret.source, secret.location) = (sources.pop(), locations.pop());
        Ok(secret)
    }

    /// Lays `later`, which has the same name, over this one.
    pub fn merge(&mut self, later: Self) {
        if later.source.is_some() || self.source.is_none() {
            self.is_optional = later.is_optional;
        }
        if later.source.is_some() {
            (self.source, self.interval) = (later.source, None);
        }
        self.line = later.line;
        self.interval = later.interval.or(self.interval);
        self.hosts.extend(later.hosts);
        self.location = later.location.or(self.location.take());
        self.placeholder = later.placeholder.or(self.placeholder.take());
    }

    /// An optional secret that reads the variable of another secret is the same key under a second
    /// name, so it has whichever source that one has been given.
    pub fn share_source(&mut self, all: &[Self]) {
        if let Some(SecretSource::Env(variable)) = &self.source
            && self.is_optional
            && let Some(other) = all.iter().find(|it| it.name == *variable)
        {
            (self.source, self.interval) = (other.source.clone(), other.interval);
        }
    }

    /// `None` for an optional secret that has no value.
    pub fn finish(self, is_set: impl Fn(&str) -> bool) -> Result<Option<Secret>> {
        let Self { name, line, hosts, .. } = self;
        let needs = |what: &str| line.error(format!("the secret {name} needs {what}"));
        let source = match (self.source, self.interval) {
            (None, _) if self.is_optional => return Ok(None),
            (Some(SecretSource::Env(it)), _) if self.is_optional && !is_set(&it) => {
                return Ok(None);
            }
            (None, _) => return Err(needs("either file, command or env")),
            (Some(source), None) => source,
            (Some(SecretSource::Command { words, .. }), Some(interval)) => {
                SecretSource::Command { words, interval }
            }
            (Some(_), Some(_)) => return Err(needs("no interval, which is only for a command")),
        };
        if hosts.is_empty() {
            return Err(needs(r#"the hosts that it may go to, as in hosts = ["api.example.com"]"#));
        }
        let location =
            self.location.ok_or_else(|| needs(r#"its header, as in header = "authorization""#))?;
        let placeholder = self.placeholder.unwrap_or_else(|| default_placeholder(&name));
        Ok(Some(Secret { name, source, hosts, location, placeholder }))
    }
}

pub fn default_placeholder(name: &str) -> String {
    format!("agentvm-placeholder-for-{name}")
}

fn command(entry: &Entry<'_>, origin: Origin<'_>) -> Result<SecretSource> {
    let mut words = entry.list(|word| Ok(word.to_owned()))?;
    let program = words.first_mut().filter(|program| !program.is_empty());
    let program = program.ok_or_else(|| entry.must_be("a program and its arguments"))?;
    if program.contains('/') {
        let path = values::path(program, origin.folder).map_err(|error| entry.error(error))?;
        *program = path.to_string_lossy().into_owned();
    }
    Ok(SecretSource::Command { words, interval: DEFAULT_INTERVAL })
}
