//! `suspend` and `fork`.

use anyhow::Result;
use clap::Args;
use serde_json::json;

use crate::cli::figures;
use crate::cli::output::print_value;
use crate::cli::{Globals, print};
use crate::undo::NamedContainer;
use crate::undo::commands::copies::{self, ForkedMount, Suspended};

/// The arguments of `agentvm suspend`.
#[derive(Debug, Args)]
pub struct Suspend {
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    /// The container's name or id
    pub name: String,
}

impl Suspend {
    pub fn run(&self, globals: &Globals) -> Result<()> {
        let name = &self.name;
        match copies::suspend(NamedContainer::find(globals.search()?, name, |_| true)?)? {
            Suspended::Already if self.json => {
                print_value(&json!({"already": true, "size_bytes": null}))
            }
            Suspended::Now { size, .. } if self.json => {
                print_value(&json!({"already": false, "size_bytes": size}))
            }
            Suspended::Already => print(format_args!("{name} is suspended already")),
            Suspended::Now { size, client } => {
                let start =
                    client.map_or("its next start".into(), |it| format!("`{it} start {name}`"));
                print(format_args!(
                    "suspended {name} in {}; {start} resumes it",
                    figures::size(size)
                ))
            }
        }
    }
}

/// The arguments of `agentvm fork`.
#[derive(Debug, Args)]
pub struct Fork {
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    /// The container's name or id
    pub name: String,
    /// The copy's name
    #[arg(value_name = "NEWNAME")]
    new_name: String,
}

impl Fork {
    pub fn run(&self, globals: &Globals) -> Result<()> {
        let named = NamedContainer::find(globals.search()?, &self.name, |_| true)?;
        let mounts = copies::fork(&named, &self.new_name)?;
        if self.json {
            let mounts = mounts.iter().map(|it| {
                json!({"destination": it.destination, "source": it.source, "shared": !it.is_under_review})
            });
            return print_value(&json!({"name": self.new_name, "mounts": Vec::from_iter(mounts)}));
        }
        print(format_args!("forked {} as {}", self.name, self.new_name))?;
        if mounts.is_empty() {
            return print("they share no mounts");
        }
        mounts.iter().map(describe).try_for_each(print)
    }
}

fn describe(ForkedMount { destination, source, is_under_review }: &ForkedMount) -> String {
    match is_under_review {
        true => format!(
            "not shared: {destination} is under review, and each has its own edits to {source}"
        ),
        false => format!(
            "shared: both have {source} at {destination}, and each sees what the other writes"
        ),
    }
}
