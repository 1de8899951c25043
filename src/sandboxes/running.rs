//! Lists the caller's containers in the state roots, whichever engine made them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::container::{Container, NotFound, Store};
use crate::engine;
use crate::jail::caller;

/// A shorter start of an id could well be meant as the name of another container.
const MIN_PREFIX_LEN: usize = 4;

/// A container in a state root, with what its engine calls it.
pub struct Sandbox {
    pub container: Container,
    /// `None` if it was made by hand.
    pub engine: Option<&'static str>,
    /// What its user calls it, or else its id.
    pub name: String,
    pub root: PathBuf,
}

/// The state roots in use. A monitor is a fork of `create`, so its arguments still name its root.
pub fn roots_in_use() -> impl Iterator<Item = PathBuf> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.filter_map(|process| root_in(&fs::read(process.path().join("cmdline")).ok()?))
}

fn root_in(command_line: &[u8]) -> Option<PathBuf> {
    let mut words = command_line.split(|&byte| byte == 0);
    let program = Path::new(OsStr::from_bytes(words.next()?)).file_name()?;
    program.as_bytes().starts_with(b"agentvm").then_some(())?;
    let root = match words
        .find_map(|word| word.strip_prefix(b"--root").filter(|rest| !rest.starts_with(b"less")))?
    {
        b"" => words.next()?,
        joined => joined.strip_prefix(b"=")?,
    };
    Some(PathBuf::from(OsStr::from_bytes(root))).filter(|root| root.is_absolute())
}

/// The sandboxes in those of `roots` that are the caller's, oldest first.
pub fn list(roots: impl IntoIterator<Item = PathBuf>) -> Result<Vec<Sandbox>> {
    let caller = rustix::process::geteuid().as_raw();
    let is_ours =
        |root: &PathBuf| root.metadata().is_ok_and(|it| it.is_dir() && it.uid() == caller);
    let by_real_path = |root: PathBuf| Some((root.canonicalize().ok().filter(is_ours)?, root));
    let roots: BTreeMap<_, _> = roots.into_iter().filter_map(by_real_path).collect();
    // A root gets stored, and in rootless Docker's namespaces `/run` has links that only they can follow.
    let keeps_links = caller::in_user_namespace();
    let mut sandboxes = Vec::new();
    for (real_path, as_given) in roots {
        let root = if keeps_links { as_given } else { real_path };
        for container in Store::new(root.clone()).list()? {
            let record = &container.record;
            let (engine, identity) = engine::identify(&record.into()).unzip();
            let name = identity.and_then(|it| it.name).unwrap_or_else(|| record.id.to_string());
            let engine = engine.map(|engine| engine.name());
            sandboxes.push(Sandbox { container, engine, name, root: root.clone() });
        }
    }
    sandboxes.sort_by(|a, b| a.container.record.created.cmp(&b.container.record.created));
    Ok(sandboxes)
}

/// The one with this id, else this name, else an id that begins so.
pub fn find(mut sandboxes: Vec<Sandbox>, wanted: &str) -> Result<Sandbox> {
    let names: Vec<_> =
        sandboxes.iter().map(|it| (it.container.record.id.as_str(), &*it.name)).collect();
    let index = choose(&names, wanted)?;
    Ok(sandboxes.swap_remove(index))
}

/// Whether `wanted` is this id or name, or so much of the id that it cannot be meant otherwise.
pub fn surely_names(wanted: &str, id: &str, name: &str) -> bool {
    wanted == id || wanted == name || wanted.len() >= MIN_PREFIX_LEN && id.starts_with(wanted)
}

pub(super) fn choose(ids_and_names: &[(&str, &str)], wanted: &str) -> Result<usize> {
    let ranks = ids_and_names.iter().map(|&(id, name)| {
        let is_prefix = !wanted.is_empty() && id.starts_with(wanted);
        [id == wanted, name == wanted, is_prefix].iter().position(|&fits| fits)
    });
    let Some(best) = ranks.clone().flatten().min() else {
        return Err(
            anyhow::Error::new(NotFound).context(format!("{wanted:?} is not in `agentvm ls`"))
        );
    };
    let mut fitting = ranks.enumerate().filter(|&(_, rank)| rank == Some(best));
    match (fitting.next(), fitting.count()) {
        (Some((index, _)), 0) => Ok(index),
        (_, others) => {
            bail!("{wanted:?} fits {} sandboxes; use an id from `agentvm ls`", others + 1)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_is_read_from_our_own_command_lines() {
        let root = |line: &str| root_in(line.replace(' ', "\0").as_bytes());
        assert_eq!(root("/bin/agentvm --rootless auto --root /r create x"), Some("/r".into()));
        assert_eq!(root("agentvm --rootless=true --root=/r run x"), Some("/r".into()));
        for line in ["", "runc --root /r", "agentvm create x", "agentvm --root r", "agentvm --root"]
        {
            assert_eq!(root(line), None, "{line}");
        }
    }

    #[test]
    fn an_id_beats_a_name_and_a_name_a_prefix() {
        let all = [("abc1", "db"), ("abc2", "ab"), ("db", "web"), ("f00", "web")];
        let choose = |wanted| choose(&all, wanted).map_err(|error| error.to_string());
        assert_eq!(["db", "ab", "f"].map(choose), [Ok(2), Ok(1), Ok(3)]);
        assert!(choose("abc").unwrap_err().contains("fits 2"));
        assert!(choose("web").unwrap_err().contains("fits 2"));
        assert!(choose("").is_err() && choose("x").is_err());
    }
}
