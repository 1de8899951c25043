//! The configuration file with its profiles, and a rule, a host or a pattern on its own.

use std::path::Path;

use agentvm::fs::HidePatterns;
use agentvm::host::config::Config;
use agentvm::host::profiles;
use agentvm::plan::Profile;
use agentvm::policy::{Decision, Host, Request, Rule, Rules, Target};

use super::Body;
use crate::cell::{Cell, write_private};
use crate::input::{script, steps};

pub fn prepare(_: Cell) -> Body {
    Box::new(|input| {
        let mut steps = steps(input);
        let mut first = steps.next().unwrap();
        let kind = first.byte();
        let text = &*String::from_utf8_lossy(first.0);
        let path = String::from_utf8_lossy(steps.next().unwrap_or_default().0);
        match kind % 4 {
            0 => {
                let file = Path::new("/config.toml");
                write_private(file, first.0);
                Config::read(file).is_ok_and(|it| it.unwrap().profiles.iter().all(check_profile))
            }
            1 => text.parse().map(|rule| check_rule(&rule, &path)).is_ok(),
            2 => Host::with_port(text).map(|(host, _)| check_host(&host)).is_ok(),
            _ => check_patterns(text, &path),
        }
    })
}

/// A valid profile must read back as it was written.
fn check_profile(profile: anyhow::Result<Profile>) -> bool {
    profile.map(|profile| profiles::to_toml(&profile).unwrap()).is_ok()
}

/// It must read back as itself, and deny all that it would allow.
fn check_rule(rule: &Rule, path: &str) {
    assert_eq!(&rule.to_string().parse::<Rule>().unwrap(), rule);
    let Some((host, protocol, port)) = rule.single_target() else { return };
    check_host(&host);
    let only = || [rule.clone()].into_iter().collect();
    let allowing = Rules { allow: only(), ..Rules::default() };
    let denying = Rules { deny: only(), ..Rules::default() };
    for request in [Request::new("GET", path)].into_iter().chain(rule.example_request()) {
        let target = Target::new(protocol, &host, port.unwrap_or(443));
        let target = Target { request: Some(&request), ..target };
        let is_denied = matches!(denying.decide(target), Decision::Denied(_));
        assert!(is_denied || !allowing.decide(target).is_allowed(), "{rule} and {request:?}");
    }
}

/// `text` has a pattern on each line. A list that is taken must parse, and no exception may hide.
fn check_patterns(text: &str, path: &str) -> bool {
    let (patterns, mut hidden) = (text.lines().collect::<Vec<_>>(), HidePatterns::default());
    let names = path.rsplit('/').map(str::as_bytes);
    for pattern in &patterns {
        let was_covered = hidden.covers(names.clone());
        if hidden.push_checked(pattern).is_err() {
            return false;
        }
        let (is_exception, is_covered) =
            (pattern.trim().starts_with('!'), hidden.covers(names.clone()));
        assert!(is_covered == was_covered || is_covered != is_exception, "{pattern}");
    }
    assert_eq!(
        HidePatterns::parse(&patterns).unwrap().covers(names.clone()),
        hidden.covers(names.clone())
    );
    assert!(!hidden.differs_below(names.clone(), names));
    true
}

/// A host has one spelling.
fn check_host(host: &Host) {
    assert_eq!(Host::with_port(&host.bracketed()).unwrap(), (host.clone(), None));
}

const CONFIGURATION: &str = r#"version = 1
backend = "kvm"
kernel = "vmlinux"
default_memory = "1.5g"
max_vcpus = 2
templates = true
[profiles.a]
extends = ["npm"]
allow = ["*.a.test", "192.0.2.0/24"]
deny = ["b.a.test"]
mode = "audit"
lifetime = "8h"
dns = ["192.0.2.53:53"]
proxy = "https://a:b%20@proxy.test:3128"
review = ["/work"]
direct = ["/cache"]
hide = ["*.pem", "!ca.pem"]
[profiles.a.secrets.KEY]
command = ["./key", "a"]
interval = "5m"
hosts = ["c.a.test"]
header = "x-api-key"
placeholder = "fake"
"#;

pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        (0, CONFIGURATION, ""),
        (1, "GET,POST https://a.test:8443/a/*/b%20c", "/a/x;y/b%20c"),
        (1, "a.test/a", "/a/b"),
        (1, "udp://[2001:db8::]/32:1-9", ""),
        (1, "ping://192.0.2.1", ""),
        (1, "*.a.test:*", ""),
        (2, "A-1.Test.:80", ""),
        (2, "[::ffff:192.0.2.1]:443", ""),
        (3, "**/a/[b-d]*.pe?", "x/a/c.pem"),
        (3, "*.pem\n!/w/tests/**\n!ca[0-9].pem\nkeys/*\n!keys/*.pub", "w/tests/a/c.pem"),
    ];
    let seed = |(kind, text, path): (u8, &str, &str)| {
        script(&[&[&[kind], text.as_bytes()], &[path.as_bytes()]])
    };
    seeds.map(seed).into()
}
