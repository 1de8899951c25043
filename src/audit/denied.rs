//! Sums up what the audit log says was blocked, with one item for each host.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde::Serialize;

use super::log::{Entry, Outcome, Reader, TrafficKind, read_blocked};
use crate::policy::Rule;

/// A client's lookups of A and AAAA, and its connection, come within this time.
const ATTEMPT_TIME: Duration = Duration::from_secs(2);

/// All that a sandbox was kept from sending to one host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct DeniedHost {
    /// A name or an address, which the guest chose.
    pub host: String,
    /// A connection counts as one together with its lookups.
    pub attempts: usize,
    /// Empty if the guest got no further than a lookup.
    pub ports: BTreeSet<u16>,
    /// The rules that would have allowed it. No rule lifts some refusals, such as a `deny`.
    pub suggestions: BTreeSet<String>,
    /// Why the last attempt was blocked.
    pub reason: String,
    /// When that was, in RFC 3339.
    pub last_time: String,
}

/// The hosts that the log in `folder` shows as blocked, from `since` on, the most tried first.
/// There are none if there is no log.
pub fn denied_hosts(folder: &Path, since: Option<SystemTime>) -> Result<Vec<DeniedHost>> {
    let mut entries = read_blocked(folder)?;
    // Most of a log is what was allowed, and nothing else needs that.
    if entries.iter().any(may_have_search_domain) {
        entries = Reader::new(folder.to_owned()).read_new()?;
    }
    Ok(summarize(&entries, since))
}

fn summarize(entries: &[Entry], since: Option<SystemTime>) -> Vec<DeniedHost> {
    let hosts: HashSet<_> = entries.iter().map(|entry| &*entry.host).collect();
    // A resolver tries a name again with each search domain, which says nothing new.
    let repeats_another = |entry: &Entry| {
        let mut prefixes = entry.host.match_indices('.').map(|(dot, _)| &entry.host[..dot]);
        may_have_search_domain(entry) && prefixes.any(|prefix| hosts.contains(prefix))
    };
    let mut by_host: BTreeMap<&str, Vec<&Entry>> = BTreeMap::new();
    for entry in entries.iter().filter(|it| it.decision == Outcome::Deny && !repeats_another(it)) {
        if since.is_none_or(|since| time_of(entry) >= since) {
            by_host.entry(&entry.host).or_default().push(entry);
        }
    }
    let mut denied: Vec<_> = by_host.values().filter_map(|entries| merge(entries)).collect();
    denied.sort_by_key(|host| std::cmp::Reverse(host.attempts));
    denied
}

/// The firewall suggests no rule for a name that ends in one of the guest's search domains.
fn may_have_search_domain(entry: &Entry) -> bool {
    entry.kind == TrafficKind::Dns
        && entry.decision == Outcome::Deny
        && entry.rule.is_none()
        && entry.suggestion.is_none()
}

/// `entries` are those of one host, oldest first.
fn merge(entries: &[&Entry]) -> Option<DeniedHost> {
    let last = entries.last()?;
    // A lookup shows no port, so its rule is only a guess.
    let has_connection = entries.iter().any(|entry| entry.kind != TrafficKind::Dns);
    let telling = entries.iter().filter(|entry| !has_connection || entry.kind != TrafficKind::Dns);
    let suggestions = telling.filter_map(|entry| entry.suggestion.clone());
    Some(DeniedHost {
        host: last.host.clone(),
        attempts: count_attempts(entries),
        ports: entries.iter().filter_map(|entry| entry.port).collect(),
        suggestions: suggestions.filter(|rule| rule.parse::<Rule>().is_ok()).collect(),
        reason: last.reason.clone(),
        last_time: last.time.clone(),
    })
}

/// One attempt is up to two lookups and then up to one connection, close together.
fn count_attempts(entries: &[&Entry]) -> usize {
    let (mut attempts, mut lookups, mut began) = (0, 0, SystemTime::UNIX_EPOCH);
    for entry in entries {
        let (time, is_lookup) = (time_of(entry), entry.kind == TrafficKind::Dns);
        let is_soon = time.duration_since(began).is_ok_and(|gap| gap <= ATTEMPT_TIME);
        if !is_soon || lookups == 0 || is_lookup && lookups == 2 {
            (attempts, lookups, began) = (attempts + 1, 0, time);
        }
        lookups = if is_lookup { lookups + 1 } else { 0 };
    }
    attempts
}

fn time_of(entry: &Entry) -> SystemTime {
    humantime::parse_rfc3339(&entry.time).unwrap_or(SystemTime::UNIX_EPOCH)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::Log;

    fn at(second: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(second)
    }

    fn lookup(second: u64, host: &str) -> Entry {
        Entry {
            time: humantime::format_rfc3339_millis(at(second)).to_string(),
            kind: TrafficKind::Dns,
            host: host.into(),
            suggestion: Some(host.into()),
            ..Entry::default()
        }
    }

    fn connection(second: u64, host: &str, port: u16) -> Entry {
        let suggestion = Some(format!("{host}:{port}"));
        Entry { kind: TrafficKind::Tcp, port: Some(port), suggestion, ..lookup(second, host) }
    }

    fn attempts(denied: &[DeniedHost]) -> Vec<(&str, usize)> {
        denied.iter().map(|it| (&*it.host, it.attempts)).collect()
    }

    #[test]
    fn two_lookups_and_their_connection_are_one_attempt() {
        let entries = [
            lookup(1, "a.test"),
            lookup(1, "b.test"),
            lookup(1, "b.test"),
            lookup(1, "a.test"),
            connection(2, "b.test", 22),
            connection(2, "b.test", 25),
            lookup(3, "b.test"),
            lookup(9, "b.test"),
        ];
        let denied = summarize(&entries, None);
        assert_eq!(attempts(&denied), [("b.test", 4), ("a.test", 1)]);
        assert_eq!(denied[0].ports, [22, 25].into());
        assert_eq!(denied[0].suggestions, ["b.test:22".into(), "b.test:25".into()].into());
        assert_eq!(denied[1].suggestions, ["a.test".into()].into());
        assert_eq!(attempts(&summarize(&entries, Some(at(3)))), [("b.test", 2)]);
    }

    #[test]
    fn only_what_was_blocked_is_listed_and_no_search_domain_repeats_a_name() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(denied_hosts(&folder.path().join("none"), None).unwrap(), []);
        let mut log = Log::open(folder.path()).unwrap();
        let searched = |host| Entry { suggestion: None, ..lookup(0, host) };
        for entry in [
            searched("a.test.corp.test"),
            Entry { decision: Outcome::Allow, ..lookup(0, "a.test") },
            Entry { decision: Outcome::WouldDeny, ..lookup(0, "b.test") },
            searched("wiki.corp.test"),
            lookup(0, "a.test.evil.test"),
        ] {
            log.append(entry).unwrap();
        }
        let denied = denied_hosts(folder.path(), None).unwrap();
        assert_eq!(attempts(&denied), [("a.test.evil.test", 1), ("wiki.corp.test", 1)]);
    }
}
