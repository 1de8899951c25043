//! The options of one mount.

use anyhow::{Context, Result};
use libc::{
    MOUNT_ATTR__ATIME, MOUNT_ATTR_NOATIME, MOUNT_ATTR_NODEV, MOUNT_ATTR_NODIRATIME,
    MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_NOSYMFOLLOW, MOUNT_ATTR_RDONLY,
    MOUNT_ATTR_RELATIME, MOUNT_ATTR_STRICTATIME, MS_PRIVATE, MS_REC, MS_SHARED, MS_SLAVE,
    MS_UNBINDABLE,
};

/// Each name, the `MOUNT_ATTR_*` bits that it decides, and their value. An "r" before a name
/// extends it to the mounts below.
const ATTRIBUTES: [(&str, u64, u64); 18] = [
    ("ro", MOUNT_ATTR_RDONLY, MOUNT_ATTR_RDONLY),
    ("rw", MOUNT_ATTR_RDONLY, 0),
    ("nosuid", MOUNT_ATTR_NOSUID, MOUNT_ATTR_NOSUID),
    ("suid", MOUNT_ATTR_NOSUID, 0),
    ("nodev", MOUNT_ATTR_NODEV, MOUNT_ATTR_NODEV),
    ("dev", MOUNT_ATTR_NODEV, 0),
    ("noexec", MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOEXEC),
    ("exec", MOUNT_ATTR_NOEXEC, 0),
    ("nosymfollow", MOUNT_ATTR_NOSYMFOLLOW, MOUNT_ATTR_NOSYMFOLLOW),
    ("symfollow", MOUNT_ATTR_NOSYMFOLLOW, 0),
    ("nodiratime", MOUNT_ATTR_NODIRATIME, MOUNT_ATTR_NODIRATIME),
    ("diratime", MOUNT_ATTR_NODIRATIME, 0),
    ("noatime", MOUNT_ATTR__ATIME, MOUNT_ATTR_NOATIME),
    ("atime", MOUNT_ATTR_NOATIME, 0),
    ("strictatime", MOUNT_ATTR__ATIME, MOUNT_ATTR_STRICTATIME),
    ("nostrictatime", MOUNT_ATTR_STRICTATIME, 0),
    ("relatime", MOUNT_ATTR__ATIME, MOUNT_ATTR_RELATIME),
    ("norelatime", 0, 0),
];
const PROPAGATIONS: [(&str, u64); 4] = [
    ("private", MS_PRIVATE),
    ("shared", MS_SHARED),
    ("slave", MS_SLAVE),
    ("unbindable", MS_UNBINDABLE),
];
/// These mean something to mount(8) or mount(2), but nothing to a new mount.
const WITHOUT_EFFECT: [&str; 6] =
    ["defaults", "iversion", "loud", "noiversion", "remount", "silent"];
/// The host's labels, which the guest has no use for.
const SELINUX_KEYS: [&str; 4] = ["context", "defcontext", "fscontext", "rootcontext"];

/// One mount's options, sorted by how each is applied.
#[derive(Debug, Default, PartialEq)]
pub struct Options {
    pub attributes: u64,
    /// Those of `attributes` that reach the mounts below.
    pub recursive_attributes: u64,
    pub propagation: u64,
    /// For a bind mount, whether it takes the mounts below its source.
    pub bind: Option<bool>,
    /// For an id-mapped mount, whether the mounts below are mapped too.
    pub id_map: Option<bool>,
    pub copy_up: bool,
    /// What is left for the file system.
    pub data: Vec<String>,
}

impl Options {
    pub fn parse(options: &[String]) -> Self {
        let mut parsed = Self::default();
        options.iter().for_each(|option| parsed.add(option));
        parsed
    }

    fn add(&mut self, option: &str) {
        let attribute = |name| ATTRIBUTES.iter().find(|(known, ..)| *known == name);
        let recursive = option.strip_prefix('r').and_then(attribute);
        if let Some(&(_, mask, value)) = attribute(option).or(recursive) {
            self.attributes = self.attributes & !mask | value;
            if recursive.is_some() {
                self.recursive_attributes = self.recursive_attributes & !mask | value;
            }
            return;
        }
        if let Some(flags) = propagation(option) {
            self.propagation = flags;
            return;
        }
        match option {
            "bind" | "rbind" => self.bind = Some(option == "rbind" || self.bind == Some(true)),
            "idmap" | "ridmap" => self.id_map = Some(option == "ridmap"),
            "tmpcopyup" => self.copy_up = true,
            _ if WITHOUT_EFFECT.contains(&option) => {}
            _ if option.split_once('=').is_some_and(|(key, _)| SELINUX_KEYS.contains(&key)) => {}
            _ => self
                .data
                .extend(option.split(',').filter(|part| !part.is_empty()).map(String::from)),
        }
    }
}

fn propagation(option: &str) -> Option<u64> {
    let (name, reach) = option.strip_prefix('r').map_or((option, 0), |name| (name, MS_REC));
    PROPAGATIONS.iter().find(|(known, _)| *known == name).map(|(_, flag)| flag | reach)
}

pub fn root_propagation(name: Option<&str>) -> Result<u64> {
    name.filter(|name| !name.is_empty()).map_or(Ok(0), |name| {
        propagation(name)
            .with_context(|| format!("linux.rootfsPropagation {name:?} is unknown; try rprivate"))
    })
}

/// Every option that is understood, for `features`.
pub fn names() -> Vec<String> {
    let extensible =
        ATTRIBUTES.iter().map(|&(name, ..)| name).chain(PROPAGATIONS.map(|(name, _)| name));
    let mut names: Vec<String> = (extensible.chain(["bind", "idmap"]))
        .flat_map(|name| [name.to_owned(), format!("r{name}")])
        .chain(WITHOUT_EFFECT.into_iter().chain(["tmpcopyup"]).map(String::from))
        .collect();
    names.sort();
    names
}
