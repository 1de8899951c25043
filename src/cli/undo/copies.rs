//! `suspend` and `fork`, which each need the container's engine.

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::remark;
use crate::cli::figures::size;
use crate::cli::{Globals, print};
use crate::container::{Container, Label, Store};
use crate::host::engines::client::Client;
use crate::progress::Progress;
use crate::snapshot::Shelf;
use crate::undo::Subject;

#[derive(Debug, Args)]
pub struct Suspend {
    /// The container's name or id
    pub name: String,
}

impl Suspend {
    pub fn run(&self, globals: &Globals) -> Result<()> {
        let name = &self.name;
        let subject = Subject::find(globals.search()?, name, |_| true)?;
        if subject.container.is_none() && Shelf::open(subject.kept.path())?.pending().is_some() {
            return print(format_args!("{name} is suspended already"));
        }
        let (container, label) = (subject.running()?, subject.label.clone());
        ensure!(
            label.engine.as_deref() != Some("kubernetes"),
            "Kubernetes never starts a container again"
        );
        let engine = Client::of(&label)?;
        ensure!(
            !engine.as_ref().is_some_and(Client::is_removed_when_stopped),
            "it was run with --rm, so stopping would remove it; use `agentvm snapshot` or `fork`"
        );
        let point = container.suspend()?;
        // The engine has the container deleted, which waits for our locks.
        drop(subject);
        if engine.as_ref().is_none_or(|engine| engine.kill().is_err()) {
            Store::new(label.root).open(&label.id).map_or(Ok(()), |container| container.end())?;
        }
        let start =
            engine.map_or("its next start".into(), |it| format!("`{} start {name}`", it.program()));
        print(format_args!("suspended {name} in {}; {start} resumes it", size(point.size)))
    }
}

#[derive(Debug, Args)]
pub struct Fork {
    /// The container's name or id
    pub name: String,
    /// The copy's name
    #[arg(value_name = "NEWNAME")]
    new_name: String,
}

impl Fork {
    pub fn run(&self, globals: &Globals) -> Result<()> {
        let subject = Subject::find(globals.search()?, &self.name, |_| true)?;
        let container = subject.running()?;
        let engine =
            Client::of(&subject.label)?.context("only Docker and Podman can make a copy")?;
        engine.check_copy(&self.new_name)?;
        let (offspring, image) =
            container.fork(|| Progress::new("copying the rootfs").during(|| engine.commit()))?;

        let start_copy = || -> Result<_> {
            let copy = engine.create_copy(&self.new_name, &image)?;
            let label = Label {
                id: copy.id().parse()?,
                name: self.new_name.clone(),
                ..subject.label.clone()
            };
            let kept = offspring.bequeath(&label).inspect_err(|_| copy.remove())?;
            Progress::new("starting the copy").during(|| copy.start()).inspect_err(|_| {
                copy.remove();
                let _ = kept.remove();
            })?;
            Ok(copy)
        };
        let copy = start_copy().inspect_err(|_| engine.remove_image(&image))?;
        self.report(container, &engine, &copy)
    }

    fn report(&self, container: &Container, original: &Client, copy: &Client) -> Result<()> {
        let reviewed = container.reviewed_mounts()?;
        let mut lines = vec![format!("forked {} as {}", self.name, self.new_name)];
        for (destination, source) in copy.mounts() {
            lines.push(if reviewed.iter().any(|it| it.as_os_str() == destination) {
                format!(
                    "not shared: {destination} is under review, and each has its own \
                     edits to {source}"
                )
            } else if original.mounts().any(|mount| mount == (destination, source)) {
                format!(
                    "shared: both have {source} at {destination}, and each sees what the \
                     other writes"
                )
            } else {
                let name = &self.new_name;
                remark(format_args!("warning: {name} has a new volume at {destination}"));
                continue;
            });
        }
        if lines.len() == 1 {
            lines.push("they share no mounts".into());
        }
        lines.iter().try_for_each(print)
    }
}
