//! The `[profiles.NAME]` tables of the configuration file.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::HeaderName;
use percent_encoding::percent_decode_str;

use super::entry::Entry;
use super::paths;
use crate::fs::HidePatterns;
use crate::plan::{Profile, SnapshotMode};
use crate::policy::{Host, Mode, Proxy, Rule, RuleSet, Secret, SecretLocation, SecretSource};

const KEYS: &str = "allow, deny, mode, lifetime, dns, ca_file, proxy, no_proxy, \
                    allow_engine_socket, secrets, review, direct, hide and snapshots";
const SECRET_KEYS: &str = "file, command, interval, env, hosts, header, query and placeholder";
const MAX_NAME_LEN: usize = 64;
const DEFAULT_INTERVAL: Duration = Duration::from_secs(300);
const LONGEST_TIME: Duration = Duration::from_secs(10 * 366 * 24 * 3600);
/// These say where a request goes and where it ends.
const FRAMING_HEADERS: [&str; 5] =
    ["connection", "content-length", "host", "transfer-encoding", "upgrade"];

/// Relative paths start at `folder`.
pub fn parse(profiles: &Entry<'_>, folder: &Path) -> Result<Vec<Profile>> {
    profiles.entries()?.map(|entry| profile(&entry, folder)).collect()
}

fn profile(table: &Entry<'_>, folder: &Path) -> Result<Profile> {
    let name = table.key.get();
    if !table.item.is_table_like() {
        return Err(table.error(format!("{name:?} belongs in a named profile: [profiles.NAME]")));
    }
    if !is_word(name, "-_") || name.starts_with('-') {
        return Err(table.error(format!(
            "a profile's name has up to {MAX_NAME_LEN} letters, digits, - and _, unlike {name:?}"
        )));
    }
    let mut profile = Profile { name: name.into(), ..Profile::default() };
    let policy = &mut profile.policy;
    for entry in table.entries()? {
        match entry.key.get() {
            "allow" => policy.rules.allow = rules(&entry)?,
            "deny" => policy.rules.deny = rules(&entry)?,
            "mode" => policy.mode = entry.string(mode)?,
            "lifetime" => policy.lifetime = Some(entry.string(duration)?),
            "dns" => policy.dns = entry.list(name_server)?,
            "ca_file" => policy.ca_file = Some(entry.string(|it| paths::resolve(it, folder))?),
            "proxy" => policy.proxy = Some(entry.string(proxy)?),
            "no_proxy" => policy.no_proxy = rules(&entry)?,
            "allow_engine_socket" => policy.allow_engine_socket = entry.flag()?,
            "secrets" => {
                let secrets = entry.entries()?.map(|entry| secret(&entry, folder));
                policy.secrets = secrets.collect::<Result<_>>()?;
            }
            "review" => {
                profile.review = match entry.item.as_bool() {
                    Some(is_on) => is_on.then(|| "/".to_owned()).into_iter().collect(),
                    None if entry.item.is_array() => entry.list(mount_point)?,
                    None => return Err(entry.must_be(r#"true, or a list such as ["/workspace"]"#)),
                }
            }
            "snapshots" => profile.snapshots = entry.string(snapshot_mode)?,
            "direct" => profile.direct = entry.list(mount_point)?,
            "hide" => {
                let mut hidden = HidePatterns::default();
                profile.hide = entry.list(|it| hidden.push_checked(it).map(|()| it.to_owned()))?;
            }
            _ => return Err(entry.unknown(KEYS)),
        }
    }
    if !profile.direct.is_empty() && !profile.reviews() {
        return Err(
            table.error(format!("{name} has `direct`, and reviews nothing; add `review = true`"))
        );
    }
    Ok(profile)
}

fn rules(entry: &Entry<'_>) -> Result<RuleSet> {
    Ok(entry.list(str::parse::<Rule>)?.into_iter().collect())
}

fn mount_point(path: &str) -> Result<String> {
    let path = path.trim();
    ensure!(
        path.starts_with('/')
            && path.contains(|c| c != '/')
            && path.split('/').all(|it| it != ".."),
        "{path:?} is not where a mount is in the container; write it like \"/workspace\""
    );
    Ok(path.to_owned())
}

fn is_word(text: &str, marks: &str) -> bool {
    (1..=MAX_NAME_LEN).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

fn mode(text: &str) -> Result<Mode> {
    match text.to_ascii_lowercase().as_str() {
        "enforce" => Ok(Mode::Enforce),
        "audit" => Ok(Mode::Audit),
        "ask" => Ok(Mode::Ask),
        _ => bail!(r#"the mode is "enforce", "audit" or "ask""#),
    }
}

fn snapshot_mode(text: &str) -> Result<SnapshotMode> {
    match text.to_ascii_lowercase().as_str() {
        "manual" => Ok(SnapshotMode::Manual),
        "turns" => Ok(SnapshotMode::Turns),
        _ => bail!(r#"write "turns" or "manual""#),
    }
}

fn duration(text: &str) -> Result<Duration> {
    // In lower case, since "30M" would be months.
    let time = humantime::parse_duration(&text.to_ascii_lowercase()).ok();
    let time = time.filter(|time| (Duration::from_secs(1)..=LONGEST_TIME).contains(time));
    time.context(r#"write a time from a second to ten years, such as "90s", "45m" or "8h""#)
}

fn name_server(text: &str) -> Result<SocketAddr> {
    match Host::with_port(text.trim()) {
        Ok((Host::Address(address), port)) => Ok((address, port.unwrap_or(53)).into()),
        _ => bail!("{text:?} is not a DNS server's address, such as \"192.0.2.53\""),
    }
}

/// An error must not quote it, since it may hold a password.
fn proxy(url: &str) -> Result<Proxy> {
    let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
    let is_encrypted = scheme.eq_ignore_ascii_case("https");
    ensure!(
        is_encrypted || scheme.eq_ignore_ascii_case("http"),
        "the proxy must use HTTP or HTTPS"
    );
    let (account, place) = rest.rsplit_once('@').map_or((None, rest), |(a, b)| (Some(a), b));
    let (host, port) = Host::with_port(place.trim_end_matches('/'))
        .ok()
        .context("write it as http://HOST:PORT")?;
    let authorization = account.map(|account| {
        let pair: Vec<u8> = percent_decode_str(account).collect();
        format!("Basic {}", BASE64_STANDARD.encode(pair))
    });
    let port = port.unwrap_or(if is_encrypted { 443 } else { 80 });
    Ok(Proxy { host, port, is_encrypted, authorization })
}

fn secret(table: &Entry<'_>, folder: &Path) -> Result<Secret> {
    let name = table.key.get();
    if !table.item.is_table_like() || !is_word(name, "_") || name.starts_with(char::is_numeric) {
        return Err(table
            .error("a secret is a table with a variable's name: [profiles.NAME.secrets.API_KEY]"));
    }
    let (mut file, mut words, mut interval, mut header) = (None, None, None, None);
    let (mut variable, mut query) = (None, None);
    let (mut hosts, mut placeholder) = (Vec::new(), format!("agentvm-placeholder-for-{name}"));
    for entry in table.entries()? {
        match entry.key.get() {
            "file" => file = Some(entry.string(|it| paths::resolve(it, folder))?),
            "command" => words = Some(command(&entry, folder)?),
            "interval" => interval = Some(entry.string(duration)?),
            "env" => variable = Some(entry.string(variable_name)?),
            "query" => query = Some(entry.string(parameter_name)?),
            "hosts" => hosts = entry.list(destination)?,
            "header" => header = Some(entry.string(header_name)?),
            "placeholder" => placeholder = entry.string(custom_placeholder)?,
            _ => return Err(entry.unknown(SECRET_KEYS)),
        }
    }
    let needs = |what: &str| table.error(format!("the secret {name} needs {what}"));
    let source = match (file, words, variable, interval) {
        (Some(file), None, None, None) => SecretSource::File(file),
        (Some(_), None, None, Some(_)) => return Err(needs("no interval; its file is watched")),
        (None, Some(words), None, _) => {
            SecretSource::Command { words, interval: interval.unwrap_or(DEFAULT_INTERVAL) }
        }
        (None, None, Some(name), None) => SecretSource::Env(name),
        _ => return Err(needs("either file, command or env")),
    };
    if hosts.is_empty() {
        return Err(needs(r#"the hosts that it may go to, as in hosts = ["api.example.com"]"#));
    }
    let location = match (header, query) {
        (Some(name), None) => SecretLocation::Header(name),
        (None, Some(name)) => SecretLocation::Query(name),
        (None, None) => return Err(needs(r#"its header, as in header = "authorization""#)),
        (Some(_), Some(_)) => return Err(needs("either header or query, and not both")),
    };
    Ok(Secret { name: name.into(), source, hosts, location, placeholder })
}

fn command(entry: &Entry<'_>, folder: &Path) -> Result<Vec<String>> {
    let mut words = entry.list(|word| Ok(word.to_owned()))?;
    let program = words.first_mut().filter(|program| !program.is_empty());
    let program = program.ok_or_else(|| entry.must_be("a program and its arguments"))?;
    if program.contains('/') {
        *program = paths::resolve(program, folder)?.to_string_lossy().into_owned();
    }
    Ok(words)
}

fn destination(text: &str) -> Result<Rule> {
    let rule: Rule = text.parse()?;
    ensure!(
        rule.is_destination(),
        "a secret goes to a name or one address, with no path; not to {text:?}"
    );
    Ok(rule)
}

fn header_name(text: &str) -> Result<HeaderName> {
    let name = text.trim_end_matches(':').parse::<HeaderName>().ok();
    let name = name.filter(|name| !FRAMING_HEADERS.contains(&name.as_str()));
    name.context(r#"write only the header's name, such as "authorization" or "x-api-key""#)
}

fn parameter_name(text: &str) -> Result<String> {
    ensure!(is_word(text, "-._~"), r#"write only the parameter's name, such as "key""#);
    Ok(text.to_owned())
}

fn variable_name(text: &str) -> Result<String> {
    let is_name = is_word(text, "_") && !text.starts_with(char::is_numeric);
    ensure!(is_name, r#"write only the variable's name, such as "API_KEY""#);
    Ok(text.to_owned())
}

fn custom_placeholder(text: &str) -> Result<String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic() && byte != b':');
    ensure!(is_plain && !text.is_empty(), "the value must be ASCII, with no space or colon");
    Ok(text.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::config::Config;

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
        config.map(|config| config.profiles).map_err(|error| format!("{error:#}"))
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

    #[test]
    fn a_proxy_may_have_an_account() {
        let parsed = proxy("HTTP://me:p%40ss@Proxy.test:3128/").unwrap();
        assert_eq!((parsed.host.to_string().as_str(), parsed.port), ("proxy.test", 3128));
        assert_eq!(parsed.authorization.unwrap(), "Basic bWU6cEBzcw==");
        assert!(proxy("socks5://proxy.test").is_err());
    }

    #[test]
    fn the_examples_are_valid_and_narrow() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/profiles");
        let files: Vec<_> = std::fs::read_dir(folder).unwrap().flatten().collect();
        assert!(!files.is_empty());
        for file in files {
            for Profile { name, policy, .. } in
                parse(&std::fs::read_to_string(file.path()).unwrap()).unwrap()
            {
                assert!(
                    policy.rules.allow.iter().all(|rule| rule.single_target().is_some()),
                    "{name}"
                );
            }
        }
    }
}
