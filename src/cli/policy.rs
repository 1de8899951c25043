//! `policy`, `allow` and `deny`: check profiles, and change a running sandbox's rules.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};

use super::{Globals, print};
use crate::container::Store;
use crate::host::config::Config;
use crate::host::explain;
use crate::host::paths;
use crate::policy::{Effect, RuleChange};
use crate::{profile, sandboxes};

/// The subcommands of `agentvm policy`.
#[derive(Debug, Subcommand)]
pub enum Policy {
    /// Validate the profiles, and explain what they decide for some hosts
    Check {
        /// Only this profile
        #[arg(long, value_name = "NAME")]
        profile: Option<String>,
        /// HOST, HOST:PORT, a URL or "METHOD URL". A profile's name or a .toml file may come first
        #[arg(value_name = "HOST")]
        operands: Vec<String>,
    },
    /// Print the profiles' names
    List,
}

impl Policy {
    pub fn run(self, globals: &Globals) -> Result<()> {
        let Self::Check { profile, mut operands } = self else {
            let (path, config) = read(globals.config.as_deref())?;
            config.profiles.check_readable().with_context(|| path.display().to_string())?;
            return config.profiles.names().try_for_each(print);
        };
        let mut take_first = |fits: &dyn Fn(&str) -> bool| {
            operands.first().is_some_and(|first| fits(first)).then(|| operands.remove(0))
        };
        let is_file =
            |word: &str| word.starts_with('/') || word.ends_with(".toml") && !word.contains("://");
        let file = take_first(&is_file).map(PathBuf::from).or_else(|| globals.config.clone());
        let (path, config) = read(file.as_deref())?;
        let name = profile.or_else(|| globals.profile());
        let name = name.or_else(|| take_first(&|word| config.profiles.contains(word)));
        // A bare word before the hosts is more likely a mistyped profile than a service.
        let is_word = |word: &str| !word.contains(['.', ':', ' ', '*']);
        let name = name
            .or_else(|| operands.first().filter(|it| operands.len() > 1 && is_word(it)).cloned());
        let profiles = match name {
            Some(name) => config.profiles.get(&name).map(|profile| vec![profile]),
            None => config.profiles.all(),
        };
        let profiles = &profiles.with_context(|| path.display().to_string())?;
        let lines = match operands.is_empty() {
            true => explain::validity(&path, profiles),
            false => explain::decisions(profiles, &operands)?,
        };
        lines.iter().try_for_each(print)
    }
}

fn read(explicit: Option<&Path>) -> Result<(PathBuf, Config)> {
    let path = paths::find_config(explicit)?;
    let config = Config::read(&path)?;
    let config =
        config.with_context(|| format!("the configuration {} is missing", path.display()))?;
    Ok((path, config))
}

/// The arguments of `agentvm allow` and `agentvm deny`.
#[derive(Debug, Args)]
pub struct ChangeRules {
    /// The container's name, or the start of its id
    pub name: String,
    /// As in a profile
    #[arg(value_name = "RULE", required = true)]
    rules: Vec<String>,
}

impl ChangeRules {
    pub fn run(self, effect: Effect, globals: &Globals) -> Result<()> {
        let changes = self.rules.iter().map(|rule| Ok(RuleChange { effect, rule: rule.parse()? }));
        let changes = changes.collect::<Result<_>>()?;
        let sandbox = sandboxes::find(globals.sandboxes()?, &self.name)?;
        profile::change_rules(
            &Store::new(sandbox.root).lock(&sandbox.container.record.id)?,
            changes,
        )
    }
}
