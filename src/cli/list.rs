//! `list`: prints the containers of one state root as runc does.

use anyhow::Result;
use clap::Args;
use nix::unistd::User;

use super::table::{self, Format};
use super::{Globals, print, print_json, print_lines};
use crate::container::{Container, State};

/// The arguments of `agentvm list`.
#[derive(Debug, Args)]
pub struct List {
    /// The form of the output
    #[arg(short, long, default_value = "table")]
    format: Format,
    /// Print only the names
    #[arg(short, long)]
    quiet: bool,
}

impl List {
    pub fn run(self, globals: &Globals) -> Result<()> {
        let store = globals.store()?;
        let is_unused = globals.root.is_none() && !store.root().exists();
        let containers = if is_unused { Vec::new() } else { store.list()? };
        let states: Vec<State<'_>> = containers.iter().map(state_with_owner).collect();
        if self.quiet {
            return states.iter().try_for_each(|state| print(state.id));
        }
        match self.format {
            // As runc does, print null for none.
            Format::Json => print_json(&serde_json::to_string(
                &Some(&states).filter(|states| !states.is_empty()),
            )?),
            Format::Table => print_lines(table::render(
                ["ID", "PID", "STATUS", "BUNDLE", "CREATED", "OWNER"],
                states.into_iter().map(row),
            )),
        }
    }
}

fn state_with_owner(container: &Container) -> State<'_> {
    let uid = container.owner();
    let owner = User::from_uid(uid.into())
        .ok()
        .flatten()
        .map_or_else(|| format!("#{uid}"), |user| user.name);
    State { owner, ..container.state() }
}

fn row(state: State<'_>) -> [String; 6] {
    let State { id, pid, status, bundle, created, owner, .. } = state;
    [
        id.to_string(),
        pid.to_string(),
        status.to_string(),
        bundle.display().to_string(),
        created.to_owned(),
        owner,
    ]
}
