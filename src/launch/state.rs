//! What `launch` keeps between runs: one private folder for each sandbox, named as its container.
//!
//! | In the folder | Holds |
//! |---|---|
//! | `launch.json` | The [`Record`] |
//! | `home/` | The guest's home folder |
//! | `handover/` | What the runtime [reads](super::handover) at each start |
//! | `authority.1.key` | The key of the CA that the guest trusts |
//! | `in-use` | A lock that each running `launch` [shares](super::session) |

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::engine::EngineName;
use super::project;
use crate::container::FolderLock;
use crate::engine::Client;
use crate::host::paths;
use crate::stored;

const VERSION: u32 = 1;
const MAX_STEM_LEN: usize = 48;

/// Says what a sandbox was made for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub agent: String,
    pub project: PathBuf,
    pub engine: EngineName,
    /// The value of `--image`, if the sandbox was made with one.
    pub image: Option<String>,
    /// The id of the container, once that has an account for the caller.
    pub container: Option<String>,
}

/// One sandbox's folder, which need not exist.
#[derive(Clone, Debug)]
pub struct SandboxFolder {
    pub name: String,
    path: PathBuf,
}

/// The folder that holds those of all the caller's sandboxes.
pub fn root() -> Result<PathBuf> {
    Ok(paths::user_dir("XDG_DATA_HOME", ".local/share")?.join("agentvm/launch"))
}

/// Every sandbox of the caller's whose record can be read, by name.
pub fn all() -> Result<Vec<(SandboxFolder, Record)>> {
    let with_record = |entry: fs::DirEntry| {
        let folder = SandboxFolder::named(entry.file_name().to_str()?).ok()?;
        folder.record().ok()?.map(|record| (folder, record))
    };
    let entries = fs::read_dir(root()?).into_iter().flatten().flatten();
    let mut all: Vec<_> = entries.filter_map(with_record).collect();
    all.sort_by(|a, b| a.0.name.cmp(&b.0.name));
    Ok(all)
}

/// The project of the sandbox with this name or id, if the caller's `launch` made it.
pub fn project_of(name: &str) -> Result<Option<PathBuf>> {
    let all = all()?;
    let has_id = |record: &Record| {
        name.len() >= 4 && record.container.as_ref().is_some_and(|id| id.starts_with(name))
    };
    let by_name = all.iter().find(|(folder, _)| folder.name == name);
    Ok(by_name.or(all.iter().find(|(_, it)| has_id(it))).map(|(_, it)| it.project.clone()))
}

/// The name of the sandbox whose project holds the current folder, if there is one.
/// One that a launch is using comes first.
pub fn of_current_folder() -> Result<Option<String>> {
    let current = std::env::current_dir().context("the current folder has gone; leave it")?;
    let project = project::find(&current, &project::resolved(&paths::home()?));
    let here = all()?.into_iter().filter(|(_, record)| record.project == project);
    let mut here: Vec<_> = here.map(|(folder, _)| folder).collect();
    if here.iter().any(SandboxFolder::is_in_use) {
        here.retain(SandboxFolder::is_in_use);
    }
    let mut names: Vec<_> = here.into_iter().map(|folder| folder.name).collect();
    ensure!(
        names.len() < 2,
        "this project has several sandboxes; name one of {}",
        names.join(", ")
    );
    Ok(names.pop())
}

/// The names that a new sandbox could have, best first: `claude-app`, `claude-app-2` and so on.
pub fn candidate_names(agent: &str, project: &Path) -> impl Iterator<Item = String> {
    let folder = project.file_name().unwrap_or_default().to_string_lossy();
    let words = folder.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let words = [agent].into_iter().chain(words).filter(|word| !word.is_empty());
    let stem: String = words.collect::<Vec<_>>().join("-").chars().take(MAX_STEM_LEN).collect();
    (1..).map(move |number| if number == 1 { stem.clone() } else { format!("{stem}-{number}") })
}

impl SandboxFolder {
    pub fn named(name: &str) -> Result<Self> {
        Client::check_spelling(name)?;
        Ok(Self { name: name.into(), path: root()?.join(name) })
    }

    pub fn record(&self) -> Result<Option<Record>> {
        stored::read(&self.path.join("launch.json"), VERSION)
    }

    pub fn set_record(&self, record: &Record) -> Result<()> {
        stored::write(&self.path.join("launch.json"), VERSION, record)
    }

    /// Makes the folder if need be, and waits until no other `launch` is starting or stopping
    /// the sandbox.
    pub fn lock(&self) -> Result<FolderLock> {
        let make = |path: &Path| DirBuilder::new().recursive(true).mode(0o700).create(path);
        let lock = || {
            make(&self.home()).and(make(&self.handover()))?;
            FolderLock::wait(&File::open(&self.path)?)
        };
        lock().with_context(|| format!("make {}", self.path.display()))
    }

    /// For a sandbox that has never started, and so has nothing of the guest's.
    pub fn remove(&self) {
        let _ = crate::removal::remove_all(&self.path);
    }

    pub fn home(&self) -> PathBuf {
        self.path.join("home")
    }

    pub fn handover(&self) -> PathBuf {
        self.path.join("handover")
    }

    pub fn authority_key(&self) -> PathBuf {
        self.path.join("authority.1.key")
    }

    fn is_in_use(&self) -> bool {
        File::open(self.in_use_lock()).is_ok_and(|file| file.try_lock().is_err())
    }

    pub fn in_use_lock(&self) -> PathBuf {
        self.path.join("in-use")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_sandbox_is_named_for_its_agent_and_project() {
        let names: Vec<_> =
            candidate_names("claude", Path::new("/src/my app.v2")).take(2).collect();
        assert_eq!(names, ["claude-my-app-v2", "claude-my-app-v2-2"]);
        assert_eq!(candidate_names("shell", Path::new("/src/日本")).next().unwrap(), "shell");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_project_gets_a_name_that_engines_take(folder in "\\PC{0,80}") {
            for name in candidate_names("codex", Path::new(&folder)).take(2) {
                prop_assert!(Client::check_spelling(&name).is_ok(), "{name:?}");
            }
        }
    }
}
