//! Tests of `prepare`, with the built-in agents and real folders.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

const PLACEHOLDER: &str = "agentvm-placeholder-0123456789abcdefghij";

/// An owner's home, a sandbox's home and a project, side by side.
struct Homes {
    root: tempfile::TempDir,
    project: String,
}

impl Homes {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let project = root.path().join("my.project");
        fs::create_dir(&project).unwrap();
        Self { root, project: project.to_str().unwrap().into() }
    }

    fn path(&self, path: &str) -> PathBuf {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    /// As a new file, since two writes in one tick of the clock may leave the same stamp.
    fn write(&self, path: &str, text: impl ToString) {
        fs::write(self.path("draft"), text.to_string()).unwrap();
        fs::rename(self.path("draft"), self.path(path)).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    fn settings(&self, path: &str) -> Value {
        settings::parse(path, self.read(path).as_bytes()).unwrap().into()
    }

    fn prepare(&self, agent: &str, keys: &[&str]) {
        let placeholders: Vec<_> = keys.iter().map(|&it| (it.into(), PLACEHOLDER.into())).collect();
        let options = HomeOptions {
            owner_home: &self.path("owner"),
            sandbox_home: &self.path("guest"),
            project: self.project.as_ref(),
            placeholders: &placeholders,
            keys: &["gateway-token".into()],
        };
        prepare(&Agent::load(agent, self.root.path()).unwrap(), &options).unwrap();
    }

    /// The sandbox's files whose name or contents hold `text`.
    fn holding(&self, text: &str) -> Vec<PathBuf> {
        let all = glob::glob(self.path("guest/**/*").to_str().unwrap()).unwrap().flatten();
        let holds = |path: &PathBuf| {
            path.to_str().unwrap().contains(text)
                || fs::read_to_string(path).is_ok_and(|it| it.contains(text))
        };
        all.filter(holds).collect()
    }
}

#[test]
fn settings_arrive_and_no_credential_does() {
    let homes = Homes::new();
    let server = json!({"a": {"headers": {"x": "LEAK"}, "args": ["LEAK"]}});
    homes.write(
        "owner/.claude.json",
        json!({"theme": "light", "primaryApiKey": "LEAK", "oauthAccount": {"id": "LEAK"},
            "mcpServers": server, "projects": {&homes.project: {"mcpServers": server}}}),
    );
    homes.write(
        "owner/.claude/settings.json",
        json!({"model": "opus", "env": {"A": "LEAK"}, "apiKeyHelper": "echo LEAK",
            "permissions": {"allow": ["Bash(curl -u LEAK)"], "deny": ["WebFetch"]}}),
    );
    homes
        .write("owner/.gemini/settings.json", json!({"model": {"name": "pro", "api_key": "LEAK"}}));
    homes.write("owner/.codex/config.toml", "model = 'o'\n[mcp_servers.a]\nbearer_token = 'LEAK'");
    for path in [".claude/.credentials.json", ".codex/auth.json", ".gemini/oauth_creds.json"] {
        homes.write(&format!("owner/{path}"), json!({"OPENAI_API_KEY": "LEAK"}));
    }
    for name in [".env", "id_ed25519", "id_rsa", "id_ecdsa", "a.PEM", ".git/config"] {
        homes.write(&format!("owner/.claude/skills/a/{name}"), "LEAK");
    }
    homes.write(
        "owner/.claude/CLAUDE.md",
        "sk-ant-api03-LEAK0123456789abcdef npm_config_update_notifier_off",
    );
    homes.write(
        "owner/.gitconfig",
        "[user]\nname = A \\\"B\\\"\nemail = a@b\n[http]\nextraHeader = LEAK",
    );
    for agent in ["claude", "codex", "gemini"] {
        homes.prepare(agent, &["ANTHROPIC_API_KEY", "OPENAI_API_KEY"]);
        assert_eq!(homes.holding("LEAK"), [""; 0].map(PathBuf::from));
    }
    assert_eq!(
        homes.settings("guest/.claude.json"),
        json!({"theme": "light", "hasCompletedOnboarding": true,
            "projects": {&homes.project: {"hasTrustDialogAccepted": true}},
            "customApiKeyResponses": {"approved": ["0123456789abcdefghij"]}})
    );
    let settings = homes.settings("guest/.claude/settings.json");
    assert_eq!(settings["permissions"], json!({"deny": ["WebFetch"]}));
    assert_eq!(homes.settings("guest/.gemini/settings.json")["model"], json!({"name": "pro"}));
    let config = homes.settings("guest/.codex/config.toml");
    assert_eq!(config["model"], "o");
    assert_eq!(config["projects"][&homes.project]["trust_level"], "trusted");
    assert_eq!(homes.settings("guest/.codex/auth.json")["OPENAI_API_KEY"], PLACEHOLDER);
    assert_eq!(
        homes.read("guest/.gitconfig"),
        "[user]\n\tname = \"A \\\"B\\\"\"\n\temail = \"a@b\"\n"
    );
    homes.prepare("claude", &[]);
    assert!(homes.read("guest/.claude/CLAUDE.md").ends_with("** npm_config_update_notifier_off"));
}

#[test]
fn only_this_projects_history_arrives() {
    let homes = Homes::new();
    let mut prompts = String::new();
    for (project, word) in [(&*homes.project, "OURS"), (&format!("{}2", homes.project), "THEIRS")] {
        let slug = project.replace(['/', '.', '_'], "-");
        homes.write(&format!("owner/.claude/projects/{slug}/{word}.jsonl"), word);
        prompts += &format!("{}\n", json!({"display": word, "project": project}));
        let first = json!({"payload": {"cwd": project}});
        homes.write(
            &format!("owner/.codex/sessions/1/2/{word}.jsonl"),
            format!("{first}\n{word}\n"),
        );
        homes.write(&format!("owner/.gemini/tmp/{}/.project_root", word.len()), project);
        homes.write(&format!("owner/.gemini/tmp/{}/chats/a.json", word.len()), word);
    }
    homes.write("owner/.claude/history.jsonl", prompts);
    for (agent, files) in [("claude", 2), ("codex", 1), ("gemini", 1)] {
        homes.prepare(agent, &[]);
        let ours = homes.holding("OURS").into_iter().filter(|it| !it.ends_with("copied.json"));
        assert_eq!((ours.count(), homes.holding("THEIRS").len()), (files, 0), "{agent}");
        fs::remove_dir_all(homes.path("guest")).unwrap();
    }
}

#[test]
fn a_transcript_loses_the_key_and_one_of_a_namesake_stays_behind() {
    let homes = Homes::new();
    let slug = homes.project.replace(['/', '.', '_'], "-");
    for (name, folder) in [("OURS", &*homes.project), ("THEIRS", "/a/twin")] {
        let line = json!({"cwd": folder, "text": "it is gateway-token"});
        homes
            .write(&format!("owner/.claude/projects/{slug}/{name}.jsonl"), format!("{{}}\n{line}"));
    }
    homes.prepare("claude", &[]);
    assert_eq!(homes.holding("it is *************").len(), 1);
    assert_eq!(homes.holding("gateway-token").len() + homes.holding("/a/twin").len(), 0);
}

#[test]
fn both_sides_changes_are_kept() {
    let homes = Homes::new();
    let prompt = |text: &str| format!("{}\n", json!({"display": text, "project": homes.project}));
    let write = |side: &str, notes: &str, settings: Value, prompts: &[&str]| {
        homes.write(&format!("{side}/.claude/CLAUDE.md"), notes);
        homes.write(&format!("{side}/.claude/rules/clash.md"), notes.replace('\n', ""));
        homes.write(&format!("{side}/.claude/settings.json"), settings);
        let prompts: String = prompts.iter().map(|it| prompt(it)).collect();
        homes.write(&format!("{side}/.claude/history.jsonl"), prompts);
    };
    write("owner", "a\nb\nc\n", json!({"model": 1, "theme": 1, "language": 1}), &["1"]);
    for name in ["edited", "untouched"] {
        homes.write(&format!("owner/.claude/agents/{name}"), "old");
    }
    homes.prepare("claude", &[]);
    write("owner", "A\nb\nc\n", json!({"model": 2, "theme": 2}), &["1", "2"]);
    write(
        "guest",
        "a\nb\nC\n",
        json!({"model": 1, "theme": 3, "language": 1, "own": 3}),
        &["1", "3"],
    );
    homes.write("guest/.claude/agents/edited", "new");
    fs::remove_dir_all(homes.path("owner/.claude/agents")).unwrap();
    homes.prepare("claude", &[]);

    assert_eq!(homes.read("guest/.claude/CLAUDE.md"), "A\nb\nC\n");
    assert_eq!(homes.read("guest/.claude/rules/clash.md"), "abC");
    assert_eq!(homes.read("guest/.claude/rules/clash.md.host"), "Abc");
    let settings = homes.settings("guest/.claude/settings.json");
    assert_eq!(settings, json!({"model": 2, "theme": 3, "own": 3}));
    assert_eq!(homes.read("guest/.claude/history.jsonl"), ["1", "3", "2"].map(prompt).concat());
    assert_eq!(homes.read("guest/.claude/agents/edited"), "new");
    assert!(!homes.path("guest/.claude/agents/untouched").exists());
    assert_eq!(homes.read("owner/.claude/CLAUDE.md"), "A\nb\nc\n");

    let inodes = || Vec::from_iter(homes.holding("").iter().map(|it| it.metadata().unwrap().ino()));
    let before = inodes();
    homes.prepare("claude", &[]);
    assert_eq!(before, inodes(), "with nothing to do, nothing is written");
}

#[test]
fn rules_stay_while_the_owners_file_cannot_be_read() {
    let (homes, file) = (Homes::new(), ".claude/settings.json");
    let rules = json!({"deny": ["Bash(git push)"]});
    let settings = [json!({"permissions": rules}).to_string(), "{ // oops".into(), "{}".into()];
    let rules_after = settings.map(|text| {
        homes.write(&format!("owner/{file}"), text);
        homes.prepare("claude", &[]);
        homes.holding("git push").contains(&homes.path(&format!("guest/{file}")))
    });
    assert_eq!(rules_after, [true, true, false]);
}

#[test]
fn a_placeholders_login_goes_with_its_key_and_the_guests_own_stays() {
    let homes = Homes::new();
    homes.prepare("codex", &["OPENAI_API_KEY"]);
    homes.prepare("codex", &[]);
    assert!(!homes.path("guest/.codex/auth.json").exists());
    let login = json!({"auth_mode": "chatgpt", "OPENAI_API_KEY": null, "tokens": {"a": "b"}});
    homes.write("guest/.codex/auth.json", &login);
    for keys in [&[][..], &["OPENAI_API_KEY"], &[]] {
        homes.prepare("codex", keys);
        assert_eq!(homes.settings("guest/.codex/auth.json"), login);
    }
}

#[test]
fn links_fifos_and_a_forged_record_in_the_sandbox_reach_nothing() {
    let homes = Homes::new();
    for path in ["CLAUDE.md", "rules/a", "agents/a", "agents/b", "agents/c"] {
        homes.write(&format!("owner/.claude/{path}"), "new");
    }
    homes.write("outside/a", "{}");
    symlink(homes.path("outside"), homes.path("guest/.claude/rules")).unwrap();
    for link in [".claude.json", ".claude/CLAUDE.md", ".claude/agents/.agentvm-draft"] {
        symlink(homes.path("outside/a"), homes.path(&format!("guest/{link}"))).unwrap();
    }
    nix::unistd::mkfifo(&homes.path("guest/.claude/agents/a"), nix::sys::stat::Mode::S_IRWXU)
        .unwrap();
    fs::File::create(homes.path("guest/.claude/settings.json")).unwrap().set_len(1 << 40).unwrap();
    let given = json!({"stamp": "", "len": 2, "digest": copier::digest(b"{}")});
    let absolute = homes.path("outside/a").to_str().unwrap().to_owned();
    let files = json!({"../outside/a": given, absolute: given, ".claude/rules/a": given});
    let record = json!({"version": 1, "files": files, "skipped": [], "settings": {}});
    homes.write("guest/.agentvm/copied.json", record);
    homes.prepare("claude", &[]);
    assert_eq!(homes.read("outside/a"), "{}");
    assert_eq!(fs::read_dir(homes.path("outside")).unwrap().count(), 1);
    assert_eq!(homes.read("guest/.claude/agents/b"), "new");
}

#[test]
fn the_owners_links_are_followed_unless_an_agent_could_have_made_them() {
    let homes = Homes::new();
    homes.write("dotfiles/notes", "mine");
    homes.write("dotfiles/skill/SKILL.md", "mine");
    homes.write("private", "LEAK");
    homes.write("owner/.ssh/config", "LEAK");
    for (link, target) in [
        ("owner/.claude/CLAUDE.md", "dotfiles/notes"),
        ("owner/.claude/skills/a", "dotfiles/skill"),
        ("dotfiles/skill/deep", "private"),
        ("owner/.claude/rules/ssh", "owner/.ssh/config"),
        ("my.project/commands/a", "private"),
        ("owner/.claude/commands", "my.project/commands"),
        ("owner/.claude/agents/a", "my.project/commands/a"),
    ] {
        symlink(homes.path(target), homes.path(link)).unwrap();
    }
    homes.prepare("claude", &[]);
    assert_eq!(homes.read("guest/.claude/CLAUDE.md"), "mine");
    assert_eq!(homes.read("guest/.claude/skills/a/SKILL.md"), "mine");
    assert_eq!(homes.holding("LEAK"), [""; 0].map(PathBuf::from));
}

fn any_settings() -> impl Strategy<Value = Settings> {
    let table =
        |value| prop::collection::btree_map("[abc]", value, 0..3).prop_map(Settings::from_iter);
    let list = prop::collection::vec(0..3, 0..3).prop_map(Value::from);
    let leaf = prop_oneof![(0..3).prop_map(Value::from), list];
    table(leaf.prop_recursive(2, 8, 3, move |inner| table(inner).prop_map(Value::from)).boxed())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_change_on_one_side_or_the_same_on_both_is_the_result(
        base in any_settings(),
        changed in any_settings(),
    ) {
        for (guests, new) in [(&base, &changed), (&changed, &base), (&changed, &changed)] {
            let mut merged = guests.clone();
            settings::merge(&mut merged, &base, new);
            prop_assert_eq!(&merged, &changed);
        }
    }
}
