//! Holds the secrets' values in the broker's memory.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use agentvm_sys::lock;

use super::mask::SecretPatterns;

/// A key that has been replaced may still be good, so it goes on being masked.
const REMEMBERED_VALUES: usize = 4;

/// Holds each secret's value as the secret reader last sent it, and the patterns that mask the
/// secrets in responses.
#[derive(Default)]
pub struct SecretStore(Mutex<Contents>);

/// What the [`SecretStore`]'s lock guards: the current values, the recent ones, and the patterns
/// for all of those.
#[derive(Default)]
struct Contents {
    current: HashMap<String, String>,
    history: HashMap<String, VecDeque<String>>,
    patterns: Arc<SecretPatterns>,
}

impl SecretStore {
    pub fn store(&self, name: String, value: Option<String>) {
        log::debug!(
            target: "network",
            "firewall: the secret {name} is {}",
            if value.is_some() { "set" } else { "withdrawn" },
        );
        let Contents { current, history, patterns } = &mut *lock(&self.0);
        let Some(value) = value else { return drop(current.remove(&name)) };
        let values = history.entry(name.clone()).or_default();
        values.retain(|old| *old != value);
        values.truncate(REMEMBERED_VALUES - 1);
        values.push_front(value.clone());
        current.insert(name, value);
        *patterns = Arc::new(SecretPatterns::new(history.values().flatten().map(String::as_str)));
    }

    pub fn withdraw_all(&self) {
        lock(&self.0).current.clear();
    }

    pub fn value(&self, name: &str) -> Option<String> {
        lock(&self.0).current.get(name).cloned()
    }

    pub fn patterns(&self) -> Arc<SecretPatterns> {
        Arc::clone(&lock(&self.0).patterns)
    }
}
