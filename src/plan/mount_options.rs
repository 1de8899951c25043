//! The options of one mount.

use anyhow::{Context, Result, ensure};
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
const ATIME: u64 = MOUNT_ATTR__ATIME | MOUNT_ATTR_NODIRATIME;
/// What a mount cannot shed in a user namespace below that of its source.
const LOCKED: u64 = MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOEXEC;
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
    /// The bits that options decide, either way, for the mounts below.
    pub recursive_mask: u64,
    /// What the options for this mount alone set, and what they clear.
    set: u64,
    cleared: u64,
    /// Whether there is such an option, and whether one of them chooses a rule for access times.
    has_own_flags: bool,
    has_own_atime: bool,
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

    pub fn names_flags(&self) -> bool {
        self.has_own_flags || self.recursive_mask != 0
    }

    /// Adds `rro`.
    pub fn extend_read_only(&mut self) {
        self.add("rro");
    }

    /// A bind mount's attributes, given its source's, by runc's rules. It keeps them all unless an
    /// option replaces them. In a user namespace, Linux does not let it shed the source's.
    pub fn for_bind(&self, source: u64, has_user_namespace: bool) -> Result<u64> {
        let mut attributes = source;
        if self.has_own_flags {
            let atime = if self.has_own_atime { self.set } else { source } & ATIME;
            attributes = self.set & !ATIME | atime;
            if has_user_namespace {
                ensure!(
                    source & self.cleared == 0 && atime == source & ATIME,
                    "in a user namespace, its options cannot undo those of the source's mount; \
                     drop them, or change that mount"
                );
                attributes |= source & LOCKED;
            }
        }
        let locked = if has_user_namespace { source & LOCKED } else { 0 };
        Ok(self.for_mount_below(attributes) | locked)
    }

    /// The attributes of a mount below a bind mount, given those that it has on the host.
    pub fn for_mount_below(&self, source: u64) -> u64 {
        source & !self.recursive_mask | self.recursive_attributes
    }

    fn add(&mut self, option: &str) {
        let attribute = |name| ATTRIBUTES.iter().find(|(known, ..)| *known == name);
        let recursive = option.strip_prefix('r').and_then(attribute);
        if let Some(&(name, mask, value)) = attribute(option).or(recursive) {
            self.attributes = self.attributes & !mask | value;
            if recursive.is_some() {
                self.recursive_attributes = self.recursive_attributes & !mask | value;
                // As in runc, any word on access times replaces the whole rule.
                let is_atime = name.ends_with("atime") && !name.ends_with("diratime");
                self.recursive_mask |= if is_atime { MOUNT_ATTR__ATIME } else { mask };
            } else {
                self.set = self.set & !mask | value;
                self.cleared = self.cleared & !mask | if value == 0 { mask & LOCKED } else { 0 };
                self.has_own_flags = true;
                self.has_own_atime |= value & ATIME != 0 || name == "relatime";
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
