//! Tests decisions as pure logic. Nothing is sent to any of these addresses.

use proptest::prelude::*;

use super::*;

fn rules(allow: &[&str], deny: &[&str]) -> Rules {
    let set = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
    Rules { allow: set(allow), deny: set(deny) }
}

/// `place` is written like a rule. A name may be followed by `=ADDRESS`.
fn allows(rules: &Rules, place: &str) -> bool {
    let (place, address) = place.split_once('=').map_or((place, None), |(a, b)| (a, Some(b)));
    let (host, protocol, port) = place.parse::<Rule>().unwrap().single_target().unwrap();
    let mut target = Target::new(protocol, &host, port.unwrap_or(0));
    target.address = target.address.or(address.map(|address| address.parse().unwrap()));
    rules.decide(target).is_allowed()
}

#[track_caller]
fn check(rules: &Rules, allowed: &str, blocked: &str) {
    for (places, expected) in [(allowed, true), (blocked, false)] {
        for place in places.split_whitespace() {
            assert_eq!(allows(rules, place), expected, "{place}");
        }
    }
}

#[test]
fn the_owner_is_asked_about_nothing_that_is_denied_internal_or_has_a_rule() {
    let rules = rules(&["a.test", "GET b.test/public"], &["c.test", "d.test:22", "192.0.2.0/24"]);
    let request = Request::new("POST", "/");
    let asks = |place: &str| {
        let (host, protocol, port) = place.parse::<Rule>().unwrap().single_target().unwrap();
        let target = Target::new(protocol, &host, port.unwrap_or(0));
        rules.leaves_to_owner(Target { request: Some(&request), ..target })
    };
    for place in ["a.test:22", "b.test:22", "d.test:443", "203.0.113.1:80", "[2001:db8::1]:80"] {
        assert!(asks(place), "{place}");
    }
    let never = "a.test:443 b.test:443 c.test:22 d.test:22 192.0.2.1:80 udp://e.test:123
        ping://e.test 127.0.0.1:80 10.0.0.1:80 169.254.169.254:80 [::ffff:169.254.169.254]:80
        [64:ff9b::a00:1]:80 [fd00::1]:80 db:5432 localhost:80 a.localhost:80 printer.local:80
        host.docker.internal:80 metadata.google.internal:80";
    for place in never.split_whitespace() {
        assert!(!asks(place), "{place}");
    }
}

#[test]
fn rules_match_on_label_boundaries_and_include_the_port() {
    let allow = ["api.example.com", "*.example.org", "git.example.com:22", "192.0.2.0/24"];
    check(
        &rules(&allow, &["upload.example.org"]),
        "api.example.com:443 API.Example.com.:80 a.b.example.org:443 git.example.com:22
         192.0.2.7:80 [::ffff:192.0.2.7]:443",
        "api.example.com:22 xapi.example.com:443 api.example.com.evil.test:443 example.org:443
         evilexample.org:443 upload.example.org:443 UPLOAD.example.org.:80 git.example.com:443
         192.0.3.7:80 192.0.2.7:22 udp://192.0.2.7:443 ping://192.0.2.7 udp://api.example.com:443",
    );
}

#[test]
fn an_empty_list_denies_all() {
    let none = rules(&[], &[]);
    check(&none, "", "example.com:443 192.0.2.1:80 udp://192.0.2.1:53 ping://192.0.2.1");
    assert_eq!(none.decide_lookup(&"example.com".parse().unwrap()), Decision::Unlisted);
}

#[test]
fn internal_addresses_need_a_rule_of_their_own() {
    let wide = rules(&["*", "a.example.com", "0.0.0.0/0", "0.0.0.0/1", "::/0", "8000::/1"], &[]);
    check(&wide, "a.test:22 203.0.113.1:8080 [2001:db8::1]:443 [64:ff9b::cb00:7101]:443", "");
    for address in
        "127.0.0.1 0.0.0.0 10.1.2.3 172.31.0.1 192.168.0.1 169.254.169.254 100.100.100.200
                    168.63.129.16 224.0.0.1 ::1 fe80::1 fd00:ec2::254 ::ffff:10.0.0.1 ::10.0.0.1
                    ::ffff:169.254.169.254 64:ff9b::a00:1 2002:a00:1::1"
            .split_whitespace()
    {
        assert!(!allows(&wide, &format!("a.example.com:443={address}")), "{address}");
    }
    check(
        &rules(&["10.0.0.0/8", "db:5432", "host.docker.internal:8080", "localhost:3000"], &[]),
        "10.1.2.3:443 db:5432=172.18.0.2 host.docker.internal:8080=172.17.0.1
         localhost:3000=127.0.0.1",
        "db:5432=127.0.0.1 db:5432=169.254.169.254 db:80=172.18.0.2 localhost:3000=10.0.0.1
         host.docker.internal:22=172.17.0.1 172.18.0.2:5432",
    );
}

#[test]
fn a_denial_covers_all_that_it_leaves_unsaid() {
    let allow = ["*", "udp://*:*", "ping://*"];
    let rules = rules(&allow, &["bad.test", "198.51.100.0/24", "half.test:22"]);
    check(
        &rules,
        "udp://good.test:123 ping://good.test half.test:443",
        "bad.test:8443 udp://bad.test:443 ping://bad.test good.test:443=198.51.100.1 half.test:22",
    );
    let looks_up = |name: &str| rules.decide_lookup(&name.parse().unwrap()).is_allowed();
    assert_eq!(["bad.test", "half.test"].map(looks_up), [false, true]);
}

#[test]
fn at_the_limit_of_changes_a_rule_can_still_be_reversed() {
    let change =
        |effect, port: u16| RuleChange { effect, rule: format!("a.test:{port}").parse().unwrap() };
    let mut changes: Vec<_> = (1..=4096).map(|port| change(Effect::Allow, port)).collect();
    change(Effect::Deny, 1).join(&mut changes).unwrap();
    let error = change(Effect::Allow, 4097).join(&mut changes).unwrap_err();
    assert!(error.to_string().contains("4096 changed rules"), "{error}");
    assert_eq!((changes.len(), changes.last()), (4096, Some(&change(Effect::Deny, 1))));
}

#[test]
fn rules_are_read_as_people_type_them() {
    for (typed, meant) in [
        (" API.Example.COM. ", "api.example.com"),
        ("https://api.example.com/", "tcp://api.example.com:443"),
        ("HTTP://api.example.com:8080", "tcp://api.example.com:8080"),
        ("api.example.com/", "api.example.com"),
        ("get, head a.test/v1", "GET,HEAD a.test/v1"),
        ("[2001:db8::]/32:22", "2001:db8::/32:22"),
        ("::ffff:192.0.2.1", "192.0.2.1"),
    ] {
        assert_eq!(typed.parse::<Rule>().unwrap(), meant.parse().unwrap(), "{typed}");
    }
}

#[test]
fn a_bad_rule_is_an_error_with_its_cause() {
    for (text, cause) in [
        ("", "empty"),
        ("*example.com", "whole first label"),
        ("api.*.com", "whole first label"),
        (".example.com", "*.example.org"),
        ("a..test", "1 to 63"),
        ("a.test b.test", "of its own"),
        ("a.test,b.test", "cannot hold ','"),
        ("a.test:0", "1 to 65535"),
        ("a.test:", "1 to 65535"),
        ("a.test:90-80", "lower port"),
        ("a.test\0.b.test", "cannot hold"),
        ("bücher.test", "xn--"),
        ("a\u{200b}.test", "U+200B"),
        ("192.0.2.300", "neither"),
        ("2130706433", "neither"),
        ("0x7f000001", "neither"),
        ("192.0.2.1/24", "192.0.2.0/24"),
        ("192.0.2.0/33", "0 to 32"),
        ("https://me@a.test", "user's name"),
        ("a.test/x?y=1", "query"),
        ("udp://a.test", "needs a port"),
        ("ftp://a.test", "schemes"),
    ] {
        let error = format!("{:#}", text.parse::<Rule>().unwrap_err());
        assert!(error.contains(cause), "{text:?} gave {error}");
    }
}

#[test]
fn a_dot_inside_a_dns_label_is_not_a_boundary() {
    let name = |labels: &[&str]| HostName::from_labels(labels.iter().map(|it| it.as_bytes()));
    assert_eq!(name(&["A", "test"]), "a.test".parse().ok());
    assert_eq!([name(&["a.example", "org"]), name(&["a\0", "org"]), name(&[])], [None, None, None]);
}

#[test]
fn a_path_cannot_be_spelled_past_a_rule() {
    let denied = ["b.test/admin/*", "b.test/a/*/b"];
    let rules = rules(&["GET a.test/v1", "POST a.test/*/pull", "b.test"], &denied);
    let (a, b): (Host, Host) = ("a.test".parse().unwrap(), "b.test".parse().unwrap());
    let passes = |host, line: &str| {
        let (method, path) = line.split_once(' ').unwrap();
        let request = Some(&Request::new(method, path));
        rules.decide(Target { request, ..Target::new(Protocol::Tcp, host, 443) }).is_allowed()
    };
    for line in ["GET /v1", "GET /v1/@a%2fb", "POST /me/repo/pull"] {
        assert!(passes(&a, line), "{line}");
    }
    for line in "POST /v1,GET /v10,GET /V1,GET /v1/../x,GET /v1/%2e%2e/x,GET /v1/..;/x,\
                 GET /v1/%252e%252e/x,GET /v1\\..\\x,POST /pull/push,GET *"
        .split(',')
    {
        assert!(!passes(&a, line), "{line}");
    }
    assert!(passes(&b, "GET /administrator"));
    for path in ["/admin", "/ADMIN/x", "//admin/x", "/%61dmin/x", "/x/../admin/x", "/admin;a/x"] {
        assert!(!passes(&b, &format!("GET {path}")), "{path}");
    }
    for path in ["/a/x/b", "/a//b", "/A//;y/B", "/a//b;y"] {
        assert!(!passes(&b, &format!("GET {path}")), "{path}");
    }
    let inspects = |host, port| rules.inspects(Target::new(Protocol::Tcp, host, port));
    assert!(inspects(&a, 443) && inspects(&b, 443) && !inspects(&a, 22));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn only_a_star_allows_a_stranger(
        text in r"(GET )?(https://|udp://)?([a*é.:/\[\]0-9 -]|192\.0\.2\.0|::){0,9}"
    ) {
        if let Ok(rule) = text.parse::<Rule>() {
            prop_assert_eq!(&rule.to_string().parse::<Rule>().unwrap(), &rule);
            let rules = Rules { allow: [rule].into_iter().collect(), ..Rules::default() };
            prop_assert!(text.contains('*') || !allows(&rules, "stranger.test:443"));
        }
    }
}
