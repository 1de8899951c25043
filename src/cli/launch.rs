//! Implements `agentvm launch`, which runs a coding agent in a sandbox of the current project.

use std::io::{self, Write};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::json;

use super::globals::Globals;
use super::output::{print, print_json, print_lines};
use crate::host::profiles;
use crate::host::root_sandboxes::is_roots;
use crate::launch::{EngineName, Launch, LaunchOptions};

/// The arguments of `agentvm launch`.
#[derive(Debug, Args)]
pub struct LaunchArgs {
    /// claude, codex, gemini, shell, or an agent of your own
    agent: String,
    /// Arguments that lack the `--` before them.
    #[arg(hide = true)]
    stray: Vec<String>,
    /// The engine to use [default: the first that knows agentvm]
    #[arg(long, value_name = "ENGINE")]
    engine: Option<EngineName>,
    /// An image that has the agent [default: one that is built at the first launch]
    #[arg(long)]
    image: Option<String>,
    /// The sandbox's name [default: AGENT-PROJECT]
    #[arg(long)]
    name: Option<String>,
    /// Print the engine's commands and the profile, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Keep the edits, and end with `agentvm review --json`; or print a dry run as JSON
    #[arg(long)]
    json: bool,
    /// More arguments for the agent; for shell, the command
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<String>,
}

impl LaunchArgs {
    /// Returns the agent's exit status.
    pub fn run(self, globals: &Globals) -> Result<i32> {
        ensure!(
            self.stray.is_empty(),
            "put the agent's arguments after --, as in: agentvm launch {} -- {}",
            self.agent,
            self.stray.join(" ")
        );
        let launch = Launch::plan(&LaunchOptions {
            agent: &self.agent,
            arguments: &self.arguments,
            engine: self.engine,
            image: self.image.as_deref(),
            name: self.name.as_deref(),
            config: globals.config.as_deref(),
            profile: globals.profile().as_deref(),
        })?;
        if self.dry_run {
            return self.print_plan(launch).map(|()| 0);
        }
        let (name, is_rootless) = (launch.name().to_owned(), launch.is_rootless());
        let outcome = launch.run().with_context(|| format!("cannot launch {name}"))?;
        if outcome.is_stopped || self.json {
            self.review(&name, is_rootless, globals)?;
        } else {
            writeln!(io::stderr(), "agentvm: {name} runs on, since another launch is using it")?;
        }
        Ok(outcome.status)
    }

    fn print_plan(&self, launch: Launch) -> Result<()> {
        let name = launch.name().to_owned();
        let (commands, profile) = launch.describe()?;
        let profile = profiles::to_masked_toml(&profile);
        if self.json {
            let [run, exec] = commands;
            let plan = json!({"name": name, "run": run, "exec": exec, "profile": profile});
            return print_json(&format!("{plan:#}"));
        }
        for words in commands {
            print(shlex::try_join(words.iter().map(String::as_str))?)?;
        }
        print_lines(format_args!("\n# The profile\n{}", profile.trim_end()))
    }

    /// In another process, which may have to be root's or the engine's. It says itself why it fails,
    /// and the edits are then kept.
    fn review(&self, name: &str, is_rootless: bool, globals: &Globals) -> Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        // A user's own file says nothing of where root's engine keeps its sandboxes.
        if let Some(config) = globals.config.as_ref().filter(|it| is_rootless || is_roots(it)) {
            command.arg("--config").arg(config);
        }
        command.args(["review", name]);
        if self.json {
            command.arg("--json");
        } else {
            // Standard output is the agent's alone.
            command.stdout(io::stderr());
        }
        command.status().map(drop).with_context(|| {
            format!("the edits are kept for `agentvm review {name}`, which could not be started")
        })
    }
}
