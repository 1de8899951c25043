//! Parses the single values in a profile.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::HeaderName;
use percent_encoding::percent_decode_str;

use crate::host::paths;
use crate::plan::SnapshotMode;
use crate::policy::{Host, Mode, Proxy, Rule};

pub const MAX_NAME_LEN: usize = 64;
const LONGEST_TIME: Duration = Duration::from_secs(10 * 366 * 24 * 3600);
/// These say where a request goes and where it ends.
const FRAMING_HEADERS: [&str; 5] =
    ["connection", "content-length", "host", "transfer-encoding", "upgrade"];

/// A relative path starts at `folder`, and is an error without one.
pub fn path(text: &str, folder: Option<&Path>) -> Result<PathBuf> {
    let Some(folder) = folder else {
        ensure!(text.starts_with('/'), "the path must be absolute");
        return Ok(text.into());
    };
    paths::resolve(text, folder)
}

/// The host's path of a Unix socket, or of a folder of them.
pub fn socket_path(text: &str, folder: Option<&Path>) -> Result<PathBuf> {
    let text = text.trim();
    ensure!(
        !text.is_empty() && !text.contains('*') && text.split('/').all(|it| it != ".."),
        "{text:?} is not the path of a socket or of its folder; write it like \"/run/postgresql\""
    );
    path(text, folder)
}

pub fn mount_point(path: &str) -> Result<String> {
    let path = path.trim();
    ensure!(
        path.starts_with('/')
            && path.contains(|c| c != '/')
            && path.split('/').all(|it| it != ".."),
        "{path:?} is not where a mount is in the container; write it like \"/workspace\""
    );
    Ok(path.to_owned())
}

/// "/" stands for `review = true`, which one layer may have while another names mounts.
pub fn reviewed_mount(path: &str) -> Result<String> {
    if path == "/" { Ok(path.into()) } else { mount_point(path) }
}

/// Returns it with no `.`, and with no doubled or final slash.
pub fn private_folder(text: &str) -> Result<String> {
    let text = text.trim();
    let names: Vec<_> = text.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    let advice = match names[..] {
        [] | ["~"] => r#"name a folder in the project, such as "node_modules""#,
        _ if text.contains(['*', '?', '[', '{']) || text.starts_with('!') => {
            "patterns are not allowed, so list each folder"
        }
        _ if text.contains([',', ';']) => "give each folder its own quotes",
        _ if text.contains('$') || text.starts_with('~') && names[0] != "~" => {
            r#"nothing is expanded but "~/", which is the container's home"#
        }
        _ if text.contains('\\') => "write a slash between names",
        _ if names.contains(&"..") => r#"write it without "..""#,
        _ if names.contains(&".git") => "git's own files must reach the host",
        _ if text.contains(char::is_control) || names.iter().any(|name| name.len() > 255) => {
            "no folder has such a name"
        }
        [first, ..] if first == "~" && !text.starts_with('~') => r#"write "~/" at the very start"#,
        _ => {
            return Ok(format!(
                "{}{}",
                if text.starts_with('/') { "/" } else { "" },
                names.join("/")
            ));
        }
    };
    bail!("{text:?} cannot be private; {advice}")
}

pub fn is_word(text: &str, marks: &str) -> bool {
    (1..=MAX_NAME_LEN).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

pub fn mode(text: &str) -> Result<Mode> {
    match text.to_ascii_lowercase().as_str() {
        "enforce" => Ok(Mode::Enforce),
        "audit" => Ok(Mode::Audit),
        "ask" => Ok(Mode::Ask),
        _ => bail!(r#"the mode is "enforce", "audit" or "ask""#),
    }
}

pub fn snapshot_mode(text: &str) -> Result<SnapshotMode> {
    match text.to_ascii_lowercase().as_str() {
        "manual" => Ok(SnapshotMode::Manual),
        "turns" => Ok(SnapshotMode::Turns),
        _ => bail!(r#"write "turns" or "manual""#),
    }
}

pub fn duration(text: &str) -> Result<Duration> {
    // In lower case, since "30M" would be months.
    let time = humantime::parse_duration(&text.to_ascii_lowercase()).ok();
    let time = time.filter(|time| (Duration::from_secs(1)..=LONGEST_TIME).contains(time));
    time.context(r#"write a time from a second to ten years, such as "90s", "45m" or "8h""#)
}

pub fn name_server(text: &str) -> Result<SocketAddr> {
    match Host::with_port(text.trim()) {
        Ok((Host::Address(address), port)) => Ok((address, port.unwrap_or(53)).into()),
        _ => bail!("{text:?} is not a DNS server's address, such as \"192.0.2.53\""),
    }
}

/// An error must not quote it, since it may hold a password.
pub fn proxy(url: &str) -> Result<Proxy> {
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

pub fn destination(text: &str) -> Result<Rule> {
    let rule: Rule = text.parse()?;
    ensure!(
        rule.is_destination(),
        "a secret goes to a name or one address, with no path; not to {text:?}"
    );
    Ok(rule)
}

pub fn header_name(text: &str) -> Result<HeaderName> {
    let name = text.trim_end_matches(':').parse::<HeaderName>().ok();
    let name = name.filter(|name| !FRAMING_HEADERS.contains(&name.as_str()));
    name.context(r#"write only the header's name, such as "authorization" or "x-api-key""#)
}

pub fn parameter_name(text: &str) -> Result<String> {
    ensure!(is_word(text, "-._~"), r#"write only the parameter's name, such as "key""#);
    Ok(text.to_owned())
}

pub fn variable_name(text: &str) -> Result<String> {
    let is_name = is_word(text, "_") && !text.starts_with(char::is_numeric);
    ensure!(is_name, r#"write only the variable's name, such as "API_KEY""#);
    Ok(text.to_owned())
}

pub fn custom_placeholder(text: &str) -> Result<String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic() && byte != b':');
    ensure!(is_plain && !text.is_empty(), "the value must be ASCII, with no space or colon");
    Ok(text.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_private_folder_is_one_plain_path() {
        for (text, path) in
            [(" ./target/ ", "target"), ("~//.cache", "~/.cache"), ("/a/./b c", "/a/b c")]
        {
            assert_eq!(private_folder(text).unwrap(), path);
        }
        for text in [
            "", ".", "/", "~/", "./~/a", "~me/a", "$HOME/a", "**/a", "a, b", "../a", "a\\b",
            ".git", "a\0",
        ] {
            assert!(private_folder(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_proxy_may_have_an_account() {
        let parsed = proxy("HTTP://me:p%40ss@Proxy.test:3128/").unwrap();
        assert_eq!((parsed.host.to_string().as_str(), parsed.port), ("proxy.test", 3128));
        assert_eq!(parsed.authorization.unwrap(), "Basic bWU6cEBzcw==");
        assert!(proxy("socks5://proxy.test").is_err());
    }
}
