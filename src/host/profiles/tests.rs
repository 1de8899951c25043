//! Tests of parsing, `extends`, the presets and writing.

use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::host::config::Config;
use crate::plan::Profile;
use crate::policy::{Mode, SecretSource};

const EXAMPLE: &str = r#"[profiles.coding]
allow = ["api.example.com", "*.example.org", "git.example.com:22", "192.0.2.0/24"]
deny = ["upload.example.org"]     # wins over allow
lifetime = "8h"
dns = ["192.0.2.53"]
ca_file = "corp.pem"

[profiles.coding.secrets.API_KEY]
file = "/etc/agentvm/api-key"
hosts = ["api.example.com"]
header = "X-Api-Key"
"#;

fn parse(text: &str) -> Result<Vec<Profile>, String> {
    let config = Config::parse(text, Path::new("/conf"));
    config.and_then(|config| config.profiles.all()).map_err(|error| format!("{error:#}"))
}

#[test]
fn a_secret_is_bound_to_its_hosts_and_to_tls() {
    let policy = parse(EXAMPLE).unwrap().remove(0).policy;
    assert_eq!(policy.lifetime, Some(Duration::from_secs(8 * 3600)));
    assert_eq!(policy.ca_file, Some("/conf/corp.pem".into()));
    assert_eq!(policy.secrets[0].location.to_string(), "x-api-key");
    let goes =
        |host: &str, port, tls| policy.secrets[0].may_go_to(&host.parse().unwrap(), port, tls);
    assert!(goes("API.example.com.", 443, true));
    assert!(!goes("api.example.com", 80, false) && !goes("api.example.com", 443, false));
    assert!(!goes("api.example.com", 8443, true) && !goes("a.api.example.com", 443, true));
}

#[test]
fn a_mistake_names_its_line() {
    for (old, new, start) in [
        ("deny =", "denny =", "line 3: unknown key \"denny\""),
        ("deny =", "Deny =", "line 3: unknown key \"Deny\""),
        (r#"["upload.example.org"]"#, r#""upload.example.org""#, "line 3: deny must be a list"),
        (r#""*.example.org""#, "\n\"*example.org\"", "line 3: \"*example.org\" is not a rule"),
        (r#""8h""#, "8", "line 4: lifetime must be a string"),
        ("8h", "8", "line 4: lifetime: write a time"),
        ("8h", "0s", "line 4: lifetime: write a time"),
        ("192.0.2.53", "dns.test", "line 5: \"dns.test\" is not a DNS server"),
        ("ca_file", "mode", "line 6: mode: the mode is"),
        ("secrets.API_KEY", "secret.API_KEY", "line 8: unknown key \"secret\""),
        ("secrets.API_KEY", "secrets.API-KEY", "line 8: a secret is a table"),
        ("\nfile =", "\n#", "line 8: the secret API_KEY needs either"),
        ("hosts =", "#", "line 8: the secret API_KEY needs the hosts"),
        (r#"hosts = ["api.example.com"]"#, r#"hosts = ["*"]"#, "line 10: a secret goes to"),
        ("X-Api-Key", "Authorization: Bearer", "line 11: header: write only"),
        ("[profiles.coding]", "[profiles]", "line 2: \"allow\" belongs in a named profile"),
        ("[profiles.coding]", "[profiles.\"a b\"]", "line 1: a profile's name"),
    ] {
        let error = parse(&EXAMPLE.replace(old, new)).unwrap_err();
        assert!(error.starts_with(start), "{new:?} gave {error:?}");
    }
}

fn profiles(text: &str) -> Profiles {
    Config::parse(text, Path::new("/conf")).unwrap().profiles
}

fn allowed(profile: &Profile) -> Vec<String> {
    profile.policy.rules.allow.iter().map(ToString::to_string).collect()
}

fn stack(texts: &[&str], is_set: impl Fn(&str) -> bool) -> anyhow::Result<Profile> {
    let mut stack = Stack::default();
    for text in texts {
        stack
            .push(Layer::from_file(text, Path::new("/conf/a.toml"), &[])?, &Profiles::default())?;
    }
    stack.finish("a", is_set)
}

#[test]
fn lists_add_up_and_the_later_value_wins() {
    let profiles = profiles(
        "[profiles]
        top = { extends = ['left', 'right'], allow = ['top', 'base'], hide = ['!a.pem'] }
        left = { extends = ['base'], allow = ['left'], mode = 'ask', lifetime = '2h' }
        right = { extends = ['base'], allow = ['right'], lifetime = '3h', review = false }
        base = { allow = ['base'], mode = 'audit', hide = ['*.pem'], review = true, direct = ['/a'] }",
    );
    let top = profiles.get("top").unwrap();
    assert_eq!(allowed(&top), ["base", "left", "right", "top"]);
    assert_eq!(
        (top.policy.mode, top.policy.lifetime),
        (Mode::Ask, Some(Duration::from_secs(3 * 3600)))
    );
    assert_eq!(top.hide, ["*.pem", "!a.pem"]);
    assert!(!top.reviews() && top.direct.is_empty() && profiles.get("left").unwrap().reviews());
}

#[test]
fn a_profile_may_have_the_name_of_a_preset() {
    let profiles = profiles(
        "[profiles]
        debian = { allow = ['mine'] }
        pypi = { extends = ['pypi', 'debian'] }
        maven = { allow = ['mine'] }
        java = { extends = ['gradle'] }",
    );
    assert_eq!(allowed(&profiles.get("debian").unwrap()), ["mine"]);
    assert_eq!(
        allowed(&profiles.get("pypi").unwrap()),
        ["pypi.org", "files.pythonhosted.org", "mine"]
    );
    assert_eq!(allowed(&profiles.get("java").unwrap())[0], "repo.maven.apache.org");
}

#[test]
fn a_mistake_in_extends_is_named() {
    let chain: String = (0..20).map(|it| format!("p{it}.extends = ['p{}']\n", it + 1)).collect();
    for (text, error) in [
        (
            "a.extends = [\n'pipy']",
            "line 3: there is no preset or profile \"pipy\"; `agentvm policy",
        ),
        (
            "a.extends = ['GitHub']",
            "line 2: there is no preset or profile \"GitHub\"; did you mean \"github\"?",
        ),
        (
            "a.extends = ['crates.io']",
            "line 2: there is no preset or profile \"crates.io\"; did you mean",
        ),
        ("a.extends = 'npm'", "line 2: extends must be a list"),
        ("a.extends = ['a']", "line 2: a extends a, which is a circle"),
        (
            "a.extends = ['b']\nb.extends = ['c']\nc.extends = ['b']",
            "line 4: b extends c extends b,",
        ),
        ("a.extends = ['b']\nb.denny = []", "line 3: unknown key \"denny\""),
        (&chain, "line 17: `extends` goes more than 16"),
    ] {
        let found = parse(&format!("[profiles]\n{text}")).unwrap_err();
        assert!(found.starts_with(error), "{text:?} gave {found:?}");
    }
}

#[test]
fn a_preset_s_secret_is_there_only_if_it_has_a_value() {
    let sources = |texts: &[&str], set: &str| -> Vec<_> {
        let secrets = stack(texts, |variable| variable == set).unwrap().policy.secrets;
        secrets.into_iter().map(|secret| secret.source).collect()
    };
    let (gemini, key) = ("extends = ['gemini']", "GEMINI_API_KEY");
    assert_eq!(sources(&[gemini], ""), []);
    assert_eq!(sources(&[gemini], key), [SecretSource::Env(key.into())]);
    assert_eq!(sources(&[gemini, "secrets.GEMINI_API_KEY.hosts = ['a.test']"], ""), []);
    assert_eq!(
        sources(&[gemini, "secrets.GEMINI_API_KEY.env = 'A'"], ""),
        [SecretSource::Env("A".into())]
    );

    let (gitlab, file) = ("extends = ['gitlab']", SecretSource::File("/conf/key".into()));
    assert_eq!(sources(&[gitlab], "GITLAB_TOKEN"), []);
    assert_eq!(sources(&[gitlab, "secrets.GITLAB_TOKEN.file = 'key'"], ""), [file.clone(), file]);
    let error = stack(&[gitlab, "\nsecrets.GITLAB_TOKEN.header = 'a'"], |_| true).unwrap_err();
    assert!(error.to_string().starts_with("/conf/a.toml: line 2: the secret GITLAB_TOKEN needs"));
}

#[test]
fn secrets_under_a_mistyped_name_fail_the_profile_that_was_meant() {
    let profiles = profiles(&(EXAMPLE.replace("coding.secrets", "codng.secrets") + "[profiles.b]"));
    assert_eq!(profiles.names().collect::<Vec<_>>(), ["coding", "b"]);
    assert_eq!(
        profiles.get("coding").unwrap_err().to_string(),
        "line 8: a secret is for \"codng\", which is no profile; did you mean \"coding\"?"
    );
    profiles.get("b").unwrap();
    let error = parse(&EXAMPLE.replace("coding.secrets", "other.secrets")).unwrap_err();
    assert!(error.ends_with("correct the name, or add [profiles.other]"), "{error}");
    let (keys, secret) = EXAMPLE.split_once("\n\n").unwrap();
    assert_eq!(parse(&format!("{secret}{keys}")), parse(EXAMPLE));
}

#[test]
fn a_mistake_in_a_profile_leaves_the_settings_and_other_profiles_usable() {
    let config = |mistake: &str| {
        let text = format!("data_dir = '/d'\n[profiles.good]\n[profiles.bad]\n{mistake}");
        Config::parse(&text, Path::new("/conf")).unwrap()
    };
    let (wrong_key, not_toml) = (config("denny = []"), config("deny = [a.test]"));
    wrong_key.profiles.get("good").unwrap();
    for config in [wrong_key, not_toml] {
        assert_eq!(config.data_dir, Some("/d".into()));
        assert!(config.profiles.get("bad").unwrap_err().to_string().starts_with("line 4: "));
        assert!(config.profiles.all().is_err());
    }
}

fn files_in(folder: &str) -> Vec<std::path::PathBuf> {
    let entries = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn every_preset_and_example_is_valid_and_has_no_wildcard() {
    assert_eq!(files_in("presets").len(), PRESETS.len());
    let mut all = Vec::new();
    for preset in PRESETS {
        assert!(preset.text.starts_with("# ") && preset.description().ends_with('.'));
        all.push(stack(&[&format!("extends = ['{}']", preset.name)], |_| true).unwrap());
    }
    for file in files_in("examples/profiles") {
        all.extend(parse(&std::fs::read_to_string(file).unwrap()).unwrap());
    }
    assert!(all.len() > PRESETS.len());
    for Profile { policy, .. } in all {
        assert_eq!((policy.mode, policy.allow_engine_socket), (Mode::Enforce, false));
        for rule in policy.rules.allow.iter().chain(policy.secrets.iter().flat_map(|it| &it.hosts))
        {
            let (host, _, port) = rule.single_target().unwrap_or_else(|| panic!("{rule} is broad"));
            assert!(host.name().is_some_and(|name| !name.is_local()), "{rule}");
            assert!(port.is_none_or(|port| port == 443), "{rule}");
        }
    }
}

#[test]
fn a_whole_profile_depends_on_no_other_file() {
    for text in ["extends = ['npm']", "ca_file = 'a'", "ca_file = '~/a'", "version = 2"] {
        from_toml("a", text).unwrap_err();
    }
}

#[test]
fn what_is_printed_has_no_password_and_what_would_change_is_not_written() {
    let mut profile = stack(&["proxy = 'me:pass@proxy.test:1'\nreview = true"], |_| true).unwrap();
    assert_eq!(
        to_masked_toml(&profile),
        "mode = \"enforce\"\nproxy = \"http://***@proxy.test:1\"\nreview = true\n"
    );
    profile.direct.push("/a ".into());
    to_toml(&profile).unwrap_err();
}

/// One line of a layer, with texts that TOML and URLs must escape.
fn any_key() -> impl Strategy<Value = String> {
    let keys = [
        r#"(allow|deny|no_proxy) = \[('((GET,PUT )?[ab]\.test(/[a"\\é*]{1,3})?|\*\.a\.test:22|\[2001:db8::1\]:1-9)',){0,9}\]"#,
        "mode = '(ask|audit|enforce)'|snapshots = '(turns|manual)'|allow_engine_socket = (true|false)",
        "lifetime = '[1-9][0-9]{0,2}(s|m|h|d)( 7ms)?'",
        r"dns = \['(192\.0\.2\.53|\[2001:db8::1\]:5353)'\]",
        r#"ca_file = '[a/"\\é #]{0,5}a'"#,
        r"proxy = '(https?://)?(([a:@é/]|%ff|%25){0,6}@)?(a\.test|\[2001:db8::1\])(:8)?'",
        r"review = (true|false|\['/[ab]'\]\ndirect = \['/c d'\])",
        r"hide = \['\*\.[ab]'\]",
        r"extends = \['(claude|codex|github|npm)'\]",
        r#"secrets\.[AB] = \{ (file = 'a'|env = 'A'|command = \['\./a', '[ "\\]{0,3}', "\\n"\](, interval = '9s')?), hosts = \['(http://)?a\.test'\], (header|query) = 'Key'(, placeholder = 'a"')? \}"#,
    ];
    proptest::strategy::Union::new(keys)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        cases: 128,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_written_profile_reads_back_the_same(layers in prop::collection::vec(any_key(), 0..12)) {
        let layers: Vec<_> = layers.iter().map(String::as_str).collect();
        let profile = stack(&layers, |_| true).unwrap();
        prop_assert_eq!(from_toml("a", &to_toml(&profile).unwrap()).unwrap(), profile);
    }
}
