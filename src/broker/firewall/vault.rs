//! The secrets' values, as the keeper last gave them.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use agentvm_sys::lock;

use super::mask::Needles;

/// A key that has been replaced may still be good, so it goes on being masked.
const REMEMBERED_VALUES: usize = 4;

#[derive(Default)]
pub struct Vault(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    current: HashMap<String, String>,
    history: HashMap<String, VecDeque<String>>,
    needles: Arc<Needles>,
}

impl Vault {
    pub fn store(&self, name: String, value: Option<String>) {
        let Contents { current, history, needles } = &mut *lock(&self.0);
        let Some(value) = value else { return drop(current.remove(&name)) };
        let values = history.entry(name.clone()).or_default();
        values.retain(|old| *old != value);
        values.truncate(REMEMBERED_VALUES - 1);
        values.push_front(value.clone());
        current.insert(name, value);
        *needles = Arc::new(Needles::new(history.values().flatten().map(String::as_str)));
    }

    pub fn withdraw_all(&self) {
        lock(&self.0).current.clear();
    }

    pub fn value(&self, name: &str) -> Option<String> {
        lock(&self.0).current.get(name).cloned()
    }

    pub fn needles(&self) -> Arc<Needles> {
        Arc::clone(&lock(&self.0).needles)
    }
}
