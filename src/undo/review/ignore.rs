//! Which paths git ignores.

use std::collections::HashMap;

use bstr::ByteSlice;
use gix_glob::pattern::Case;
use gix_glob::{Pattern, wildmatch};

use crate::fs::TreePath;

pub const GITIGNORE: &[u8] = b".gitignore";

/// Decides which paths git ignores, from the patterns of each directory in a tree.
#[derive(Default)]
pub struct Rules(HashMap<TreePath, Level>);

/// The ignore patterns that one directory contributes.
#[derive(Default)]
struct Level {
    /// The last that matches counts.
    patterns: Vec<Pattern>,
    /// Rules from further up do not reach into a repository.
    is_repository: bool,
}

fn parse(text: &[u8]) -> impl Iterator<Item = Pattern> {
    gix_ignore::parse(text, false).map(|(pattern, ..)| pattern)
}

impl Rules {
    pub fn add_gitignore(&mut self, directory: &TreePath, text: &[u8]) {
        self.0.entry(directory.clone()).or_default().patterns.extend(parse(text));
    }

    pub fn add_repository(&mut self, directory: &TreePath, exclude: &[u8]) {
        let level = self.0.entry(directory.clone()).or_default();
        level.patterns.splice(..0, parse(exclude));
        level.is_repository = true;
    }

    /// Whether a rule is for this very path. All that is below an ignored directory is ignored too.
    pub fn matches(&self, path: &TreePath, is_directory: bool) -> bool {
        let bytes = path.as_bytes();
        for start in bytes.rfind_iter("/").map(|slash| slash + 1).chain([0]) {
            let Some(level) = self.0.get(&bytes[..start.saturating_sub(1)]) else { continue };
            let rest = bytes[start..].as_bstr();
            let (name_at, mode) =
                (rest.rfind_byte(b'/').map(|it| it + 1), wildmatch::Mode::NO_MATCH_SLASH_LITERAL);
            let fits = |it: &&Pattern| {
                it.matches_repo_relative_path(
                    rest,
                    name_at,
                    Some(is_directory),
                    Case::Sensitive,
                    mode,
                )
            };
            if let Some(pattern) = level.patterns.iter().rfind(fits) {
                return !pattern.is_negative();
            }
            if level.is_repository {
                break;
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_rule_counts_and_none_reaches_into_another_repository() {
        let path = |text: &str| TreePath::from_path(text.as_ref()).unwrap();
        let mut rules = Rules::default();
        rules.add_gitignore(&path(""), b"*.log\n/top\nbuild/\n!kept.tmp\n");
        rules.add_repository(&path(""), b"*.tmp\n");
        rules.add_gitignore(&path("a"), b"!own.log\nb/c\n");
        rules.add_repository(&path("sub"), b"");
        for text in ["x.log", "a/b/x.log", "top", "a/b/c", "x.tmp"] {
            assert!(rules.matches(&path(text), false), "{text}");
        }
        for text in ["a/own.log", "a/top", "build", "b/c", "kept.tmp", "sub/x.log"] {
            assert!(!rules.matches(&path(text), false), "{text}");
        }
        assert!(rules.matches(&path("a/build"), true));
    }
}
