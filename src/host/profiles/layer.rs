//! Parses the keys of one profile, and lays one such set of keys over another.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use super::origin::{Line, Origin};
use super::secret::PartialSecret;
use super::values;
use crate::fs::HidePatterns;
use crate::host::entry::Entry;
use crate::host::{text, toml};
use crate::plan::{Profile, SnapshotMode};
use crate::policy::{Mode, Policy, Proxy, Rule, RuleSet, Rules};

/// Of a file that has a profile's keys at its top level.
pub(super) const VERSION: i64 = 1;
const KEYS: &str = "extends, allow, deny, mode, lifetime, dns, ca_file, proxy, no_proxy, \
                    sockets, allow_engine_socket, secrets, review, direct, hide, private \
                    and snapshots";

/// A profile's keys as one table gives them, before `extends` and the defaults are applied.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layer {
    pub(super) extends: Vec<(String, Line)>,
    pub(super) secrets: Vec<PartialSecret>,
    pub(super) allow: Vec<Rule>,
    pub(super) deny: Vec<Rule>,
    mode: Option<Mode>,
    lifetime: Option<Duration>,
    dns: Vec<SocketAddr>,
    ca_file: Option<PathBuf>,
    proxy: Option<Proxy>,
    no_proxy: Vec<Rule>,
    sockets: Vec<PathBuf>,
    allow_engine_socket: Option<bool>,
    /// `review = false`, which drops the `review` and `direct` of earlier layers.
    ends_review: bool,
    review: Vec<String>,
    direct: Vec<(String, Line)>,
    hide: Vec<(String, Line)>,
    private: Vec<String>,
    snapshots: Option<SnapshotMode>,
}

impl Layer {
    /// Reads a file that has a profile's keys at its top level. A missing file is an empty layer.
    pub fn read(file: &Path) -> Result<Self> {
        Self::from_file(&text::read_trusted(file)?.unwrap_or_default(), file, &[])
    }

    /// Parses the top level of `text`, apart from `other_keys`, which are the caller's own. `file`
    /// is only named in errors, and gives the folder where relative paths start.
    pub fn from_file(text: &str, file: &Path, other_keys: &[&str]) -> Result<Self> {
        let origin = Origin { file: Some(file), folder: file.parent() };
        Self::from_top_level(text, origin, other_keys).with_context(|| file.display().to_string())
    }

    /// Like [`Self::from_file`], for the table `[key]`. Without that table, the layer is empty.
    pub fn from_table(text: &str, file: &Path, key: &str) -> Result<Self> {
        let origin = Origin { file: Some(file), folder: file.parent() };
        let parse = || {
            let document = toml::parse(text)?;
            let table = Entry::all_in(document.as_table(), text).find(|it| it.key.get() == key);
            table.map_or(Ok(Self::default()), |table| Self::parse(table.entries()?, origin))
        };
        parse().with_context(|| file.display().to_string())
    }

    /// A layer that has only `extends`.
    pub fn extending(names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let extends = names.into_iter().map(|name| (name.into(), Line::default())).collect();
        Self { extends, ..Self::default() }
    }

    /// Parses text that belongs to no folder, so that its paths must be absolute.
    pub(super) fn from_standalone(text: &str) -> Result<Self> {
        Self::from_top_level(text, Origin::default(), &[])
    }

    fn from_top_level(text: &str, origin: Origin<'_>, other_keys: &[&str]) -> Result<Self> {
        let document = toml::parse(text)?;
        let entries = Entry::all_in(document.as_table(), text);
        let (version, entries): (Vec<_>, Vec<_>) =
            entries.partition(|it| it.key.get() == "version");
        version.iter().try_for_each(|entry| entry.check_version(VERSION))?;
        Self::parse(entries.into_iter().filter(|it| !other_keys.contains(&it.key.get())), origin)
    }

    pub(super) fn parse<'a>(
        mut entries: impl Iterator<Item = Entry<'a>>,
        origin: Origin<'_>,
    ) -> Result<Self> {
        let mut layer = Self::default();
        entries.try_for_each(|entry| layer.set(&entry, origin))?;
        Ok(layer)
    }

    fn set(&mut self, entry: &Entry<'_>, origin: Origin<'_>) -> Result<()> {
        let with_lines = |parse: fn(&str) -> Result<String>| {
            let lines = entry.lines_of_list().map(|number| origin.line(number));
            anyhow::Ok(entry.list(parse)?.into_iter().zip(lines).collect())
        };
        match entry.key.get() {
            "extends" => self.extends = with_lines(|name| Ok(name.trim().into()))?,
            "allow" => self.allow = entry.list(str::parse)?,
            "deny" => self.deny = entry.list(str::parse)?,
            "mode" => self.mode = Some(entry.string(values::mode)?),
            "lifetime" => self.lifetime = Some(entry.string(values::duration)?),
            "dns" => self.dns = entry.list(values::name_server)?,
            "ca_file" => self.ca_file = Some(entry.string(|it| values::path(it, origin.folder))?),
            "proxy" => self.proxy = Some(entry.string(values::proxy)?),
            "no_proxy" => self.no_proxy = entry.list(str::parse)?,
            "sockets" => self.sockets = entry.list(|it| values::socket_path(it, origin.folder))?,
            "allow_engine_socket" => self.allow_engine_socket = Some(entry.flag()?),
            "secrets" => {
                let secrets = entry.entries()?.map(|table| PartialSecret::parse(&table, origin));
                self.secrets = secrets.collect::<Result<_>>()?;
            }
            "review" => match entry.item.as_bool() {
                Some(true) => self.review = vec!["/".into()],
                Some(false) => self.ends_review = true,
                None if entry.item.is_array() => {
                    self.review = entry.list(values::reviewed_mount)?
                }
                None => return Err(entry.must_be(r#"true, or a list such as ["/workspace"]"#)),
            },
            "direct" => self.direct = with_lines(values::mount_point)?,
            "hide" => self.hide = with_lines(|pattern| Ok(pattern.into()))?,
            "private" => self.private = entry.list(values::private_folder)?,
            "snapshots" => self.snapshots = Some(entry.string(values::snapshot_mode)?),
            _ => return Err(entry.unknown(KEYS)),
        }
        Ok(())
    }

    /// Lists add up, and `later` wins for a single value. Its `extends` is the caller's to apply.
    pub(super) fn merge(&mut self, later: Self) {
        for secret in later.secrets {
            match self.secrets.iter_mut().find(|earlier| earlier.name == secret.name) {
                Some(earlier) => earlier.merge(secret),
                None => self.secrets.push(secret),
            }
        }
        if later.ends_review {
            self.review.clear();
            self.direct.clear();
        }
        self.allow.extend(later.allow);
        self.deny.extend(later.deny);
        self.dns.extend(later.dns);
        self.no_proxy.extend(later.no_proxy);
        self.sockets.extend(later.sockets);
        self.review.retain(|path| !later.review.contains(path));
        self.review.extend(later.review);
        self.direct.extend(later.direct);
        self.hide.extend(later.hide);
        self.private.extend(later.private);
        self.mode = later.mode.or(self.mode);
        self.lifetime = later.lifetime.or(self.lifetime);
        self.ca_file = later.ca_file.or(self.ca_file.take());
        self.proxy = later.proxy.or(self.proxy.take());
        self.allow_engine_socket = later.allow_engine_socket.or(self.allow_engine_socket);
        self.snapshots = later.snapshots.or(self.snapshots);
    }

    /// Fills in the defaults, and checks what only the whole profile can show.
    pub(super) fn finish(self, name: &str, is_set: impl Fn(&str) -> bool) -> Result<Profile> {
        if let ([(_, line), ..], []) = (&self.direct[..], &self.review[..]) {
            return Err(line
                .error(format!("{name} has `direct`, and reviews nothing; add `review = true`")));
        }
        let mut hidden = HidePatterns::default();
        for (pattern, line) in &self.hide {
            hidden.push_checked(pattern).map_err(|error| line.error(error))?;
        }
        let mut secrets = Vec::new();
        for mut secret in self.secrets.iter().cloned() {
            secret.share_source(&self.secrets);
            secrets.extend(secret.finish(&is_set)?);
        }
        let policy = Policy {
            rules: Rules { allow: distinct(self.allow), deny: distinct(self.deny) },
            mode: self.mode.unwrap_or_default(),
            lifetime: self.lifetime,
            dns: self.dns,
            ca_file: self.ca_file,
            proxy: self.proxy,
            no_proxy: distinct(self.no_proxy),
            sockets: self.sockets,
            allow_engine_socket: self.allow_engine_socket.unwrap_or_default(),
            secrets,
        };
        let [direct, hide] =
            [self.direct, self.hide].map(|list| list.into_iter().map(|(it, _)| it).collect());
        let snapshots = self.snapshots.unwrap_or_default();
        let (review, private) = (self.review, self.private);
        Ok(Profile { name: name.into(), policy, review, direct, hide, private, snapshots })
    }
}

fn distinct(rules: Vec<Rule>) -> RuleSet {
    let mut seen = HashSet::new();
    rules.into_iter().filter(|rule| seen.insert(rule.to_string())).collect()
}
