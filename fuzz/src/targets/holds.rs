//! A connection that the inspector holds: for the owner's answer in ask mode, or for a turn's
//! snapshot.

use std::io::Read;
use std::net::TcpListener;
use std::os::unix::net::UnixStream;

use agentvm::broker::firewall::Firewall;
use agentvm::broker::firewall::control::{FirewallReply, FirewallRequest};
use agentvm::policy::{Effect, Mode, Question, RuleChange};
use agentvm_sys::socket;

use super::{Body, http};
use crate::cell::Cell;
use crate::firewall::{self, PEER, Resources};
use crate::input::{script, steps};

/// `None` allows a request once.
const ANSWERS: [Option<Effect>; 3] = [None, Some(Effect::Allow), Some(Effect::Deny)];
/// The peer has this name too, and no rule covers it.
const UNLISTED: &str = "new.test";
const TO_UNLISTED: &[u8] = b" HTTP/1.1\r\nHost: new.test\r\n";
const TO_MODEL: &[u8] = b"POST /v1/messages";
/// No response of the inspector's own begins so.
const OK: &[u8] = b"HTTP/1.1 200 OK\r\n";

/// Stands for the owner, who always gives the same answer.
struct Owner {
    firewall: Resources,
    answer: Option<Effect>,
    changes: Vec<RuleChange>,
    has_allowed: bool,
}

pub fn prepare(cell: Cell) -> Body {
    let listener = cell.namespaces.as_peer(|| TcpListener::bind((PEER, 80)).unwrap());
    listener.set_nonblocking(true).unwrap();
    Box::new(move |input| {
        let _alive = &cell;
        if http::has_secret(input) {
            return false;
        }
        let mut steps = steps(input);
        let [mut request, response] = [(); 2].map(|()| steps.next().unwrap_or_default());
        let (answer, request) = (request.choose(&ANSWERS), request.0);

        // A firewall that was kept would soon refuse to ask any more.
        let (mut config, resources) = firewall::config(Vec::new());
        let (snapshotter, theirs) = UnixStream::pair().unwrap();
        snapshotter.set_nonblocking(true).unwrap();
        (config.policy.mode, config.snapshotter) = (Mode::Ask, Some(theirs));
        config.hosts.push((UNLISTED.into(), PEER));
        let firewall = Firewall::start(config).unwrap();

        let mut owner =
            Owner { firewall: resources, answer, changes: Vec::new(), has_allowed: false };
        let mut has_snapshot = false;
        let seen = http::exchange(&firewall, &listener, request, response.0, |seen| {
            check_held(request, seen, owner.has_allowed, has_snapshot);
            has_snapshot |= take_snapshot(&snapshotter);
            owner.answer_all();
        });
        check_held(request, &seen, owner.has_allowed, has_snapshot);
        has_snapshot || owner.has_allowed || !owner.changes.is_empty()
    })
}

/// Looks at the connection's first request, if the guest has the server's response to it.
fn check_held(request: &[u8], seen: &[u8], has_allowed: bool, has_snapshot: bool) {
    let is_http = request.first().is_some_and(u8::is_ascii_uppercase) && seen.starts_with(OK);
    let mut spaces = (0..request.len()).filter(|&at| request[at] == b' ');
    let Some(path_end) = spaces.nth(1).filter(|_| is_http) else { return };
    let (start, rest) = request.split_at(path_end);
    assert!(has_allowed || !rest.starts_with(TO_UNLISTED), "a request did not wait for the owner");
    assert!(has_snapshot || start != TO_MODEL, "an answer did not wait for its snapshot");
}

/// Returns whether one was due.
fn take_snapshot(mut firewall: &UnixStream) -> bool {
    let is_due = matches!(firewall.read(&mut [0]), Ok(1));
    is_due && socket::send(firewall, &FirewallReply::Ok(())).is_ok()
}

impl Owner {
    fn questions(&self) -> Vec<Question> {
        let listed = self.firewall.command(&FirewallRequest::ListQuestions);
        serde_json::from_value(listed.unwrap()).unwrap()
    }

    fn answer_all(&mut self) {
        for question in self.questions() {
            let request = match self.answer {
                None => FirewallRequest::AllowOnce(question.clone()),
                Some(effect) => {
                    self.changes.push(question.rule_change(effect).unwrap());
                    FirewallRequest::SetRuleChanges { changes: self.changes.clone(), fresh: 1 }
                }
            };
            self.firewall.command(&request).unwrap();
            assert!(!self.questions().contains(&question), "{question} is still open");
            self.has_allowed |= self.answer != Some(Effect::Deny);
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let ok: &[&[u8]] = &[OK, b"Content-Length: 2\r\n\r\nhi"];
    let post = |answer| script(&[&[&[answer], TO_MODEL, TO_UNLISTED, b"\r\n"], ok]);
    let others = [
        script(&[&[&[0], TO_MODEL, b" HTTP/1.1\r\nHost: api.test\r\n\r\n"], ok]),
        script(&[
            &[
                b"\0GET /v1/responses",
                TO_UNLISTED,
                b"Connection: upgrade\r\nUpgrade: websocket\r\n\r\n\x81\xf8\0\0\0\0",
                &[b'a'; 120],
            ],
            &[b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n\x81\x01a"],
        ]),
        script(&[&[&[1], &http::client_hello(UNLISTED, None)], &[b"the server's hello"]]),
    ];
    [0, 1, 2].map(post).into_iter().chain(others).collect()
}
