//! `agentvm policy`: checks and prints the profiles and the presets.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use serde_json::json;

use super::output::print_value;
use super::{Globals, print, print_lines, table};
use crate::host::config::Config;
use crate::host::profiles::{self, PRESETS, Preset, Profiles};
use crate::host::{explain, paths};

/// The arguments of `agentvm policy`.
#[derive(Debug, Args)]
#[command(arg_required_else_help = false)]
pub struct Policy {
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

/// The subcommands of `agentvm policy`.
#[derive(Debug, Subcommand)]
enum Command {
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
    /// List the built-in presets, or print one
    Presets {
        /// The preset to print
        name: Option<String>,
    },
    /// Print a profile with all that it extends
    Show {
        /// The profile's name
        name: String,
    },
}

impl Policy {
    pub fn run(self, globals: &Globals) -> Result<()> {
        let Self { json, command } = self;
        match command {
            Command::Check { profile, operands } => check(profile, operands, json, globals),
            Command::List => {
                let (_, profiles) = read(globals.config.as_deref())?;
                let names: Vec<_> = profiles.names().collect();
                if json { print_value(&names) } else { names.iter().try_for_each(print) }
            }
            Command::Presets { name: None } => list_presets(json),
            Command::Presets { name: Some(name) } => {
                let preset = Preset::find(&name).with_context(|| {
                    format!("there is no preset {name:?}; `agentvm policy presets` lists them")
                })?;
                print_toml(preset.text, json)
            }
            Command::Show { name } => {
                let (path, profiles) = read(globals.config.as_deref())?;
                let profile = profiles.get(&name).with_context(|| path.display().to_string())?;
                print_toml(&profiles::to_masked_toml(&profile), json)
            }
        }
    }
}

fn check(
    profile: Option<String>,
    mut operands: Vec<String>,
    json: bool,
    globals: &Globals,
) -> Result<()> {
    let mut take_first = |fits: &dyn Fn(&str) -> bool| {
        operands.first().is_some_and(|first| fits(first)).then(|| operands.remove(0))
    };
    let is_file =
        |word: &str| word.starts_with('/') || word.ends_with(".toml") && !word.contains("://");
    let file = take_first(&is_file).map(PathBuf::from).or_else(|| globals.config.clone());
    let (path, profiles) = read(file.as_deref())?;
    let name = profile.or_else(|| globals.profile());
    let name = name.or_else(|| take_first(&|word| profiles.contains(word)));
    // A bare word before the hosts is more likely a mistyped profile than a service.
    let is_word = |word: &str| !word.contains(['.', ':', ' ', '*']);
    let name =
        name.or_else(|| operands.first().filter(|it| operands.len() > 1 && is_word(it)).cloned());
    let profiles = match name {
        Some(name) => profiles.get(&name).map(|profile| vec![profile]),
        None => profiles.all(),
    };
    let profiles = profiles.with_context(|| path.display().to_string())?;
    if !operands.is_empty() {
        let answers = explain::decisions(&profiles, &operands)?;
        return if json { print_value(&answers) } else { answers.iter().try_for_each(print) };
    }
    let summaries: Vec<_> = profiles.iter().map(explain::Summary::of).collect();
    match json {
        true => print_value(&summaries),
        false => explain::validity(&path, &summaries).iter().try_for_each(print),
    }
}

fn list_presets(json: bool) -> Result<()> {
    let rows = PRESETS.iter().map(|preset| [preset.name, preset.description()].map(String::from));
    if !json {
        return print_lines(table::render(["NAME", "DESCRIPTION"], rows));
    }
    let objects = rows.map(|[name, description]| json!({"name": name, "description": description}));
    print_value(&objects.collect::<Vec<_>>())
}

fn print_toml(text: &str, json: bool) -> Result<()> {
    match json {
        true => print_value(&toml_edit::de::from_str::<serde_json::Value>(text)?),
        false => print_lines(text.trim_end()),
    }
}

fn read(explicit: Option<&Path>) -> Result<(PathBuf, Profiles)> {
    let path = paths::find_config(explicit)?;
    let config = Config::read(&path)?;
    let config =
        config.with_context(|| format!("the configuration {} is missing", path.display()))?;
    config.profiles.check_readable().with_context(|| path.display().to_string())?;
    Ok((path, config.profiles))
}
