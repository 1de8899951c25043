//! Composes a file of settings from the owner's, and merges it with what the guest has changed.

use anyhow::{Result, anyhow};
use serde_json::{Map, Value};

use crate::launch::credentials;
use crate::launch::home_rules::{SettingsRule, expand, field};

pub type Settings = Map<String, Value>;

/// Claude Code remembers a key by this many of its last characters.
const KEY_END_LEN: usize = 20;

/// The error quotes nothing of the file, which may hold a key.
pub fn parse(path: &str, bytes: &[u8]) -> Result<Settings> {
    if path.ends_with(".toml") {
        toml_edit::de::from_slice(bytes).map_err(|_| anyhow!("it is not valid TOML"))
    } else {
        serde_json::from_slice(bytes).map_err(|_| anyhow!("it is not plain, valid JSON"))
    }
}

pub fn print(path: &str, settings: &Settings) -> Result<String> {
    if path.ends_with(".toml") {
        Ok(toml_edit::ser::to_string_pretty(settings)?)
    } else {
        Ok(serde_json::to_string_pretty(settings)? + "\n")
    }
}

/// What the sandbox's file would hold if the guest never changed it.
pub fn compose(
    rule: &SettingsRule,
    owners: Settings,
    project: &str,
    placeholders: &[(String, String)],
) -> Settings {
    let (mut composed, owners) = (Settings::new(), Value::Object(owners));
    for name in &rule.copy {
        let Some(value) = field(&owners, name) else { continue };
        let nest = |value, level: &str| Value::Object(Map::from_iter([(level.into(), value)]));
        if let Value::Object(one) = without_secrets(&name.rsplit('.').fold(value.clone(), nest)) {
            overlay(&mut composed, &one, &[]);
        }
    }
    overlay(&mut composed, &rule.set, &[("project", project)]);
    for (name, key) in placeholders {
        let Some(more) = rule.with_key.get(name) else { continue };
        let end = key.get(key.len().saturating_sub(KEY_END_LEN)..).unwrap_or(key);
        overlay(&mut composed, more, &[("project", project), ("key", key), ("key_end", end)]);
    }
    composed
}

fn without_secrets(value: &Value) -> Value {
    match value {
        Value::Object(table) => (table.iter())
            .filter(|(name, _)| !credentials::is_secret_setting(name))
            .map(|(name, value)| (name.clone(), without_secrets(value)))
            .collect(),
        Value::Array(items) => items.iter().map(without_secrets).collect(),
        other => other.clone(),
    }
}

fn overlay(settings: &mut Settings, more: &Settings, variables: &[(&str, &str)]) {
    for (name, value) in more {
        match (settings.entry(expand(name, variables)).or_insert(Value::Null), value) {
            (Value::Object(old), Value::Object(new)) => overlay(old, new, variables),
            (old, new) => *old = expanded(new, variables),
        }
    }
}

fn expanded(value: &Value, variables: &[(&str, &str)]) -> Value {
    match value {
        Value::String(text) => expand(text, variables).into(),
        Value::Array(items) => items.iter().map(|it| expanded(it, variables)).collect(),
        Value::Object(table) => table
            .iter()
            .map(|(name, it)| (expand(name, variables), expanded(it, variables)))
            .collect(),
        other => other.clone(),
    }
}

/// Makes in `guests` the changes from `base` to `new`. Where both changed a value, the guest's
/// stays. Lists are merged as sets.
pub fn merge(guests: &mut Settings, base: &Settings, new: &Settings) {
    let (no_table, no_list) = (Settings::new(), Vec::new());
    for name in new.keys().chain(base.keys().filter(|name| !new.contains_key(*name))) {
        let (base, new) = (base.get(name), new.get(name));
        match (guests.get_mut(name), new) {
            _ if base == new => {}
            (guest, Some(new)) if guest.as_deref() == base => {
                guests.insert(name.clone(), new.clone());
            }
            (guest, None) if guest.as_deref() == base => drop(guests.shift_remove(name)),
            (Some(Value::Object(guest)), None | Some(Value::Object(_))) => {
                let [base, new] = [base, new].map(|it| it.and_then(Value::as_object));
                merge(guest, base.unwrap_or(&no_table), new.unwrap_or(&no_table));
            }
            (Some(Value::Array(guest)), None | Some(Value::Array(_))) => {
                let [base, new] =
                    [base, new].map(|it| it.and_then(Value::as_array).unwrap_or(&no_list));
                guest.retain(|it| new.contains(it) || !base.contains(it));
                let added = new.iter().filter(|it| !base.contains(it) && !guest.contains(it));
                guest.extend(added.cloned().collect::<Vec<_>>());
            }
            _ => {}
        }
    }
}
