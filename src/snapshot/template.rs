//! Builds and caches templates, which are snapshots of a guest that has booted and knows nothing of
//! any container.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use agentvm_sys::errors::one_line;
use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::format::{Draft, Host, SavedGuest};
use super::temporary_guest;
use super::working_set::record_working_set;
use crate::machine::{self, BootSource, Image, MachineClient};
use crate::plan::{BackendKind, Settings, Shape};

/// One serves every container, but an upgrade or another configuration needs its own. Past this
/// many, the one that was used longest ago makes room.
const MAX_TEMPLATES: usize = 8;

/// The template that can grow to this shape, which is built if need be. The caller has one thread.
///
/// Gives [`BootSource::Boot`] if templates are off, the backend cannot save, or the cache cannot be
/// written. A guest that does not boot is an error.
pub fn template(settings: &Settings, shape: Shape) -> Result<BootSource> {
    // Booting explains what is wrong with a kernel.
    let kernel = fs::metadata(&settings.kernel);
    let (true, Ok(kernel), Some(shape)) = (settings.templates, kernel, shape.template()) else {
        return Ok(BootSource::Boot);
    };
    let host = Host::this(settings)?;
    let path = folder(settings).join(name(&host, &kernel, shape)?);
    if let Ok(boot_source) = open(&path, &host, shape) {
        return Ok(boot_source);
    }
    if !machine::can_save(settings)? {
        return Ok(BootSource::Boot);
    }

    let machine = machine::prepare(settings, shape, BootSource::Boot)?;
    let find_or_build = || {
        let _lock = lock(&folder(settings))?;
        // Another start may have built it while we waited.
        open(&path, &host, shape).or_else(|reason| {
            log::debug!("building a template, since {}", one_line(&reason));
            make_room(&folder(settings))?;
            let draft = Draft::create(path.clone())?;
            temporary_guest::run(machine, Some((draft.file(), MachineClient::save)), |guest| {
                guest.await_hello()?;
                guest.quiesce()
            })?;
            if settings.backend == BackendKind::Kvm
                && let Err(error) = record_working_set(settings, shape, draft.file())
            {
                log::warn!(
                    "starts will be slower, since the template's working set was not recorded: {}",
                    one_line(&error)
                );
            }
            draft.finish(host.clone(), shape)?;
            draft.publish()?;
            open(&path, &host, shape)
        })
    };
    match find_or_build() {
        Err(error) if !error.is::<temporary_guest::GuestFailed>() => {
            log::warn!("booting, since {} cannot be kept: {}", path.display(), one_line(&error));
            Ok(BootSource::Boot)
        }
        outcome => outcome,
    }
}

/// The template that can grow to this shape, if there is one already.
pub fn existing(settings: &Settings, host: &Host, shape: Shape) -> Option<Image> {
    let shape = shape.template()?;
    let name = name(host, &fs::metadata(&settings.kernel).ok()?, shape).ok()?;
    match open(&folder(settings).join(name), host, shape).ok()? {
        BootSource::Snapshot(image) => Some(image),
        BootSource::Boot => None,
    }
}

/// Reads every template in full, and removes those that are damaged. Returns how many were.
pub fn remove_damaged_templates(settings: &Settings) -> Result<usize> {
    let folder = folder(settings);
    let _lock = lock(&folder)?;
    let is_sound = |path: &Path| match SavedGuest::open(path) {
        Ok(Some(snapshot)) => snapshot.check_content().is_ok(),
        _ => false,
    };
    let damaged: Vec<_> = entries(&folder)?.into_iter().filter(|path| !is_sound(path)).collect();
    damaged.iter().try_for_each(fs::remove_file)?;
    Ok(damaged.len())
}

fn folder(settings: &Settings) -> PathBuf {
    settings.cache_dir.join("templates")
}

/// Names all that a template depends on. Our own program stands for guest-init and the backend, and
/// the host's kernel for what KVM offers. Files go by their metadata: hashing them would be slow.
fn name(host: &Host, kernel: &Metadata, shape: Shape) -> Result<String> {
    let program = fs::metadata("/proc/self/exe").context("examine our own program")?;
    let files = [kernel, &program].map(|f| (f.ino(), f.size(), f.mtime(), f.mtime_nsec()));
    let system = rustix::system::uname();
    let inputs = (host.identity(), files, system.release().to_bytes());
    let digest = Sha256::digest(serde_json::to_vec(&inputs)?);
    Ok(format!("{}m-{}c-{digest:.16x}", shape.max_memory_mib(), shape.vcpus))
}

fn open(path: &Path, host: &Host, shape: Shape) -> Result<BootSource> {
    let snapshot = SavedGuest::open(path)?.context("the template is missing")?;
    // Whoever can read a template knows what its clones share, such as the kernel's secrets.
    ensure!(is_private(&snapshot.file().metadata()?), "the template is not private to this user");
    ensure!(snapshot.shape() == shape, "the template has another size of VM");
    snapshot.check_host(host)?;
    snapshot.into_origin()
}

fn is_private(file: &Metadata) -> bool {
    file.uid() == rustix::process::geteuid().as_raw() && file.mode() & 0o077 == 0
}

/// Makes the folder if need be, and waits until no other command is changing it.
fn lock(folder: &Path) -> Result<File> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let lock = File::open(folder)?;
    ensure!(is_private(&lock.metadata()?), "{} is not private to this user", folder.display());
    lock.lock()?;
    Ok(lock)
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

/// Removes what killed builds left, and enough templates for one more. Their clones run on.
fn make_room(folder: &Path) -> io::Result<()> {
    let is_draft = |path: &PathBuf| path.extension().is_some_and(|end| end == Draft::EXTENSION);
    let (drafts, mut templates): (Vec<_>, Vec<_>) =
        entries(folder)?.into_iter().partition(is_draft);
    let last_use = |file: Metadata| file.atime().max(file.mtime());
    templates.sort_by_cached_key(|path| fs::symlink_metadata(path).map_or(0, last_use));
    templates.truncate(templates.len().saturating_sub(MAX_TEMPLATES - 1));
    drafts.into_iter().chain(templates).try_for_each(fs::remove_file)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::FileTimes;
    use std::time::{Duration, SystemTime};

    #[test]
    fn drafts_and_the_longest_unused_make_room() {
        let folder = tempfile::tempdir().unwrap();
        let path = |day: usize| folder.path().join(format!("{day:02}"));
        for day in 0..MAX_TEMPLATES + 2 {
            let time = SystemTime::UNIX_EPOCH + Duration::from_hours(24 * day as u64);
            let times = FileTimes::new().set_accessed(time).set_modified(SystemTime::UNIX_EPOCH);
            File::create(path(day)).unwrap().set_times(times).unwrap();
        }
        File::create(folder.path().join("new.draft")).unwrap();

        make_room(folder.path()).unwrap();

        let mut left = entries(folder.path()).unwrap();
        left.sort();
        assert_eq!(left, (3..MAX_TEMPLATES + 2).map(path).collect::<Vec<_>>());
    }
}
