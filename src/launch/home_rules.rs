//! The `[home]` table of an agent's file: what the sandbox's home gets from the owner's.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::credentials;

/// All that is copied. Paths are relative to the home folder.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HomeRules {
    /// Files and folders of instructions, which are copied whole.
    pub copy: Vec<String>,
    pub history: Vec<HistoryRule>,
    pub settings: BTreeMap<String, SettingsRule>,
}

/// A file or folder in which the agent keeps its conversations.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HistoryRule {
    pub path: String,
    /// `None` if all of it is this project's.
    pub project: Option<ProjectMark>,
}

/// Where a history that several projects share names the project.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProjectMark {
    /// In this field of each line of JSON.
    EachLine(String),
    /// In this field of each file's first line.
    FirstLine(String),
    /// In this field of the first line that has it. A file with no such line is copied.
    AnyLine(String),
    /// In the file of this name in each subfolder.
    File(String),
}

/// What goes into one JSON or TOML file of settings.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SettingsRule {
    /// The owner's settings to take, with dots between the levels.
    pub copy: Vec<String>,
    pub set: Map<String, Value>,
    /// More to set if the sandbox has the named key.
    pub with_key: BTreeMap<String, Map<String, Value>>,
}

impl HomeRules {
    pub fn check(&self, keys: &[String]) -> Result<()> {
        for path in self.copy.iter().chain(self.history.iter().map(|it| &it.path)) {
            check_path(path, true)?;
        }
        for (path, rule) in &self.settings {
            check_path(path, !rule.copy.is_empty())?;
            ensure!(
                path.ends_with(".json") || path.ends_with(".toml"),
                "the settings in {path:?} cannot be read; name a .json or .toml file"
            );
            for key in rule.with_key.keys() {
                ensure!(keys.contains(key), "{key} is not in `keys`; add it, or remove `with_key`");
            }
        }
        Ok(())
    }
}

fn check_path(path: &str, is_read: bool) -> Result<()> {
    let is_name = |it| matches!(it, Component::Normal(_));
    ensure!(
        !path.is_empty() && Path::new(path).components().all(is_name),
        "{path:?} is not below the home folder; write a path such as \".agent/notes.md\""
    );
    ensure!(
        !expand(path, &[("project_slug", "")]).contains('{'),
        "{path:?} has an unknown variable; a path can use only {{project_slug}}"
    );
    ensure!(
        !is_read || !credentials::is_credential(path.as_ref()),
        "{path:?} usually holds credentials, and is never copied; give the agent a secret instead"
    );
    Ok(())
}

/// Replaces each `{NAME}` that is among `variables`. A value is not searched again.
pub fn expand(text: &str, variables: &[(&str, &str)]) -> String {
    let mut pieces = text.split('{');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let found = variables
            .iter()
            .find_map(|(name, value)| Some([value, piece.strip_prefix(name)?.strip_prefix('}')?]));
        expanded.extend(found.unwrap_or(["{", piece]));
    }
    expanded
}

/// The value at a name with dots between its levels.
pub fn field<'a>(value: &'a Value, name: &str) -> Option<&'a Value> {
    name.split('.').try_fold(value, |value, level| value.get(level))
}
