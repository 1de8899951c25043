//! `suspend` and `fork`, which each need the container's engine.

use std::time::SystemTime;

use agentvm_sys::signal::Interrupts;
use anyhow::{Context, Result, anyhow};

use crate::container::{ContainerData, ContainerInfo, Id};
use crate::engine::{self, Client, CopyRequest, Engine};
use crate::progress::Progress;
use crate::undo::fork::{self, ForkedGuest, WEAKER_COPY};
use crate::undo::live::LiveContainer;
use crate::undo::named::NamedContainer;
use crate::undo::store::SnapshotStore;
use crate::undo::{review, snapshots};

/// The repository of the images that copies are made from.
const IMAGES: &str = "localhost/agentvm-fork";
/// A tag has at most 128 characters.
const MAX_NAME_IN_TAG: usize = 100;

/// What `suspend` has done.
pub enum Suspended {
    Already,
    Now {
        size: u64,
        /// The command whose `start` resumes the container, if it is known.
        client: Option<&'static str>,
    },
}

/// Saves the guest for the container's next start, and has the container stopped.
pub fn suspend(named: NamedContainer) -> Result<Suspended> {
    if named.container.is_none() && SnapshotStore::open(named.data.path())?.pending().is_some() {
        return Ok(Suspended::Already);
    }
    let (container, info) = (named.running()?, named.info.clone());
    let engine = engine::of(&info);
    engine.map_or(Ok(()), |engine| engine.check_restart(&info))?;
    let size = snapshots::suspend(container)?.size;
    // The engine has the container deleted, which waits for our locks.
    drop(named);
    if engine.is_none_or(|engine| engine.stop(&info).is_err()) {
        engine::end(&info)?;
    }
    let client = engine.and_then(|engine| engine.client()).map(|client| client.program);
    Ok(Suspended::Now { size, client })
}

/// A mount that the original and the copy both have.
pub struct ForkedMount {
    pub destination: String,
    /// The host's path, or the volume's name.
    pub source: String,
    /// Each container then has its own edits. Otherwise each sees what the other writes.
    pub is_under_review: bool,
}

/// Starts a copy of a running container. After a failure or an interrupt, no container or image is left.
pub fn fork(named: &NamedContainer, name: &str) -> Result<Vec<ForkedMount>> {
    let (container, id) = (named.running()?, &named.info.id);
    let (engine, client) = engine::of(&named.info)
        .and_then(|engine| Some((engine, engine.client()?)))
        .context("only Docker and Podman can make a copy")?;
    client.check_name(name)?;
    let details = client.inspect(id)?;
    engine.check_copy(&details)?;
    let reviewed = review::reviewed_mounts(&container)?;
    let mounts = details.mounts().map(|(destination, source)| ForkedMount {
        is_under_review: reviewed.iter().any(|it| it.as_os_str() == destination),
        destination: destination.into(),
        source: source.into(),
    });

    let (image, interrupts) = (&image_for(name)?, Interrupts::defer()?);
    let create = || {
        interrupts.check()?;
        // A commit can take minutes, in which the original may have left a network.
        let (original, spec) = (&client.inspect(id)?, &fork::present_spec(&container)?);
        engine.copy(&CopyRequest { original, spec, name, image })
    };
    let info = ContainerInfo { name: name.into(), ..named.info.clone() };
    start_copy(container, (engine, client), image, info, create, &interrupts)
        .inspect_err(|_| drop(client.remove_image(image)))?;
    Ok(mounts.collect())
}

/// A new name each time, or an older copy's image would lose its tag.
fn image_for(name: &str) -> Result<String> {
    let name: String = name.chars().take(MAX_NAME_IN_TAG).collect();
    let time = SystemTime::UNIX_EPOCH.elapsed()?.as_millis();
    Ok(format!("{IMAGES}:{name}-{time}"))
}

fn start_copy(
    original: LiveContainer<'_>,
    (engine, client): (&dyn Engine, Client),
    image: &str,
    info: ContainerInfo,
    create: impl FnOnce() -> Result<Id>,
    interrupts: &Interrupts,
) -> Result<()> {
    let commit = || Progress::new("copying the rootfs").during(|| engine.commit(&info.id, image));
    let guest = ForkedGuest::save(original, commit)?;
    let info = ContainerInfo { id: create()?, ..info };
    let start = || Progress::new("starting the copy").during(|| client.start(&info.id));
    let finish = || {
        guest.assign_to(&info, image)?;
        start().map_err(own_refusal)?;
        Ok(interrupts.check()?)
    };
    finish().inspect_err(|_| {
        // A copy that stays keeps its folder, by which its next start is checked too.
        if client.remove(&info.id).is_ok() || client.inspect(&info.id).is_err() {
            let _ = ContainerData::new(&original.record.settings.data_dir, &info.id).remove();
        }
    })
}

/// The runtime's refusal of a weaker copy, without the words that the engine has put around it.
fn own_refusal(error: anyhow::Error) -> anyhow::Error {
    let text = error.to_string();
    let Some((_, rest)) = text.split_once(WEAKER_COPY) else { return error };
    anyhow!("{WEAKER_COPY}{}", rest.split(": ").next().unwrap_or(rest))
}
