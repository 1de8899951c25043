//! Writes a whole profile as TOML, and reads that back.

use std::fmt::Display;

use anyhow::{Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use humantime::format_duration;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use toml_edit::{Array, DocumentMut, Item, Table, value};

use super::layer::{Layer, VERSION};
use super::secret::default_placeholder;
use crate::plan::{Profile, SnapshotMode};
use crate::policy::{Proxy, Secret, SecretLocation, SecretSource};

const ESCAPED_IN_ACCOUNT: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b':').remove(b'-').remove(b'.').remove(b'_');
const MASK: &str = "***";
/// A longer list gets a line for each item.
const MAX_INLINE_LEN: usize = 72;

/// Text from which [`from_toml`] makes the same profile. It has the proxy's password, if any.
pub fn to_toml(profile: &Profile) -> Result<String> {
    let text = format!("version = {VERSION}\n{}", document(profile, false));
    ensure!(
        from_toml(&profile.name, &text)? == *profile,
        "a path in the profile is not UTF-8, or ends with a space; rename it"
    );
    Ok(text)
}

/// Like [`to_toml`], for people to read: without the version, and with the proxy's password masked.
pub fn to_masked_toml(profile: &Profile) -> String {
    document(profile, true).to_string()
}

/// Parses what [`to_toml`] wrote. It opens no file and reads no variable.
pub fn from_toml(name: &str, text: &str) -> Result<Profile> {
    let layer = Layer::from_standalone(text)?;
    ensure!(layer.extends.is_empty(), "a whole profile cannot have `extends`");
    layer.finish(name, |_| true)
}

/// Leaves out the keys that are empty.
fn document(profile: &Profile, is_masked: bool) -> DocumentMut {
    let Profile { name: _, policy, review, direct, hide, private, snapshots } = profile;
    let mut secrets: Table = policy.secrets.iter().map(|it| (&it.name, secret(it))).collect();
    secrets.set_implicit(true);
    let root = table([
        ("mode", text(policy.mode)),
        ("allow", list(policy.rules.allow.iter())),
        ("deny", list(policy.rules.deny.iter())),
        ("lifetime", policy.lifetime.map(format_duration).and_then(text)),
        ("dns", list(&policy.dns)),
        ("ca_file", policy.ca_file.as_ref().and_then(|path| text(path.display()))),
        ("proxy", policy.proxy.as_ref().and_then(|proxy| text(url(proxy, is_masked)))),
        ("no_proxy", list(policy.no_proxy.iter())),
        ("sockets", list(policy.sockets.iter().map(|path| path.display()))),
        ("allow_engine_socket", policy.allow_engine_socket.then(|| value(true))),
        ("review", (*review == ["/"]).then(|| value(true)).or_else(|| list(review))),
        ("direct", list(direct)),
        ("hide", list(hide)),
        ("private", list(private)),
        ("snapshots", (*snapshots == SnapshotMode::Turns).then(|| value("turns"))),
        ("secrets", (!secrets.is_empty()).then_some(Item::Table(secrets))),
    ]);
    root.into()
}

fn secret(Secret { name, source, hosts, location, placeholder }: &Secret) -> Item {
    let (source, interval) = match source {
        SecretSource::File(path) => (("file", text(path.display())), None),
        SecretSource::Command { words, interval } => {
            (("command", list(words)), text(format_duration(*interval)))
        }
        SecretSource::Env(variable) => (("env", text(variable)), None),
    };
    let location = match location {
        SecretLocation::Header(name) => ("header", text(name)),
        SecretLocation::Query(name) => ("query", text(name)),
    };
    let placeholder = text(placeholder).filter(|_| *placeholder != default_placeholder(name));
    let keys = [
        source,
        ("interval", interval),
        ("hosts", list(hosts)),
        location,
        ("placeholder", placeholder),
    ];
    Item::Table(table(keys))
}

fn url(Proxy { host, port, is_encrypted, authorization }: &Proxy, is_masked: bool) -> String {
    let pair = authorization
        .as_ref()
        .and_then(|it| BASE64_STANDARD.decode(it.strip_prefix("Basic ")?).ok());
    let account = pair.map(|pair| percent_encode(&pair, ESCAPED_IN_ACCOUNT).to_string());
    // The user's name goes too, since some proxies take a token there.
    let account = account.map(|it| format!("{}@", if is_masked { MASK } else { &it }));
    let scheme = if *is_encrypted { "https" } else { "http" };
    format!("{scheme}://{}{}:{port}", account.unwrap_or_default(), host.bracketed())
}

fn table(keys: impl IntoIterator<Item = (&'static str, Option<Item>)>) -> Table {
    keys.into_iter().filter_map(|(key, item)| Some((key, item?))).collect()
}

fn text(text: impl Display) -> Option<Item> {
    Some(value(text.to_string()))
}

fn list(items: impl IntoIterator<Item = impl Display>) -> Option<Item> {
    let mut array: Array = items.into_iter().map(|item| item.to_string()).collect();
    if array.to_string().len() > MAX_INLINE_LEN {
        array.iter_mut().for_each(|item| item.decor_mut().set_prefix("\n    "));
        array.set_trailing_comma(true);
        array.set_trailing("\n");
    }
    (!array.is_empty()).then(|| value(array))
}
