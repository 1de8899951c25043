//! Which files in mounts the guest is not to know of.

use anyhow::{Result, anyhow, ensure};
use glob::{MatchOptions, Pattern};

use super::path::TreePath;

/// A mount may be on a file system that ignores case.
const OPTIONS: MatchOptions = MatchOptions {
    case_sensitive: false,
    require_literal_separator: false,
    require_literal_leading_dot: false,
};

/// Shell patterns. Each matches the last names of a path, or all of them if it begins with a slash.
#[derive(Clone, Debug, Default)]
pub struct Hidden(Vec<Rule>);

#[derive(Clone, Debug)]
struct Rule {
    names: Vec<Pattern>,
    is_anchored: bool,
}

impl Hidden {
    pub fn parse(patterns: &[impl AsRef<str>]) -> Result<Self> {
        patterns.iter().map(|text| Rule::parse(text.as_ref())).collect::<Result<_>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `names` are a path's, from the last to the first.
    pub fn covers<'a>(&self, names: impl Iterator<Item = &'a [u8]> + Clone) -> bool {
        self.0.iter().any(|rule| rule.matches(rule.names.len(), names.clone()))
    }

    /// The hidden file or folder that a path from the container's root is, or lies below.
    pub fn outermost_in(&self, path: &TreePath) -> Option<TreePath> {
        let upwards = std::iter::once(path.clone()).chain(path.ancestors());
        upwards.filter(|it| it.split().is_some() && self.covers(it.names().rev())).last()
    }

    /// Whether files below this directory may be hidden because of where it is.
    pub fn depends_on<'a>(&self, names: impl Iterator<Item = &'a [u8]> + Clone) -> bool {
        self.0.iter().any(|rule| (1..rule.names.len()).any(|len| rule.matches(len, names.clone())))
    }
}

impl Rule {
    fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        ensure!(!text.starts_with('!'), "{text:?} is an exception, and there are none; remove it");
        let bare = text.trim_start_matches("**/").trim_end_matches("/**");
        let names: Vec<_> = bare.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
        ensure!(
            !names.is_empty() && !names.contains(&".."),
            "{text:?} names no file; write it like \".env\" or \"*.pem\""
        );
        ensure!(
            !bare.contains("**"),
            "{text:?} has ** inside it; a pattern such as \"*.pem\" matches at any depth"
        );
        let pattern = |name| {
            Pattern::new(name).map_err(|_| anyhow!("{text:?} has a [ with no ]; write it as [[]"))
        };
        let names = names.into_iter().map(pattern).collect::<Result<_>>()?;
        Ok(Self { names, is_anchored: bare.starts_with('/') })
    }

    /// Whether the rule's first `len` names match.
    fn matches<'a>(&self, len: usize, mut names: impl Iterator<Item = &'a [u8]>) -> bool {
        let fits = |pattern: &Pattern| {
            names
                .next()
                .is_some_and(|it| pattern.matches_with(&String::from_utf8_lossy(it), OPTIONS))
        };
        self.names[..len].iter().rev().all(fits) && !(self.is_anchored && names.next().is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(path: &str) -> impl Iterator<Item = &[u8]> + Clone {
        path.rsplit('/').map(str::as_bytes)
    }

    #[test]
    fn a_pattern_matches_the_end_of_a_path() {
        let hidden = Hidden::parse(&[".env", "**/*.pem", "keys/", "ci/*.key", "/w/top"]).unwrap();
        for path in ["w/.env", "w/a/.ENV", "w/.a.pem", "w/keys", "w/a/ci/b.key", "w/top"] {
            assert!(hidden.covers(names(path)), "{path}");
        }
        for path in ["w/.env.example", "w/a.pem.txt", "w/b.key", "w/a/top", "a/w/top"] {
            assert!(!hidden.covers(names(path)), "{path}");
        }
        assert_eq!(["w/ci", "w/src"].map(|path| hidden.depends_on(names(path))), [true, false]);
    }

    #[test]
    fn a_pattern_that_would_not_mean_what_it_says_is_refused() {
        for pattern in ["", "/", "../a", "a/**/b", "[a", "!a"] {
            assert!(Hidden::parse(&[pattern]).is_err(), "{pattern}");
        }
    }
}
