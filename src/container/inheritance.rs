//! What a container that is being created takes over from its [`ContainerData`] folder.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::bundle::Bundle;
use super::data::Lock;
use super::{ContainerData, Id, guard, hide, tracked};
use crate::plan::Settings;
use crate::snapshot::SnapshotStore;

#[derive(Default)]
pub struct Inheritance {
    pub shelf: Option<SnapshotStore>,
    /// The folders of its mounts under review.
    pub reviewed: Vec<PathBuf>,
    _lock: Option<Lock>,
}

impl Inheritance {
    /// Changes the plan to suit. A container with no profile and no snapshots pays for one `stat`.
    pub fn take(id: &Id, bundle: &mut Bundle, settings: &Settings) -> Result<Self> {
        let (kept, profile) =
            (ContainerData::new(&settings.data_dir, id), settings.profile.as_ref());
        if let Some(profile) = profile {
            hide::check_hidden(&bundle.plan.view, profile)?;
            tracked::refuse_hidden(&bundle.plan.view, profile)?;
            // Before any copy takes a mount's place.
            guard::refuse_visible_secrets(&profile.policy, &bundle.plan.view)
                .with_context(|| format!("profile {}", profile.name))?;
        }
        let reviewing = profile.filter(|profile| profile.reviews());
        if reviewing.is_none() && !kept.exists() {
            return Ok(Self::default());
        }
        let _lock = Some(kept.lock()?);
        let mend = || format!("to start afresh, run `agentvm snapshot --rm --all {id}`");
        let mut shelf = SnapshotStore::open(kept.path()).with_context(mend)?;
        shelf.claim(&bundle.plan.view.root)?;
        if let Some(pending) = shelf.pending() {
            let (shape, _) =
                shelf.load(shelf.find(&pending.label)?, settings).with_context(mend)?;
            bundle.resize(shape, settings)?;
        }
        let reviewed = reviewing.map(|it| kept.put_under_review(&mut bundle.plan, it));
        Ok(Self { shelf: Some(shelf), reviewed: reviewed.transpose()?.unwrap_or_default(), _lock })
    }

    /// Whether the container is to go on from a snapshot when it is started.
    pub fn has_guest(&self) -> bool {
        self.shelf.as_ref().is_some_and(|shelf| shelf.pending().is_some())
    }
}
