//! Decides which of the host's sockets the guest may connect to.

use std::path::{Path, PathBuf};

use crate::audit::{Entry, Outcome, TrafficKind};
use crate::plan::is_engine_socket;

/// How a socket came to be where the guest can see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// It was mounted by its own name. `is_engine` says that either name is a container engine's.
    Mounted { is_engine: bool },
    /// A sandbox listens on it, in a mounted folder.
    Sandbox,
    /// It merely lies in a mounted folder.
    Host,
}

/// The rules for one container. A rule is the host's path of a socket, or of a folder of them.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// The configuration's own `sockets`.
    pub named: Vec<PathBuf>,
    pub profile: Option<ProfileRules>,
}

/// What a profile says about sockets.
#[derive(Clone, Debug, Default)]
pub struct ProfileRules {
    pub name: String,
    pub named: Vec<PathBuf>,
    pub allows_engine: bool,
    /// Whether its mode is `audit`.
    pub only_audits: bool,
}

impl Access {
    /// The verdict on the socket at this path of the host's, as the audit log has it.
    pub fn decide(&self, path: &Path, origin: Origin) -> Entry {
        let rule_in = |rules: &[PathBuf]| {
            rules.iter().find(|rule| path.starts_with(rule)).map(|it| it.display().to_string())
        };
        let entry = |decision, rule, reason| Entry {
            decision,
            kind: TrafficKind::Unix,
            host: path.display().to_string(),
            rule,
            reason,
            ..Entry::default()
        };
        let is_open = origin != Origin::Host || rule_in(&self.named).is_some();
        let Some(profile) = &self.profile else {
            let advice = "it only lies in a mounted folder; mount it by its own name, or add it to \
                          `sockets` in config.toml";
            return match is_open {
                true => entry(Outcome::Allow, None, String::new()),
                false => entry(Outcome::Deny, None, advice.into()),
            };
        };
        let is_mounted_engine = origin == Origin::Mounted { is_engine: true };
        let name = &profile.name;
        match rule_in(&profile.named) {
            _ if (is_mounted_engine || is_engine_socket(path)) && !profile.allows_engine => {
                let reason = format!(
                    "an engine's socket hands the host to the container; the profile {name:?} \
                     lacks allow_engine_socket = true"
                );
                entry(Outcome::Deny, None, reason)
            }
            Some(rule) => entry(Outcome::Allow, Some(rule.clone()), format!("allowed by {rule}")),
            None if is_mounted_engine => {
                entry(Outcome::Allow, None, "allowed by allow_engine_socket".into())
            }
            None => entry(
                if profile.only_audits && is_open { Outcome::WouldDeny } else { Outcome::Deny },
                None,
                format!("no rule allows it; add it to `sockets` in the profile {name:?}"),
            ),
        }
    }

    /// The rules that can open a socket for this container.
    pub fn rules(&self) -> impl Iterator<Item = &PathBuf> {
        let profile = self.profile.as_ref();
        let own = self.named.iter().filter(move |_| profile.is_none_or(|it| it.only_audits));
        own.chain(profile.into_iter().flat_map(|it| &it.named))
    }
}

/// Follows each rule's links, but none within a `writable` folder, where a guest may have put one.
pub fn resolve_rules(rules: &[PathBuf], writable: &[&Path]) -> Vec<PathBuf> {
    let step = |mut path: PathBuf, name| {
        let is_guests = writable.iter().any(|folder| path.starts_with(folder));
        path.push(name);
        if is_guests { path } else { path.canonicalize().unwrap_or(path) }
    };
    rules.iter().map(|rule| rule.components().fold(PathBuf::new(), step)).collect()
}

#[cfg(test)]
mod tests {
    use super::Origin::{Host, Mounted, Sandbox};
    use super::*;
    use Outcome::{Allow, Deny, WouldDeny};

    const PLAIN: Origin = Mounted { is_engine: false };

    fn under(profile: Option<ProfileRules>) -> impl Fn(&str, Origin) -> Outcome {
        let access = Access { named: vec!["/named".into()], profile };
        move |path, origin| access.decide(path.as_ref(), origin).decision
    }

    #[test]
    fn a_hosts_socket_in_a_folder_needs_a_rule_that_ends_at_a_slash() {
        let decide = under(None);
        assert_eq!([PLAIN, Sandbox, Host].map(|it| decide("/a", it)), [Allow, Allow, Deny]);
        let paths = ["/named", "/named/a/b", "/named.sock"];
        assert_eq!(paths.map(|path| decide(path, Host)), [Allow, Allow, Deny]);
    }

    #[test]
    fn under_a_profile_every_socket_needs_one_of_its_own_rules() {
        let rules = ProfileRules { named: vec!["/run".into()], ..ProfileRules::default() };
        let decide = under(Some(rules.clone()));
        assert_eq!([PLAIN, Sandbox, Host].map(|it| decide("/named", it)), [Deny; 3]);
        assert_eq!([PLAIN, Sandbox, Host].map(|it| decide("/run/a", it)), [Allow; 3]);
        assert_eq!(decide("/run/docker.sock", Host), Deny);

        let decide = under(Some(ProfileRules { allows_engine: true, ..rules.clone() }));
        assert_eq!(decide("/a/docker.sock", Mounted { is_engine: true }), Allow);
        assert_eq!(
            ["/run/docker.sock", "/a/docker.sock"].map(|it| decide(it, Host)),
            [Allow, Deny]
        );

        // It never opens what would be closed without the profile.
        let decide = under(Some(ProfileRules { only_audits: true, ..rules }));
        assert_eq!([PLAIN, Sandbox, Host].map(|it| decide("/a", it)), [WouldDeny, WouldDeny, Deny]);
    }

    #[test]
    fn a_link_that_a_guest_could_have_made_does_not_widen_a_rule() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        let project = top.join("project");
        std::fs::create_dir(&project).unwrap();
        std::os::unix::fs::symlink("project", top.join("owners")).unwrap();
        std::os::unix::fs::symlink(".", project.join("guests")).unwrap();
        let resolved = resolve_rules(&[top.join("owners/guests")], &[&project]);
        assert_eq!(resolved, [project.join("guests")]);
    }
}
