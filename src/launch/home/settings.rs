//! Composes a file of settings from the owner's, and merges it with what the guest has changed.

use std::collections::HashSet;

use anyhow::{Result, anyhow, ensure};
use serde_json::{Map, Value};

use crate::launch::credentials;
use crate::launch::home_rules::{SettingsRule, expand, field};

pub type Settings = Map<String, Value>;

/// Claude Code remembers a key by this many of its last characters.
const KEY_END_LEN: usize = 20;
const MAX_PRINTED_LEN: usize = 128 << 20;

/// The error quotes nothing of the file, which may hold a key.
pub fn parse(path: &str, bytes: &[u8]) -> Result<Settings> {
    if path.ends_with(".toml") {
        toml_edit::de::from_slice(bytes).map_err(|_| anyhow!("it is not valid TOML"))
    } else {
        serde_json::from_slice(bytes).map_err(|_| anyhow!("it is not plain, valid JSON"))
    }
}

pub fn print(path: &str, settings: &Settings) -> Result<String> {
    ensure!(layout_len(settings, 0) <= MAX_PRINTED_LEN, "it is too large, or too deeply nested");
    if path.ends_with(".toml") {
        Ok(toml_edit::ser::to_string_pretty(settings)?)
    } else {
        Ok(serde_json::to_string_pretty(settings)? + "\n")
    }
}

/// The most that printing can add to the values, if each is given its indent or all the names above
/// it. A small file can ask for gigabytes of those.
fn layout_len(table: &Settings, above: usize) -> usize {
    fn of(value: &Value, above: usize) -> usize {
        above
            + match value {
                Value::Object(table) => layout_len(table, above),
                Value::Array(items) => items.iter().map(|it| of(it, above + 2)).sum(),
                _ => 0,
            }
    }
    table.iter().map(|(name, value)| of(value, above + name.len() + 2)).sum()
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
    let (no_table, mut removed) = (Settings::new(), HashSet::new());
    for name in new.keys().chain(base.keys().filter(|name| !new.contains_key(*name))) {
        let (base, new) = (base.get(name), new.get(name));
        match (guests.get_mut(name), new) {
            _ if base == new => {}
            (guest, Some(new)) if guest.as_deref() == base => {
                guests.insert(name.clone(), new.clone());
            }
            (guest, None) if guest.as_deref() == base => drop(removed.insert(name)),
            (Some(Value::Object(guest)), None | Some(Value::Object(_))) => {
                let [base, new] = [base, new].map(|it| it.and_then(Value::as_object));
                merge(guest, base.unwrap_or(&no_table), new.unwrap_or(&no_table));
            }
            (Some(Value::Array(guest)), None | Some(Value::Array(_))) => {
                let [base, new] = [base, new].map(|it| it.and_then(Value::as_array));
                merge_lists(guest, base.map_or(&[], Vec::as_slice), new.map_or(&[], Vec::as_slice));
            }
            _ => {}
        }
    }
    guests.retain(|name, _| !removed.contains(name));
}

fn merge_lists(guests: &mut Vec<Value>, base: &[Value], new: &[Value]) {
    let [in_base, in_new] = [base, new].map(HashSet::<_>::from_iter);
    guests.retain(|it| in_new.contains(it) || !in_base.contains(it));
    let kept: HashSet<_> = guests.iter().collect();
    let added = new.iter().filter(|it| !in_base.contains(it) && !kept.contains(it));
    guests.extend(added.cloned().collect::<Vec<_>>());
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn table(value: Value) -> Settings {
        Settings::from_iter([("x".into(), value)])
    }

    #[test]
    fn long_lists_that_the_guest_has_forged_are_merged() {
        let mut guests = table(json!(vec![1; 300_000]));
        merge(&mut guests, &table(json!(vec![0; 300_000])), &table(json!([2])));
        assert_eq!(guests["x"].as_array().unwrap()[299_999..], [1, 2]);
    }

    #[test]
    fn a_file_that_would_swell_is_not_printed() {
        let swelling = Settings::from_iter([("k".repeat(1 << 20), json!(vec![json!({}); 200]))]);
        for path in ["a.json", "a.toml"] {
            assert!(print(path, &swelling).is_err() && print(path, &table(json!([1]))).is_ok());
        }
    }
}
