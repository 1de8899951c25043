//! Matches paths against the patterns of `hide`, which name the files that the guest must not see.

mod check;
pub(super) mod own;
mod spelling;

use anyhow::{Result, anyhow, ensure};
use glob::{MatchOptions, Pattern};

use super::path::TreePath;

/// A mount may be on a file system that ignores case.
const OPTIONS: MatchOptions = MatchOptions {
    case_sensitive: false,
    require_literal_separator: false,
    require_literal_leading_dot: false,
};
/// How far below its folder an exception such as `!fixtures/**` reaches. No path has more names.
const MAX_DEPTH: usize = 2048;

/// The shell patterns that decide which paths are hidden from the guest.
///
/// Shell patterns. Each matches the last names of a path, or all of them if it begins with a slash.
/// One that begins with `!` is an exception, and the last pattern that matches decides.
#[derive(Clone, Debug, Default)]
pub struct HidePatterns(Vec<Rule>);

/// One parsed pattern of `hide`.
#[derive(Clone, Debug)]
struct Rule {
    text: String,
    names: Vec<Pattern>,
    is_anchored: bool,
    is_exception: bool,
    /// An exception that ends in `/**`: it matches what is below `names`, at any depth.
    is_recursive: bool,
}

/// An iterator over a path's components, from the last to the first.
pub trait Names<'a>: Iterator<Item = &'a [u8]> + Clone {}
impl<'a, T: Iterator<Item = &'a [u8]> + Clone> Names<'a> for T {}

impl HidePatterns {
    /// Takes whatever has a meaning, since a running container's profile may be an older
    /// version's. The configuration goes through [`HidePatterns::push_checked`].
    pub fn parse(patterns: &[impl AsRef<str>]) -> Result<Self> {
        patterns.iter().map(|text| Rule::parse(text.as_ref())).collect::<Result<_>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the patterns hide this path itself. Its folders are not looked at.
    pub fn covers<'a>(&self, names: impl Names<'a>) -> bool {
        let matches = |rule: &Rule| rule.matches(names.clone());
        let last = self.0.iter().rposition(|rule| !rule.is_exception && matches(rule));
        last.is_some_and(|last| !self.0[last + 1..].iter().any(matches))
    }

    /// The hidden file or folder that a path from the container's root is, or lies below.
    pub fn outermost_in(&self, path: &TreePath) -> Option<TreePath> {
        let upwards = std::iter::once(path.clone()).chain(path.ancestors());
        upwards.filter(|it| it.split().is_some() && self.covers(it.names().rev())).last()
    }

    /// Whether some pattern goes through this directory, on its way to files below.
    pub fn depends_on<'a>(&self, names: impl Names<'a>) -> bool {
        self.partial_matches(names).next().is_some()
    }

    /// Whether a directory's files could be hidden at one of these paths and not at the other.
    pub fn differs_below<'a, 'b>(&self, one: impl Names<'a>, other: impl Names<'b>) -> bool {
        !self.partial_matches(one).eq(self.partial_matches(other))
    }

    /// Each rule that a directory's path has begun to match, with how many names it has matched.
    fn partial_matches<'a>(&self, names: impl Names<'a>) -> impl Iterator<Item = (usize, usize)> {
        let rules = self.0.iter().enumerate();
        let all = rules.flat_map(|(index, rule)| (1..=rule.names.len()).map(move |it| (index, it)));
        all.filter(move |&(index, len)| match &self.0[index] {
            rule if len < rule.names.len() => rule.begins(len, names.clone()),
            rule => rule.is_recursive && rule.matches_any_of(names.clone()),
        })
    }
}

impl Rule {
    fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let (sign, body) = text.split_at(text.starts_with('!').into());
        let bare = body.trim_start_matches("**/").trim_end_matches("/**");
        let names: Vec<_> = bare.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
        ensure!(
            !names.is_empty() && !names.contains(&".."),
            "{text:?} names no file; write it like \".env\" or \"*.pem\""
        );
        ensure!(
            !bare.contains("**"),
            "{text:?} has ** inside it; write {:?}, which matches at any depth",
            sign.to_owned() + &without_double_stars(bare)
        );
        let pattern = |name| {
            Pattern::new(name).map_err(|_| anyhow!("{text:?} has a [ with no ]; write it as [[]"))
        };
        let is_exception = !sign.is_empty();
        Ok(Self {
            text: text.to_owned(),
            names: names.into_iter().map(pattern).collect::<Result<_>>()?,
            is_anchored: bare.starts_with('/'),
            is_exception,
            is_recursive: is_exception && body.ends_with("/**"),
        })
    }

    fn matches<'a>(&self, mut names: impl Names<'a>) -> bool {
        match self.is_recursive {
            true => names.next().is_some() && self.matches_any_of(names),
            false => self.begins(self.names.len(), names),
        }
    }

    /// Whether the rule's names match this path or one of its folders.
    fn matches_any_of<'a>(&self, names: impl Names<'a>) -> bool {
        let paths = std::iter::successors(Some(names), |names| {
            let mut names = names.clone();
            names.next().map(|_| names)
        });
        paths.take(MAX_DEPTH).any(|names| self.begins(self.names.len(), names))
    }

    /// Whether the rule's first `len` names match.
    fn begins<'a>(&self, len: usize, mut names: impl Names<'a>) -> bool {
        let fits = |pattern: &Pattern| {
            names
                .next()
                .is_some_and(|it| pattern.matches_with(&String::from_utf8_lossy(it), OPTIONS))
        };
        self.names[..len].iter().rev().all(fits) && !(self.is_anchored && names.next().is_some())
    }
}

/// The nearest pattern that has no `**`.
fn without_double_stars(pattern: &str) -> String {
    let mut rest = pattern.rsplit_once("**/").map_or(pattern, |(_, rest)| rest).to_owned();
    while rest.contains("**") {
        rest = rest.replace("**", "*");
    }
    rest
}

#[cfg(test)]
mod tests {
    use super::*;

    pub fn names(path: &str) -> impl Names<'_> {
        path.rsplit('/').map(str::as_bytes)
    }

    #[test]
    fn a_pattern_matches_the_end_of_a_path() {
        let hidden =
            HidePatterns::parse(&[".env", "**/*.pem", "keys/", "ci/*.key", "/w/top"]).unwrap();
        for path in ["w/.env", "w/a/.ENV", "w/.a.pem", "w/keys", "w/a/ci/b.key", "w/top"] {
            assert!(hidden.covers(names(path)), "{path}");
        }
        for path in ["w/.env.example", "w/a.pem.txt", "w/b.key", "w/a/top", "a/w/top"] {
            assert!(!hidden.covers(names(path)), "{path}");
        }
        assert_eq!(["w/ci", "w/src"].map(|path| hidden.depends_on(names(path))), [true, false]);
    }

    #[test]
    fn the_last_pattern_that_matches_decides() {
        let patterns = ["*.pem", "!ca.pem", "!tests/*.pem", "!/w/venv/**", "real.*"];
        let hidden = HidePatterns::parse(&patterns).unwrap();
        for path in ["w/a.pem", "w/tests/b/a.pem", "w/tests/real.pem", "w/a/venv/a.pem"] {
            assert!(hidden.covers(names(path)), "{path}");
        }
        for path in ["w/a/CA.pem", "w/tests/a.pem", "w/venv/a.pem", "w/venv/a/b/c.pem"] {
            assert!(!hidden.covers(names(path)), "{path}");
        }
    }

    #[test]
    fn moving_a_directory_matters_only_where_a_pattern_names_it() {
        let hidden = HidePatterns::parse(&["*.pem", "ci/key", "!tests/*.pem", "!venv/**"]).unwrap();
        let differs = |(one, other)| hidden.differs_below(names(one), names(other));
        assert!(
            [("w/ci", "w/a"), ("w/a", "w/tests"), ("w/a", "w/venv/b/a")]
                .iter()
                .copied()
                .all(differs)
        );
        assert!(
            ![("w/a", "w/b"), ("w/ci", "w/a/ci"), ("w/venv/a", "w/venv/b/c")]
                .iter()
                .copied()
                .any(differs)
        );
    }

    #[test]
    fn a_pattern_with_no_meaning_is_refused() {
        for pattern in ["", "/", "!", "../a", "a/**/b", "[a"] {
            assert!(HidePatterns::parse(&[pattern]).is_err(), "{pattern}");
        }
    }
}
