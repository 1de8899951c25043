//! `agentvm audit`: prints a container's network attempts, and the decision on each.

use std::collections::BTreeSet;
use std::time::Duration;

use agentvm_sys::errors::printable;
use anyhow::{Context, Result};
use clap::Args;

use super::output::{emit_json, emit_line, inert_json};
use super::{Globals, print_json, print_lines, table};
use crate::audit::{DeniedHost, Entry, Outcome, Reader, denied_hosts, suggestions};
use crate::policy::{Effect, RuleChange};
use crate::profile;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);
const MAX_ITEMS_IN_CELL: usize = 3;

/// The arguments of `agentvm audit`.
#[derive(Debug, Args)]
pub struct Audit {
    /// Go on printing until the container stops
    #[arg(short, long)]
    follow: bool,
    /// Print JSON, one object to a line
    #[arg(long)]
    json: bool,
    /// Print the rules that would have allowed what was blocked, and those that were added
    #[arg(long, conflicts_with = "follow")]
    suggest: bool,
    /// Print one line for each host that was blocked
    #[arg(long, conflicts_with_all = ["follow", "suggest"])]
    denied: bool,
    /// The container's name, or the start of its id
    pub name: String,
}

impl Audit {
    pub fn run(self, globals: &Globals) -> Result<()> {
        let (_, data) = globals.find_even_if_gone(&self.name)?;
        let folder =
            Some(data.audit_folder()).filter(|folder| folder.exists()).with_context(|| {
                format!(
                    "{:?} has no audit log; only a container under a profile has one",
                    self.name
                )
            })?;
        if self.denied {
            let hosts = denied_hosts(&folder, None)?;
            return match self.json {
                true => hosts.iter().try_for_each(|it| print_json(&serde_json::to_string(it)?)),
                false if hosts.is_empty() => print_lines("Nothing was blocked."),
                false => print_lines(denied_table(&hosts)),
            };
        }
        let mut reader = Reader::new(folder);
        if self.suggest {
            let added = profile::added_rules(&data)?;
            let rules = suggestions(&reader.read_new()?, &added);
            return match self.json {
                true => {
                    let all: BTreeSet<_> = rules_with(Effect::Allow, &added).chain(rules).collect();
                    print_json(&serde_json::to_string(&all)?)
                }
                false => print_lines(as_toml(&rules, &added)),
            };
        }
        loop {
            let goes_on = self.follow && data.live_container().is_some();
            for entry in reader.read_new()? {
                let is_read = match self.json {
                    true => emit_json(&serde_json::to_string(&entry)?)?,
                    false => emit_line(&describe(&entry))?,
                };
                if !is_read {
                    return Ok(());
                }
            }
            if !goes_on {
                return Ok(());
            }
            std::thread::sleep(FOLLOW_INTERVAL);
        }
    }
}

/// One line for each host, under a header, for [`print_lines`].
pub(super) fn denied_table(hosts: &[DeniedHost]) -> String {
    let cells = |denied: &DeniedHost| {
        let ports = abridge(denied.ports.iter().map(u16::to_string));
        let rules = abridge(denied.suggestions.iter().cloned());
        [
            denied.host.clone(),
            denied.attempts.to_string(),
            ports.unwrap_or_else(|| "-".into()),
            rules.unwrap_or_else(|| format!("- ({})", denied.reason)),
        ]
    };
    table::render(["HOST", "ATTEMPTS", "PORTS", "RULE TO ADD"], hosts.iter().map(cells))
}

/// The first few items, since a guest can try any number of ports. `None` if there are none.
fn abridge(mut items: impl ExactSizeIterator<Item = String>) -> Option<String> {
    let shown = items.by_ref().take(MAX_ITEMS_IN_CELL).reduce(|all, it| format!("{all}, {it}"))?;
    Some(if items.len() == 0 { shown } else { format!("{shown} and {} more", items.len()) })
}

fn describe(entry: &Entry) -> String {
    let Entry { time, host, reason, .. } = entry;
    let decision = match entry.decision {
        Outcome::Allow => "allow",
        Outcome::Deny => "deny",
        Outcome::WouldDeny => "would-deny",
        Outcome::Ask => "ask",
    };
    let kind = format!("{:?}", entry.kind).to_lowercase();
    let place = match entry.port {
        Some(port) if host.contains(':') => format!("[{host}]:{port}"),
        Some(port) => format!("{host}:{port}"),
        None => host.clone(),
    };
    let request = entry.method.iter().chain(&entry.path).flat_map(|word| [" ", word]);
    let secrets = entry.secrets.iter().flat_map(|name| ["; sent ", name]);
    let (request, secrets): (String, String) = (request.collect(), secrets.collect());
    printable(&format!("{time}  {decision:<5}  {kind:<4}  {place}{request}  ({reason}{secrets})"))
}

/// The rules that the owner added come first in each list, and are marked.
fn as_toml(suggested: &BTreeSet<String>, added: &[RuleChange]) -> String {
    if suggested.is_empty() && added.is_empty() {
        return "# Nothing was blocked for want of a rule.".into();
    }
    let line = |rule: &str, note: &str| {
        format!("    {},{note}\n", inert_json(&serde_json::json!(rule).to_string()))
    };
    let own = |effect| -> String {
        rules_with(effect, added).map(|rule| line(&rule, " # you added this")).collect()
    };
    let allow = own(Effect::Allow) + &suggested.iter().map(|it| line(it, "")).collect::<String>();
    let lists = [("allow", allow), ("deny", own(Effect::Deny))].into_iter();
    let lists = lists.filter(|(_, it)| !it.is_empty()).map(|(key, it)| format!("{key} = [\n{it}]"));
    let warning = "# The container chose these. Read them before you add them.".to_owned();
    let warning = (!suggested.is_empty()).then_some(warning);
    warning.into_iter().chain(lists).collect::<Vec<_>>().join("\n")
}

fn rules_with(effect: Effect, changes: &[RuleChange]) -> impl Iterator<Item = String> {
    changes.iter().filter(move |it| it.effect == effect).map(|it| it.rule.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scan_of_ports_is_one_short_line() {
        let (host, reason) = ("a.test".into(), "why".into());
        let ports = (1..=100).collect();
        let scan = DeniedHost { host, attempts: 100, ports, reason, ..DeniedHost::default() };
        let table = denied_table(&[scan]);
        assert!(
            table.ends_with("\na.test      100         1, 2, 3 and 97 more   - (why)"),
            "{table}"
        );
    }

    #[test]
    fn what_a_guest_sent_cannot_steer_a_terminal() {
        let entry = Entry { path: Some("/\u{1b}[2J\n".into()), ..Entry::default() };
        assert!(!describe(&entry).contains(char::is_control));
    }
}
