//! Finds the keys for a launch: in the caller's environment, in a private file, or by asking.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::agent::Agent;
use crate::atomic_file;
use crate::policy::{Secret, SecretSource};
use crate::profile::{parse_secret, read_secret};

/// The keys that the caller has, by the names of their variables.
pub struct Keys {
    /// Those that were in the environment. No program that `launch` runs inherits them.
    pub given: BTreeMap<String, String>,
    /// Holds a file for each stored key. An empty one says that the owner will log in inside.
    folder: PathBuf,
}

fn variable(secret: &Secret) -> Option<&str> {
    match &secret.source {
        SecretSource::Env(name) => Some(name),
        SecretSource::File(_) | SecretSource::Command { .. } => None,
    }
}

/// The variables that can hold the agent's own key, best first.
fn choices<'a>(agent: &Agent, secrets: &'a [Secret]) -> Vec<&'a str> {
    let secret = |name: &String| secrets.iter().find(|secret| secret.name == *name);
    agent.keys.iter().filter_map(secret).filter_map(variable).collect()
}

impl Keys {
    /// Takes the variables that `secrets` name out of this process's environment.
    pub fn take(config_dir: &Path, secrets: &[Secret]) -> Result<Self> {
        let mut given = BTreeMap::new();
        for name in secrets.iter().filter_map(variable) {
            let value = agentvm_sys::process::take_variable(name)?.unwrap_or_default();
            if !value.trim_ascii().is_empty() {
                given.insert(name.into(), parse_secret(&value).context(format!("${name}"))?);
            }
        }
        Ok(Self { given, folder: config_dir.join("keys") })
    }

    pub fn has(&self, name: &str) -> bool {
        self.given.contains_key(name) || self.is_stored(name)
    }

    fn is_stored(&self, name: &str) -> bool {
        self.folder.join(name).metadata().is_ok_and(|file| file.len() > 0)
    }

    /// The one of the agent's keys that is to be used. The environment comes first.
    fn choose<'a>(&self, choices: &[&'a str]) -> Option<&'a str> {
        let given = choices.iter().find(|name| self.given.contains_key(**name));
        given.or(choices.iter().find(|name| self.is_stored(name))).copied()
    }

    /// The variable to ask for, if the agent has no key and the owner has never been asked.
    pub fn missing<'a>(&self, agent: &Agent, secrets: &'a [Secret]) -> Option<&'a str> {
        let has_own_source =
            |secret: &Secret| agent.keys.contains(&secret.name) && variable(secret).is_none();
        let choices = choices(agent, secrets);
        let is_settled = secrets.iter().any(has_own_source)
            || self.choose(&choices).is_some()
            || choices.iter().any(|name| self.folder.join(name).exists());
        choices.first().copied().filter(|_| !is_settled)
    }

    /// Asks on the terminal, with no echo, and stores the answer.
    pub fn ask(&self, agent: &Agent, name: &str) -> Result<()> {
        let path = self.folder.join(name);
        writeln!(io::stderr(), "{}", agentvm_sys::errors::printable(agent.key_help.trim()))?;
        writeln!(io::stderr(), "The key is saved in {}, and never enters the VM.", path.display())?;
        let answer = rpassword::prompt_password(format!("{name} (or Enter to log in inside): "))?;
        let key =
            if answer.trim().is_empty() { String::new() } else { parse_secret(answer.as_bytes())? };
        let fill = |file: &mut File| file.write_all(key.as_bytes()).and(file.sync_data());
        (DirBuilder::new().recursive(true).mode(0o700).create(&self.folder))
            .and_then(|()| atomic_file::replace(&path, &path.with_extension("new"), 0o600, fill))
            .with_context(|| format!("write {}", path.display()))
    }

    /// The values that can be had without running a command.
    pub fn values(&self, secrets: &[Secret]) -> Vec<String> {
        let stored = secrets.iter().filter_map(|secret| match &secret.source {
            SecretSource::File(file) => read_secret(file).ok(),
            SecretSource::Env(_) | SecretSource::Command { .. } => None,
        });
        stored.chain(self.given.values().cloned()).collect()
    }

    /// Leaves the agent only its best key, and points the secrets whose keys are stored at their
    /// files. A secret with no key is an error.
    pub fn apply(&self, agent: &Agent, secrets: &mut Vec<Secret>) -> Result<()> {
        let choices = choices(agent, secrets);
        let chosen = self.choose(&choices);
        let unused: Vec<String> =
            choices.iter().filter(|name| Some(**name) != chosen).map(|&name| name.into()).collect();
        secrets.retain(|secret| variable(secret).is_none_or(|it| !unused.iter().any(|n| n == it)));
        for secret in secrets {
            let Some(name) = variable(secret).filter(|it| !self.given.contains_key(*it)) else {
                continue;
            };
            let file = self.folder.join(name);
            ensure!(
                self.is_stored(name),
                "the secret {} has no key; export ${name}, or put it in {}",
                secret.name,
                file.display()
            );
            secret.source = SecretSource::File(file);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::profiles::{Layer, Stack};

    const KEY: &str = "ANTHROPIC_API_KEY";
    const TOKEN: &str = "CLAUDE_CODE_OAUTH_TOKEN";

    /// The sources that Claude Code's secrets end up with, and the variable that is asked for.
    fn settle(given: &[&str], stored: &[(&str, &str)]) -> (Vec<String>, Option<String>) {
        let folder = tempfile::tempdir().unwrap();
        stored
            .iter()
            .for_each(|(name, key)| std::fs::write(folder.path().join(name), key).unwrap());
        let given = given.iter().map(|&name| (name.into(), "key".into())).collect();
        let keys = Keys { given, folder: folder.path().into() };
        let agent = Agent::load("claude", folder.path()).unwrap();
        let mut stack = Stack::default();
        stack.push(Layer::extending(&agent.extends), &Default::default()).unwrap();
        let mut secrets = stack.finish("test", |_| true).unwrap().policy.secrets;
        let missing = keys.missing(&agent, &secrets).map(str::to_owned);
        keys.apply(&agent, &mut secrets).unwrap();
        let describe = |it: &Secret| {
            format!("{} {}", if variable(it).is_some() { "given" } else { "stored" }, it.name)
        };
        (secrets.iter().map(describe).collect(), missing)
    }

    #[test]
    fn the_environment_comes_before_a_stored_key_and_only_one_is_used() {
        assert_eq!(settle(&[TOKEN, KEY], &[]), (vec![format!("given {KEY}")], None));
        assert_eq!(settle(&[TOKEN], &[(KEY, "old")]), (vec![format!("given {TOKEN}")], None));
        assert_eq!(settle(&[], &[(KEY, "old")]), (vec![format!("stored {KEY}")], None));
    }

    #[test]
    fn the_owner_is_asked_only_once() {
        assert_eq!(settle(&[], &[]), (vec![], Some(KEY.into())));
        assert_eq!(settle(&[], &[(KEY, "")]), (vec![], None));
    }
}
