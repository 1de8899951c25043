//! Furnishes a sandbox's home folder with a copy of the owner's settings, instructions and history.

mod copier;
mod folder;
mod settings;
mod sources;

use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::agent::Agent;
use copier::{Copier, MAX_JSON_BYTES, Offer};
use folder::GuestFolder;
use settings::Settings;
use sources::{Kind, OwnerHome};

const GIT_CONFIG: &str = ".gitconfig";

/// Whose home is copied, where to, and for which project.
pub struct HomeOptions<'a> {
    pub owner_home: &'a Path,
    /// The guest controls all that is in it, and may be running.
    pub sandbox_home: &'a Path,
    pub project: &'a Path,
    /// The name and the placeholder of each key that the sandbox has.
    pub placeholders: &'a [(String, String)],
    /// Their values, which are masked in all that is copied.
    pub keys: &'a [String],
}

/// Brings in what the owner has changed since the last call, and keeps what the guest has changed.
///
/// A file that cannot be copied is only a warning, or a guest could lock its owner out.
pub fn prepare(agent: &Agent, options: &HomeOptions<'_>) -> Result<()> {
    let HomeOptions { owner_home, sandbox_home, project, placeholders, keys } = *options;
    let home = GuestFolder::create(sandbox_home);
    let home = home.with_context(|| format!("open {}", sandbox_home.display()))?;
    // Or the runtime would make the folders above the project's mount, and they would be root's.
    if let Some(place) = project.strip_prefix(owner_home).ok().and_then(Path::to_str) {
        warn_unless(place, home.make_folder(place).map_err(Into::into));
    }
    let mut copier = Copier::new(home);
    let owner = OwnerHome { path: owner_home, project: &project.to_string_lossy(), keys };

    for source in owner.sources(&agent.home) {
        let (path, stamp) = (&*source.path, source.stamp());
        let offer = Offer { path, kind: source.kind, stamp, is_executable: source.is_executable() };
        warn_unless(path, copier.file(offer, || owner.read(&source)));
    }
    for (path, rule) in &agent.home.settings {
        let owners = (!rule.copy.is_empty()).then(|| read_settings(&owner, path));
        let owners = warn_unless(path, owners.unwrap_or_else(|| Ok(Settings::new())));
        // Or the rules that came from a file which cannot be read now would be taken back.
        if owners.is_none() && copier.keep_settings(path) {
            continue;
        }
        let composed =
            settings::compose(rule, owners.unwrap_or_default(), owner.project, placeholders);
        warn_unless(path, copier.settings(path, composed));
    }
    if let Some(text) = git_identity(owner_home, project) {
        let (kind, stamp) = (Kind::Instructions, copier::digest(&text));
        let offer = Offer { path: GIT_CONFIG, kind, stamp, is_executable: false };
        warn_unless(GIT_CONFIG, copier.file(offer, || Ok(Some(text))));
    }
    warn_unless(".agentvm", copier.finish());
    Ok(())
}

fn warn_unless<T>(path: &str, result: Result<T>) -> Option<T> {
    result.inspect_err(|error| log::warn!("~/{path} is not updated in the sandbox: {error:#}")).ok()
}

fn read_settings(home: &OwnerHome<'_>, path: &str) -> Result<Settings> {
    let mut bytes = match folder::read_bounded(&home.path.join(path), 4 * MAX_JSON_BYTES) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Settings::new()),
        result => result?,
    };
    home.mask(&mut bytes);
    settings::parse(path, &bytes)
}

/// A git configuration with only the name and address that the owner commits under in the project.
fn git_identity(home: &Path, project: &Path) -> Option<Vec<u8>> {
    let mut git = Command::new("git");
    git.args(["config", "--null", "--get-regexp", r"^user\.(name|email)$"]);
    let output = git.env("HOME", home).current_dir(project).stdin(Stdio::null()).output().ok()?;
    let found = String::from_utf8_lossy(&output.stdout);
    let lines = ["name", "email"].into_iter().filter_map(|name| {
        let prefix = format!("user.{name}\n");
        let value = found.rsplit('\0').find_map(|it| it.strip_prefix(&prefix))?;
        let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        Some(format!("\t{name} = \"{value}\"\n"))
    });
    let lines: String = lines.collect();
    (!lines.is_empty()).then(|| format!("[user]\n{lines}").into_bytes())
}

#[cfg(test)]
mod tests;
