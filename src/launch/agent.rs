//! Reads an agent's file: a built-in one from `agents/`, or the user's own.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::home_rules::HomeRules;
use crate::host::profiles::Layer;
use crate::jail::caller;

const VERSION: i64 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_NAME_LEN: usize = 32;
const BUILT_IN: [(&str, &str); 4] = [
    ("claude", include_str!("../../agents/claude.toml")),
    ("codex", include_str!("../../agents/codex.toml")),
    ("gemini", include_str!("../../agents/gemini.toml")),
    ("shell", include_str!("../../agents/shell.toml")),
];

/// How to install, start and furnish one coding agent.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    #[serde(skip)]
    pub name: String,
    version: i64,
    /// The user's arguments are appended. Empty if they are the whole command.
    pub command: Vec<String>,
    /// Shell commands that add the agent to the shared image, as root.
    pub install: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The presets that its profile needs.
    pub extends: Vec<String>,
    /// The presets that it also needs if it has no key, so that its user can log in inside.
    pub login_extends: Vec<String>,
    /// The secrets that it can sign in with, best first.
    pub keys: Vec<String>,
    /// Tells the user where to get a key.
    pub key_help: String,
    pub home: HomeRules,
    /// Its own hosts and secrets, which the parser of profiles reads from `[profile]`.
    #[serde(skip)]
    pub profile: Layer,
    #[serde(rename = "profile")]
    _profile_table: IgnoredAny,
}

impl Agent {
    /// `agents/NAME.toml` in the user's configuration folder replaces a built-in agent whole.
    pub fn load(name: &str, user_config_dir: &Path) -> Result<Self> {
        ensure!(
            is_name(name),
            "{name:?} cannot name an agent; use up to {MAX_NAME_LEN} lowercase letters and digits, with hyphens between them"
        );
        let folder = user_config_dir.join("agents");
        let path = folder.join(format!("{name}.toml"));
        if let Some(bytes) = caller::read_trusted(&path, MAX_FILE_BYTES)? {
            let text = String::from_utf8(bytes).map_err(|_| anyhow!("save it as UTF-8"));
            let (agent, text) = (text.and_then(|text| Ok((Self::parse(name, &text)?, text))))
                .with_context(|| path.display().to_string())?;
            return Ok(Self { profile: Layer::from_table(&text, &path, "profile")?, ..agent });
        }
        let Some((_, text)) = BUILT_IN.iter().find(|(it, _)| *it == name) else {
            let known = Vec::from_iter(names(&folder)).join(", ");
            bail!("there is no agent {name}; choose one of {known}, or write {}", path.display());
        };
        Self::parse(name, text)
    }

    pub(super) fn parse(name: &str, text: &str) -> Result<Self> {
        // The version comes first, since a newer file's keys would only look like mistakes.
        let document = toml_edit::Document::parse(text);
        let document = document.map_err(|it| mistake(text, it.span(), it.message()))?;
        match document.get("version").and_then(toml_edit::Item::as_integer) {
            Some(VERSION) => {}
            Some(newer) if newer > VERSION => bail!("version {newer} needs a newer agentvm"),
            _ => bail!("the file must begin with `version = {VERSION}`"),
        }
        let agent: Self =
            toml_edit::de::from_str(text).map_err(|it| mistake(text, it.span(), it.message()))?;
        agent.check()?;
        Ok(Self { name: name.into(), ..agent })
    }

    fn check(&self) -> Result<()> {
        for name in self.env.keys().chain(&self.keys) {
            ensure!(
                is_variable(name),
                "{name:?} cannot name a variable; use letters, digits and underscores"
            );
        }
        if let Some(key) = self.keys.iter().find(|key| self.env.contains_key(*key)) {
            bail!("{key} is in `keys`, and `env` would put its value in the VM; remove it there");
        }
        let mut words = self.command.iter().chain(&self.install).chain(self.env.values());
        ensure!(words.all(|it| !it.contains('\0')), "a command or variable holds a NUL; remove it");
        self.home.check(&self.keys)
    }
}

/// The name becomes part of a file's and of an image's.
fn is_name(name: &str) -> bool {
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit())
    };
    name.len() <= MAX_NAME_LEN && name.split('-').all(is_word)
}

fn is_variable(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn names(folder: &Path) -> BTreeSet<String> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    let own = files.filter_map(|it| Some(it.file_name().to_str()?.strip_suffix(".toml")?.into()));
    own.filter(|it: &String| is_name(it)).chain(BUILT_IN.map(|(name, _)| name.into())).collect()
}

/// One line, where the parser's own message quotes the file over several.
fn mistake(text: &str, span: Option<std::ops::Range<usize>>, message: &str) -> anyhow::Error {
    let before = span.and_then(|span| text.get(..span.start)).unwrap_or_default();
    anyhow!("line {}: {}", before.matches('\n').count() + 1, message.trim().replace('\n', "; "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_built_in_agent_loads() {
        for (name, _) in BUILT_IN {
            let agent = Agent::load(name, "/nonexistent".as_ref()).unwrap();
            assert_eq!(agent.command.first().map_or("shell", String::as_str), name);
            assert_eq!(agent.keys.is_empty(), agent.key_help.is_empty());
        }
    }

    #[test]
    fn a_users_file_adds_an_agent_or_replaces_one() {
        let config = tempfile::tempdir().unwrap();
        fs::create_dir(config.path().join("agents")).unwrap();
        for name in ["claude", "mine"] {
            let path = config.path().join(format!("agents/{name}.toml"));
            crate::atomic_file::replace(&path, &path.with_extension("new"), 0o600, |file| {
                std::io::Write::write_all(file, b"version = 1\ncommand = ['own']")
            })
            .unwrap();
            let agent = Agent::load(name, config.path()).unwrap();
            assert_eq!((&*agent.name, &*agent.command[0], agent.keys.len()), (name, "own", 0));
        }
        let error = Agent::load("other", config.path()).unwrap_err().to_string();
        assert!(error.contains("one of claude, codex, gemini, mine, shell, or write"), "{error}");
        for name in ["", "../claude", "Claude", "a--b", "-a", &"a".repeat(33)] {
            let error = Agent::load(name, config.path()).unwrap_err().to_string();
            assert!(error.contains("cannot name an agent"), "{error}");
        }
    }

    #[test]
    fn a_mistake_is_one_line_that_names_it() {
        let check = |text: &str, expected| {
            let error = format!("{:#}", Agent::parse("x", text).unwrap_err());
            assert!(error.contains(expected) && !error.contains('\n'), "{text}: {error}");
        };
        check("command = []", "must begin with `version = 1`");
        check("version = 2\nnovel = 1", "version 2 needs a newer agentvm");
        for (line, expected) in [
            ("comand = []", "line 2: unknown field `comand`"),
            ("name = 'y'", "unknown field `name`"),
            ("command = 'x'", "line 2: invalid type"),
            ("command = [", "line 2"),
            ("env.'A=B' = ''", "cannot name a variable"),
            ("keys = ['K']\nenv.K = 'real'", "would put its value in the VM"),
            ("home.copy = ['../x']", "below the home folder"),
            ("home.copy = ['/etc']", "below the home folder"),
            ("home.copy = ['.']", "below the home folder"),
            ("home.copy = ['.ssh/config']", "holds credentials"),
            ("home.history = [{ path = '{projet}' }]", "{projet}"),
            ("home.settings.'a.yaml' = {}", ".json or .toml"),
            ("home.settings.'auth.json'.copy = ['a']", "holds credentials"),
            ("home.settings.'a.json'.with_key.K = {}", "K is not in `keys`"),
        ] {
            check(&format!("version = 1\n{line}"), expected);
        }
    }
}
