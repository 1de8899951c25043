//! The paths on a command line, read as git reads them.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bstr::ByteSlice;
use gix_glob::wildmatch::Mode;

use crate::fs::TreePath;

/// What paths are taken to start from. Each is absolute.
pub struct Places {
    /// Each mount's folder on the host, and its place in the container.
    pub mounts: Vec<(PathBuf, PathBuf)>,
    /// What `diff` shows paths from.
    pub top: PathBuf,
    /// The caller's working directory.
    pub current: PathBuf,
}

impl Places {
    fn in_container(&self, on_host: &Path) -> Option<PathBuf> {
        let inside = self
            .mounts
            .iter()
            .filter_map(|(source, at)| Some((on_host.strip_prefix(source).ok()?, at)));
        inside.min_by_key(|(rest, _)| rest.as_os_str().len()).map(|(rest, at)| at.join(rest))
    }

    /// A full path is one in the container, or else one on the host.
    fn resolve_full(&self, path: &Path) -> PathBuf {
        if self.mounts.iter().any(|(_, at)| path.starts_with(at)) {
            return path.to_owned();
        }
        // The shell's name for the project may lead through a link.
        let real = |above: &Path| {
            self.in_container(&above.canonicalize().ok()?).zip(path.strip_prefix(above).ok())
        };
        let outermost = path.ancestors().filter_map(real).last().map(|(at, rest)| at.join(rest));
        self.in_container(path).or(outermost).unwrap_or_else(|| path.to_owned())
    }
}

/// Chooses among paths from the container's root. With no items, it chooses all.
#[derive(Debug, Default)]
pub struct Pathspec {
    items: Vec<Item>,
    /// If present, these are chosen, and nothing that is below them.
    exact: Option<HashSet<TreePath>>,
}

/// One path or pattern from the command line, which either chooses or excludes paths.
#[derive(Debug)]
struct Item {
    text: String,
    path: TreePath,
    /// The folder that it starts from, which is never a pattern, and the pattern below that.
    glob: Option<(TreePath, Vec<u8>, Mode)>,
    is_exclusion: bool,
}

impl Pathspec {
    pub fn parse(words: &[OsString], places: &Places) -> Result<Self> {
        let parse = |word: &OsString| {
            Item::parse(word.as_bytes(), places).with_context(|| format!("{word:?}"))
        };
        words.iter().map(parse).collect::<Result<_>>().map(|items| Self { items, exact: None })
    }

    /// Chooses these files, and the folders that come or go with them.
    pub fn exactly(files: Vec<TreePath>) -> Self {
        let folders: Vec<_> = files.iter().flat_map(TreePath::ancestors).collect();
        Self { items: Vec::new(), exact: Some(files.into_iter().chain(folders).collect()) }
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty() && self.exact.is_none()
    }

    pub fn matches(&self, path: &TreePath) -> bool {
        if let Some(exact) = &self.exact {
            return exact.contains(path);
        }
        let items =
            |is_exclusion| self.items.iter().filter(move |it| it.is_exclusion == is_exclusion);
        (items(false).next().is_none() || items(false).any(|it| it.matches(path)))
            && !items(true).any(|it| it.matches(path))
    }

    /// Whether an item is this very path, and no pattern or folder that merely covers it.
    pub fn names(&self, path: &TreePath) -> bool {
        self.exact.as_ref().is_some_and(|exact| exact.contains(path))
            || self.items.iter().any(|it| !it.is_exclusion && it.path == *path)
    }

    /// An item that matches none of `changed` and names nothing that `exists`, such as a typo.
    pub fn stray(&self, changed: &[TreePath], exists: impl Fn(&TreePath) -> bool) -> Option<&str> {
        let is_stray = |it: &&Item| {
            !it.is_exclusion && !exists(&it.path) && !changed.iter().any(|path| it.matches(path))
        };
        self.items.iter().find(is_stray).map(|it| &*it.text)
    }
}

impl Item {
    fn parse(word: &[u8], places: &Places) -> Result<Self> {
        ensure!(!word.is_empty(), "an empty path names nothing; leave it out");
        let (magic, rest) = split_magic(word)?;
        let (mut mode, has) = (Mode::empty(), |name: &str| magic.contains(&name));
        mode.set(Mode::NO_MATCH_SLASH_LITERAL, has("glob"));
        mode.set(Mode::IGNORE_CASE, has("icase"));
        let rest = Path::new(std::ffi::OsStr::from_bytes(rest));
        let (mut start, rest) = match places.in_container(&places.current).filter(|_| !has("top")) {
            _ if rest.is_absolute() => (PathBuf::from("/"), places.resolve_full(rest)),
            current => (current.unwrap_or_else(|| places.top.clone()), rest.to_owned()),
        };
        let mut below = PathBuf::new();
        for component in rest.components() {
            match component {
                Component::Normal(name) => below.push(name),
                Component::ParentDir if !below.pop() => {
                    start.pop();
                    ensure!(
                        start.starts_with(&places.top)
                            || places.mounts.iter().any(|(_, at)| start.starts_with(at)),
                        "that is outside the project"
                    );
                }
                _ => {}
            }
        }
        let pattern = below.as_os_str().as_bytes();
        let is_glob = !has("literal") && pattern.find_byteset("*?[\\").is_some() || has("icase");
        let glob =
            is_glob.then(|| anyhow::Ok((TreePath::from_path(&start)?, pattern.to_vec(), mode)));
        let (path, text) = (TreePath::from_path(&start.join(&below))?, word.to_str_lossy().into());
        Ok(Self { text, path, glob: glob.transpose()?, is_exclusion: has("exclude") })
    }

    fn matches(&self, path: &TreePath) -> bool {
        path.starts_with(&self.path)
            || self.glob.as_ref().is_some_and(|(start, pattern, mode)| {
                path.below(start).is_some_and(|rest| {
                    gix_glob::wildmatch(pattern.as_bstr(), rest.as_bytes().as_bstr(), *mode)
                })
            })
    }
}

/// `:(exclude,top)path` and `:!/path` alike give those two words, and the path.
fn split_magic(word: &[u8]) -> Result<(Vec<&str>, &[u8])> {
    const KNOWN: [&str; 5] = ["exclude", "glob", "icase", "literal", "top"];
    if let Some(rest) = word.strip_prefix(b":(") {
        let (words, rest) = rest.split_once_str(")").context("a ) is missing")?;
        let words: Vec<_> = words.to_str()?.split(',').collect();
        if let Some(unknown) = words.iter().find(|it| !KNOWN.contains(it)) {
            bail!("{unknown:?} is not one of {}", KNOWN.join(", "));
        }
        return Ok((words, rest));
    }
    let Some(rest) = word.strip_prefix(b":") else { return Ok((Vec::new(), word)) };
    let (marks, rest) = rest.split_at(rest.find_not_byteset("!^/").unwrap_or(rest.len()));
    let words = marks.iter().map(|&mark| if mark == b'/' { "top" } else { "exclude" });
    Ok((words.collect(), rest.strip_prefix(b":").unwrap_or(rest)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const FILES: [&str; 5] = ["README", "a.c", "s[rc]/b.c", "s[rc]/deep/c.c", "s[rc]/notes"];

    fn parse(current: &str, words: &[&str]) -> Result<Pathspec> {
        let mounts = vec![("/host/project".into(), "/w".into())];
        let places = Places { mounts, top: "/w".into(), current: current.into() };
        Pathspec::parse(&words.iter().map(Into::into).collect::<Vec<_>>(), &places)
    }

    fn chosen(current: &str, words: &[&str]) -> String {
        let paths = parse(current, words).unwrap();
        let is_chosen =
            |file: &&str| paths.matches(&TreePath::from_path(&Path::new("w").join(file)).unwrap());
        FILES.into_iter().filter(is_chosen).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn paths_start_where_the_caller_is_and_mean_what_they_do_to_git() {
        let inside = "/host/project/s[rc]";
        for (current, words, expected) in [
            (inside, &["."][..], "s[rc]/b.c s[rc]/deep/c.c s[rc]/notes"),
            (inside, &["*.c"], "s[rc]/b.c s[rc]/deep/c.c"),
            (inside, &[":(glob)*.c", "../README"], "README s[rc]/b.c"),
            (inside, &[":/a.c", "/w/README"], "README a.c"),
            (inside, &[".", ":!deep", ":^notes"], "s[rc]/b.c"),
            (inside, &["README"], ""),
            ("/elsewhere", &["s[rc]/deep/", "/host/project/a.c"], "a.c s[rc]/deep/c.c"),
            ("/elsewhere", &[":!*.c"], "README s[rc]/notes"),
            ("/elsewhere", &[":(icase)readme"], "README"),
        ] {
            assert_eq!(chosen(current, words), expected, "{words:?}");
        }
        for word in ["", "../..", ":(attr:x)a", ":(top"] {
            assert!(parse(inside, &[word]).is_err(), "{word}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_path_without_dots_or_magic_stays_below_the_callers_folder(word in "[a-c*?\\[\\]][a-c*?/\\[\\]\\\\]{0,6}") {
            let chosen = chosen("/host/project/s[rc]/deep", &[&word]);
            prop_assert!(matches!(&*chosen, "" | "s[rc]/deep/c.c"), "{}", chosen);
        }
    }
}
