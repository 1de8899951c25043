//! What `agentvm policy check` says. It looks up no name, and runs no secret's command.

use std::fmt;
use std::path::Path;

use agentvm_sys::errors::one_line;
use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::find_program;
use crate::plan::Profile;
use crate::policy::{
    Decision, Host, Mode, Policy, Protocol, Request, Rule, SecretSource, Target, WEB_PORTS,
};
use crate::profile::{read_ca_file, read_secret};

/// What a valid profile has, and what in it will not work.
#[derive(Serialize)]
pub struct Summary {
    name: String,
    allow: usize,
    deny: usize,
    secrets: usize,
    notes: Vec<String>,
}

impl Summary {
    pub fn of(Profile { name, policy, hide, .. }: &Profile) -> Self {
        let (allow, deny) = (policy.rules.allow.iter().count(), policy.rules.deny.iter().count());
        let notes = notes(policy).into_iter().chain(hide.iter().filter_map(|it| space_note(it)));
        Self {
            name: name.clone(),
            allow,
            deny,
            secrets: policy.secrets.len(),
            notes: notes.collect(),
        }
    }
}

/// What one profile decides about one host and port.
#[derive(Serialize)]
pub struct Answer {
    profile: String,
    target: String,
    /// Whether a rule allows it.
    allowed: bool,
    reason: String,
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} is {}", self.profile, self.target, self.reason)
    }
}

pub fn validity(file: &Path, profiles: &[Summary]) -> Vec<String> {
    let mut lines = vec![format!("{} is valid", file.display())];
    if profiles.is_empty() {
        lines.push("the configuration has no profile; add [profiles.NAME]".into());
    }
    for Summary { name, allow, deny, secrets, notes } in profiles {
        lines.push(format!("{name}: rules: {allow} allow, {deny} deny; secrets: {secrets}"));
        lines.extend(notes.iter().map(|note| format!("{name}: note: {note}")));
    }
    lines
}

/// `Login Data` is one name and `secrets tokens` is meant as two, and nothing tells them apart.
fn space_note(pattern: &str) -> Option<String> {
    let has_space = pattern.trim().replace("[ ]", "").contains(' ');
    has_space.then(|| {
        format!("{pattern:?} in hide is one pattern; give each its own quotes if it is a list")
    })
}

/// What is valid, but will not do what its writer hopes.
fn notes(policy: &Policy) -> Vec<String> {
    let mut notes = Vec::new();
    if policy.mode == Mode::Audit {
        notes.push("the profile's mode is audit, so only deny rules block anything".into());
    } else if policy.mode == Mode::Enforce && policy.rules.allow.iter().next().is_none() {
        notes.push("the profile has no allow rule, so it blocks everything".into());
    }
    notes.extend(obstacles(policy));
    for secret in &policy.secrets {
        for (host, protocol, port) in secret.hosts.iter().filter_map(Rule::single_target) {
            let target = Target::new(protocol, &host, port.unwrap_or(443));
            if !policy.rules.decide(target).is_allowed() && policy.mode != Mode::Audit {
                notes.push(format!("{} is for {host}, which is not allowed", secret.name));
            }
        }
    }
    notes
}

/// What would keep a container under this policy from starting.
pub(super) fn obstacles(policy: &Policy) -> Vec<String> {
    let of_secrets = policy.secrets.iter().filter_map(|secret| {
        let fault = match &secret.source {
            SecretSource::File(file) => read_secret(file).err().map(|error| one_line(&error)),
            SecretSource::Command { words, .. } => {
                find_program(&words[0]).is_none().then(|| format!("{} is not installed", words[0]))
            }
            SecretSource::Env(_) => None,
        };
        Some(format!("secret {}: {}", secret.name, fault?))
    });
    let ca_fault = policy.ca_file.as_deref().and_then(|file| read_ca_file(file).err());
    let faults = ca_fault.iter().map(one_line).chain(of_secrets);
    faults.map(|fault| format!("no container will start: {fault}")).collect()
}

pub fn decisions(profiles: &[Profile], questions: &[String]) -> Result<Vec<Answer>> {
    ensure!(!profiles.is_empty(), "the configuration has no profile; add [profiles.NAME]");
    let mut answers = Vec::new();
    for question in questions {
        let rule: Rule = question.split(['?', '#']).next().unwrap_or_default().parse()?;
        let (host, protocol, port) =
            rule.single_target().with_context(|| format!("{question:?} is not one host"))?;
        let ports = match (port, protocol) {
            (None, Protocol::Tcp) => WEB_PORTS.iter().rev().copied().collect(),
            _ => vec![port.unwrap_or_default()],
        };
        let request = rule.example_request();
        for Profile { name, policy, .. } in profiles {
            for &port in &ports {
                let place = match protocol {
                    Protocol::Tcp => format!("{}:{port}", host.bracketed()),
                    Protocol::Udp => format!("udp://{}:{port}", host.bracketed()),
                    Protocol::Ping => format!("ping://{host}"),
                };
                let target =
                    Target { request: request.as_ref(), ..Target::new(protocol, &host, port) };
                answers.push(Answer {
                    profile: name.clone(),
                    target: place,
                    allowed: policy.rules.decide(target).is_allowed(),
                    reason: decide(policy, &host, protocol, port, request.as_ref()),
                });
            }
        }
    }
    Ok(answers)
}

fn decide(
    policy: &Policy,
    host: &Host,
    protocol: Protocol,
    port: u16,
    request: Option<&Request>,
) -> String {
    let target = Target { request, ..Target::new(protocol, host, port) };
    let decision = policy.rules.decide(target);
    let mut answer = match decision {
        Decision::Allowed(_) => format!("allowed: {decision}"),
        Decision::Unlisted | Decision::Internal if policy.mode == Mode::Audit => {
            format!("let through in audit mode: {decision}")
        }
        _ if policy.mode == Mode::Ask && policy.rules.leaves_to_owner(target) => {
            return format!("left to `agentvm approve`: {decision}");
        }
        _ => return format!("denied: {decision}"),
    };
    if protocol != Protocol::Tcp {
        return answer;
    }
    if request.is_none() && policy.rules.inspects(target) {
        answer += "; each request's method and path decide";
    }
    for secret in policy.secrets.iter().filter(|it| it.may_go_to(host, port, port != 80)) {
        answer += &format!("; it gets {} in {}", secret.name, secret.location);
    }
    if let Some(proxy) = policy.proxy_for(host) {
        answer += &format!("; through the proxy {}", proxy.host);
    }
    answer
}
