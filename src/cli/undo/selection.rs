//! The container and the paths that a review command names.

use std::ffi::OsString;

use anyhow::Result;
use clap::Args;

use super::remark;
use crate::cli::Globals;
use crate::undo::NamedContainer;
use crate::undo::review::{exists_in, has_edits};

/// The operands of `diff`, `accept` and `discard`.
#[derive(Debug, Default, Args)]
pub struct Selection {
    /// The container's name or id
    pub name: String,
    /// Only these files, folders and patterns, as git takes them
    #[arg(value_name = "PATH")]
    pub(super) paths: Vec<OsString>,
}

impl Selection {
    pub(super) fn all_of(name: &str) -> Self {
        Self { name: name.into(), paths: Vec::new() }
    }

    pub(super) fn named(&self, globals: &Globals) -> Result<NamedContainer> {
        find(globals, &self.name)
    }
}

pub(super) fn find(globals: &Globals, name: &str) -> Result<NamedContainer> {
    let named = NamedContainer::find(globals.search()?, name, exists_in)?;
    for (_, other) in named.namesakes.iter().filter(|(data, _)| has_edits(data)) {
        remark(format_args!(
            "an earlier {} may have edits; name it as {:.12}, or see `agentvm prune`",
            other.name,
            other.id.as_str()
        ));
    }
    Ok(named)
}
