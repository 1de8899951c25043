//! The `[profiles.NAME]` tables of the configuration file, and what `extends` finds among them.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, anyhow, bail};

use super::layer::Layer;
use super::origin::{Line, Origin};
use super::presets::{PRESETS, Preset};
use super::values::{MAX_NAME_LEN, is_word};
use crate::host::entry::Entry;
use crate::plan::Profile;

const MAX_DEPTH: usize = 16;

/// The profiles of one configuration file. A mistake in one is an error only for those who use it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profiles {
    /// Each name with its keys, or with the mistake in them.
    tables: Vec<(String, Result<Layer, String>)>,
    /// A mistake that keeps all of them from being read.
    mistake: Option<String>,
}

impl Profiles {
    /// Relative paths start at `folder`.
    pub(in crate::host) fn parse(profiles: &Entry<'_>, folder: &Path) -> Result<Self> {
        let (stray, tables): (Vec<_>, Vec<_>) = profiles.entries()?.partition(has_only_secrets);
        let parse = |table: &Entry<'_>| {
            (table.key.get().to_owned(), parse_table(table, folder).map_err(|it| format!("{it:#}")))
        };
        let mut this = Self { tables: tables.iter().map(parse).collect(), mistake: None };
        for table in &stray {
            let name = table.key.get();
            let names = tables.iter().map(|it| it.key.get());
            let meant = nearest(name, names);
            let fix = match meant {
                Some(meant) => format!("did you mean {meant:?}?"),
                None => format!("correct the name, or add [profiles.{}]", name.escape_debug()),
            };
            let error =
                table.error(format!("a secret is for {name:?}, which is no profile; {fix}"));
            // The profile that was meant must not start without its secret.
            let meant = this.tables.iter_mut().find(|(it, _)| Some(it.as_str()) == meant);
            match meant {
                Some((_, layer)) => *layer = Err(error.to_string()),
                None => this.tables.push((name.into(), Err(error.to_string()))),
            }
        }
        Ok(this)
    }

    pub(in crate::host) fn unreadable(mistake: &anyhow::Error) -> Self {
        Self { tables: Vec::new(), mistake: Some(format!("{mistake:#}")) }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tables.iter().map(|(name, _)| name.as_str())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.names().any(|it| it == name)
    }

    /// Fails if not even the names are known.
    pub fn check_readable(&self) -> Result<()> {
        self.mistake.iter().try_for_each(|mistake| bail!("{mistake}"))
    }

    /// The profile as an engine's container gets it, so with no secret from a preset's variable.
    pub fn get(&self, name: &str) -> Result<Profile> {
        self.check_readable()?;
        if !self.contains(name) {
            let names: Vec<_> = self.names().collect();
            match names.is_empty() {
                true => bail!("there is no profile {name:?}; add [profiles.NAME]"),
                false => bail!("there is no profile {name:?}, only {}", names.join(", ")),
            }
        }
        let mut stack = Stack::default();
        stack.push(Layer::extending([name]), self)?;
        stack.finish(name, |_| false)
    }

    /// Each profile, or what is wrong with it.
    pub fn iter(&self) -> impl Iterator<Item = Result<Profile>> {
        let mistake = self.check_readable().err().map(Err);
        mistake.into_iter().chain(self.names().map(|name| self.get(name)))
    }

    /// Fails at the first mistake.
    pub fn all(&self) -> Result<Vec<Profile>> {
        self.iter().collect()
    }
}

/// TOML makes `[profiles.NAME]` out of `[profiles.NAME.secrets.KEY]`, however NAME is spelled.
fn has_only_secrets(entry: &Entry<'_>) -> bool {
    let table = entry.item.as_table().filter(|it| it.is_implicit() || it.is_dotted());
    table.is_some_and(|table| table.len() == 1 && table.contains_key("secrets"))
}

fn parse_table(table: &Entry<'_>, folder: &Path) -> Result<Layer> {
    let name = table.key.get();
    if !table.item.is_table_like() {
        return Err(table.error(format!("{name:?} belongs in a named profile: [profiles.NAME]")));
    }
    if !is_word(name, "-_") || name.starts_with('-') {
        return Err(table.error(format!(
            "a profile's name has up to {MAX_NAME_LEN} letters, digits, - and _, unlike {name:?}"
        )));
    }
    Layer::parse(table.entries()?, Origin { file: None, folder: Some(folder) })
}

/// The name that `typed` is most likely a misspelling of.
fn nearest<'a>(typed: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed: String = typed.to_lowercase().chars().take(MAX_NAME_LEN).collect();
    let distances = names.map(|name| (strsim::osa_distance(&typed, &name.to_lowercase()), name));
    distances.filter(|(distance, name)| *distance <= name.len() / 3).min().map(|(_, name)| name)
}

/// Layers that are being combined into one profile, each over those before it.
#[derive(Clone, Debug, Default)]
pub struct Stack {
    merged: Layer,
    /// What several layers extend is applied once, where it is first named.
    profiles: HashSet<String>,
    presets: HashSet<&'static str>,
}

impl Stack {
    /// Adds what `layer` extends, and then `layer`. A name means one of `profiles` if there is one,
    /// and otherwise a preset.
    pub fn push(&mut self, layer: Layer, profiles: &Profiles) -> Result<()> {
        self.push_below(layer, profiles, &[])
    }

    /// `is_set` says whether a variable has a value. A preset's secret is left out if it has none.
    pub fn finish(self, name: &str, is_set: impl Fn(&str) -> bool) -> Result<Profile> {
        self.merged.finish(name, is_set)
    }

    /// `trail` has the profiles whose `extends` led to `layer`, and ends with its own name.
    fn push_below(&mut self, layer: Layer, profiles: &Profiles, trail: &[&str]) -> Result<()> {
        for (name, line) in &layer.extends {
            // `[profiles.codex]` can extend the preset whose name it has taken.
            let preset = Preset::find(name);
            let is_own = trail.last() == Some(&name.as_str());
            let table = profiles.tables.iter().find(|(it, _)| it == name);
            profiles.check_readable()?;
            match (table.filter(|_| !is_own || preset.is_none()), preset) {
                (Some((_, base)), _) => {
                    let trail = lengthen(trail, name, line)?;
                    if self.profiles.insert(name.clone()) {
                        let base = base.clone().map_err(|mistake| anyhow!(mistake))?;
                        self.push_below(base, profiles, &trail)?;
                    }
                }
                (None, Some(preset)) => {
                    if self.presets.insert(preset.name) {
                        self.push(preset.layer()?, &Profiles::default())?;
                    }
                }
                (None, None) => return Err(line.error(unknown(name, profiles))),
            }
        }
        self.merged.merge(layer);
        Ok(())
    }
}

fn lengthen<'a>(trail: &[&'a str], name: &'a str, line: &Line) -> Result<Vec<&'a str>> {
    let longer = [trail, &[name]].concat();
    if let Some(start) = trail.iter().position(|it| *it == name) {
        let circle = longer[start..].join(" extends ");
        return Err(line.error(format!("{circle}, which is a circle; remove one of these")));
    }
    if longer.len() > MAX_DEPTH {
        return Err(line.error(format!("`extends` goes more than {MAX_DEPTH} profiles deep")));
    }
    Ok(longer)
}

fn unknown(name: &str, profiles: &Profiles) -> String {
    let names = profiles.names().chain(PRESETS.iter().map(|preset| preset.name));
    let fix = match nearest(name, names) {
        Some(meant) => format!("did you mean {meant:?}?"),
        None => "`agentvm policy presets` lists the presets".into(),
    };
    format!("there is no preset or profile {name:?}; {fix}")
}
