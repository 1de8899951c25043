//! `agentvm ls`: prints the sandboxes of all engines.

use std::path::Path;

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::figures::{duration, size};
use super::{Globals, print_json, print_lines, table};
use crate::audit::denied_hosts;
use crate::container::{ContainerData, ContainerInfo, Id, Status};
use crate::plan::BackendKind;
use crate::sandboxes::{self, Sandbox};
use crate::undo::{self, review::has_edits, store::SnapshotStore};

/// As much of an engine's id as the engine shows.
const SHORT_ID_LEN: usize = 12;

/// The arguments of `agentvm ls`.
#[derive(Debug, Args)]
pub struct Ls {
    /// Also the containers that have gone, and left something such as an audit log
    #[arg(short, long)]
    all: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Only the sandbox with this name, or whose id begins so
    pub name: Option<String>,
}

/// One sandbox in the output of `ls`.
#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    id: &'a Id,
    engine: Option<&'a str>,
    profile: Option<&'a str>,
    backend: Option<BackendKind>,
    state: Status,
    memory_bytes: Option<u64>,
    uptime_seconds: Option<u64>,
    guest_memory_mib: Option<u32>,
    vcpus: Option<u8>,
    root: &'a Path,
    has_engine_socket: bool,
    has_snapshots: bool,
    has_review: bool,
    is_suspended: bool,
    blocked_attempts: Option<usize>,
}

impl Ls {
    pub fn run(self, globals: &Globals) -> Result<()> {
        let mut sandboxes = globals.sandboxes()?;
        let mut gone = match self.all {
            true => ContainerData::all(&globals.data_dir()?),
            // A fault in the configuration must not hide what is running.
            false => globals.data_dir().map(|it| undo::with_work(&it)).unwrap_or_default(),
        };
        gone.retain(|(_, info)| sandboxes.iter().all(|it| it.container.record.id != info.id));
        if let Some(name) = &self.name {
            gone.retain(|(_, info)| info.name == *name || info.id.as_str().starts_with(name));
            sandboxes = match sandboxes::find(sandboxes, name) {
                Err(_) if !gone.is_empty() => Vec::new(),
                found => vec![found?],
            };
        }
        let gone = gone.iter().map(|(data, info)| Row::gone(data, info));
        let rows: Vec<_> = gone.chain(sandboxes.iter().map(Row::new)).collect();
        if self.json {
            return print_json(&serde_json::to_string_pretty(&rows)?);
        }
        let header =
            ["NAME", "ID", "ENGINE", "BACKEND", "STATE", "MEMORY", "UPTIME", "BLOCKED", "WARNING"];
        print_lines(table::render(header, rows.iter().map(Row::cells)))
    }
}

impl<'a> Row<'a> {
    fn new(sandbox: &'a Sandbox) -> Self {
        let (record, state) = (&sandbox.container.record, sandbox.container.status());
        let created = humantime::parse_rfc3339(&record.created).ok();
        let age = created.map(|created| created.elapsed().unwrap_or_default().as_secs());
        Self {
            name: &sandbox.name,
            id: &record.id,
            engine: sandbox.engine,
            profile: record.settings.profile.as_ref().map(|profile| &*profile.name),
            backend: Some(record.settings.backend),
            state,
            memory_bytes: crate::usage::memory_bytes(&sandbox.container),
            uptime_seconds: age.filter(|_| state != Status::Stopped),
            guest_memory_mib: Some(record.guest_size().0),
            vcpus: Some(record.guest_size().1),
            root: &sandbox.root,
            has_engine_socket: record.has_engine_socket,
            has_snapshots: SnapshotStore::exists_in(&sandbox.container.data()),
            has_review: has_edits(&sandbox.container.data()),
            is_suspended: state == Status::Stopped && undo::is_suspended(&sandbox.container.data()),
            blocked_attempts: blocked_attempts(&sandbox.container.data()),
        }
    }

    fn gone(data: &ContainerData, info: &'a ContainerInfo) -> Self {
        Self {
            name: &info.name,
            id: &info.id,
            engine: info.engine.as_deref(),
            profile: None,
            backend: None,
            state: Status::Stopped,
            memory_bytes: None,
            uptime_seconds: None,
            guest_memory_mib: None,
            vcpus: None,
            root: &info.root,
            has_engine_socket: false,
            has_snapshots: SnapshotStore::exists_in(data),
            has_review: has_edits(data),
            is_suspended: undo::is_suspended(data) && !sandboxes::stopped::is_removed(info),
            blocked_attempts: blocked_attempts(data),
        }
    }

    fn cells(&self) -> [String; 9] {
        let full_id = self.id.as_str();
        let id = if self.id.is_generated() { &full_id[..SHORT_ID_LEN] } else { full_id };
        let is_stopped = self.state == Status::Stopped;
        let warnings = [
            (self.has_engine_socket, "can control the host through an engine's socket"),
            // Snapshots keep a review open even when all of it has been settled.
            (is_stopped && self.has_review && self.has_snapshots, "may have edits to review"),
            (is_stopped && self.has_review && !self.has_snapshots, "has edits to review"),
            (is_stopped && self.has_snapshots, "has snapshots"),
        ];
        let warnings: Vec<_> = warnings.iter().filter(|it| it.0).map(|it| it.1).collect();
        [
            Some(if self.name == full_id { id } else { self.name }.to_owned()),
            Some(id.to_owned()),
            self.engine.map(str::to_owned),
            self.backend.map(|backend| backend.to_string()),
            Some(if self.is_suspended { "suspended".into() } else { self.state.to_string() }),
            self.memory_bytes.map(size),
            self.uptime_seconds.map(duration),
            self.blocked_attempts.map(|count| count.to_string()),
            Some(warnings.join("; ")).filter(|text| !text.is_empty()),
        ]
        .map(|cell| cell.unwrap_or_else(|| "-".to_owned()))
    }
}

/// `None` without an audit log that can be read.
fn blocked_attempts(data: &ContainerData) -> Option<usize> {
    let folder = Some(data.audit_folder()).filter(|folder| folder.exists())?;
    Some(denied_hosts(&folder, None).ok()?.iter().map(|host| host.attempts).sum())
}
