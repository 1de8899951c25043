//! Which changes could make something run on the host, or lead it out of the tree.

use std::os::fd::BorrowedFd;
use std::sync::LazyLock;

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::fs::{FileState, HidePatterns, TreePath};

const LEAVES: &str = "a link that leaves the tree";

/// Patterns as `hide` takes them. Each covers all that is below what it matches.
const RISKS: [(&str, &[&str]); 5] = [
    (
        "git runs it",
        &["*.git/hooks", ".githooks", ".husky", ".pre-commit-config.yaml", "lefthook.yml"],
    ),
    ("it tells git what to run", &["*.git/config*", ".gitattributes", ".gitmodules", ".lfsconfig"]),
    (
        "an editor or an agent runs it",
        &[
            ".vscode",
            "*.code-workspace",
            ".idea",
            ".zed",
            ".devcontainer",
            ".devcontainer.json",
            ".exrc",
            ".nvim.lua",
            ".vimrc",
            ".dir-locals.el",
            ".claude",
            ".codex",
            ".cursor",
            ".gemini",
            ".mcp.json",
        ],
    ),
    (
        "CI runs it",
        &[
            ".github/workflows",
            ".github/actions",
            ".gitlab-ci.yml",
            ".circleci",
            ".buildkite",
            ".ci",
            ".travis.yml",
            ".drone.yml",
            ".woodpecker*",
            ".forgejo",
            ".gitea",
            "Jenkinsfile",
            "azure-pipelines.yml",
            "bitbucket-pipelines.yml",
        ],
    ),
    (
        "a shell or a build tool runs it",
        &[
            ".envrc",
            ".bashrc",
            ".bash_profile",
            ".profile",
            ".zshrc",
            ".cargo/config*",
            ".npmrc",
            ".yarnrc*",
        ],
    ),
];

/// `state` is what the guest has at `path`, below `root`.
pub fn assess(
    path: &TreePath,
    state: Option<FileState>,
    root: BorrowedFd<'_>,
) -> Option<&'static str> {
    let is_link = state.is_some_and(|it| it.kind() == FileType::Symlink);
    if is_link && leaves_tree(path, root) { Some(LEAVES) } else { by_name(path) }
}

pub fn by_name(path: &TreePath) -> Option<&'static str> {
    static RULES: LazyLock<[(&str, HidePatterns); 5]> = LazyLock::new(|| {
        RISKS.map(|(risk, it)| (risk, HidePatterns::parse(it).unwrap_or_default()))
    });
    let names: Vec<&[u8]> = path.names().collect();
    let covers = |rule: &HidePatterns| {
        let upwards = |len: usize| names[..len].iter().rev().copied();
        (1..=names.len()).any(|len| rule.covers(upwards(len)))
    };
    // A folder with a HEAD can pass for a bare repository, whose settings git then obeys.
    let is_head = names.last() == Some(&&b"HEAD"[..]);
    RULES
        .iter()
        .find(|(_, rule)| covers(rule))
        .map(|&(risk, _)| risk)
        .or(is_head.then_some(RISKS[1].0))
}

/// By its own text, or by way of other links.
fn leaves_tree(link: &TreePath, root: BorrowedFd<'_>) -> bool {
    let (flags, resolve) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::BENEATH);
    let followed = rustix::fs::openat2(root, link.as_bytes(), flags, Mode::empty(), resolve);
    let found = link.find(root).ok().flatten();
    let target = found.and_then(|it| rustix::fs::readlinkat(it.handle, c"", Vec::new()).ok());
    matches!(followed, Err(Errno::XDEV)) || target.is_none_or(|it| climbs_out(link, it.as_bytes()))
}

fn climbs_out(link: &TreePath, target: &[u8]) -> bool {
    let step = |depth: usize, name: &[u8]| match name {
        b"" | b"." => Some(depth),
        b".." => depth.checked_sub(1),
        _ => Some(depth + 1),
    };
    let depth = link.names().count().saturating_sub(1);
    target.starts_with(b"/") || target.split(|&byte| byte == b'/').try_fold(depth, step).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> TreePath {
        text.as_bytes().to_vec().try_into().unwrap()
    }

    #[test]
    fn what_runs_later_is_flagged_at_any_depth() {
        assert!(RISKS.iter().all(|(_, patterns)| HidePatterns::parse(patterns).is_ok()));
        for text in [
            ".husky/pre-commit",
            "sub/bare.GIT/config",
            "sub/bare.git/hooks/post-merge",
            "sub/HEAD",
            ".vscode/tasks.json",
            ".codex/config.toml",
            ".gemini/settings.json",
            ".github/workflows/ci.yml",
            "a/.envrc",
        ] {
            assert!(by_name(&path(text)).is_some(), "{text}");
        }
        for text in
            ["src/hooks/a.js", "src/head/a.js", "bare.git/refs/heads/config", ".github/README.md"]
        {
            assert_eq!(by_name(&path(text)), None, "{text}");
        }
    }

    #[test]
    fn a_link_leaves_if_it_climbs_past_the_root() {
        let leaves = |target: &str| climbs_out(&path("a/link"), target.as_bytes());
        assert_eq!(["../b", "x/../..", "../../a", "/etc"].map(leaves), [false, false, true, true]);
    }
}
