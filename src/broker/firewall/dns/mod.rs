//! Answers the guest's DNS. No byte of a query leaves but an allowed name, in canonical form.

mod resolver;
pub mod synthetic;
mod tcp;

use anyhow::Result;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};
use tokio::net::UnixStream;

pub use self::resolver::Resolver;
use self::tcp::{read_message, write_message};
use super::attempt::Verdict;
use super::evaluator::RuleEvaluator;
use crate::audit::Outcome;
use crate::policy::{HostName, Mode};

pub const UDP_LEN: usize = 512;
const HEADER_LEN: usize = 12;
/// Short, so that a guest soon asks again after a restore or a change of rules.
const TTL_SECONDS: u32 = 30;
/// Any other has no records. HTTPS and SVCB above all would let a client hide the server's name.
const TYPES: [TYPE; 6] = [TYPE::A, TYPE::AAAA, TYPE::CNAME, TYPE::MX, TYPE::SRV, TYPE::TXT];

pub async fn serve(resolver: &Resolver, mut guest: UnixStream) -> Result<()> {
    loop {
        let query = read_message(&mut guest).await?;
        let Some(reply) = answer(resolver, &query, u16::MAX.into()).await else { return Ok(()) };
        write_message(&mut guest, &reply).await?;
    }
}

/// `None` for what is not a query at all.
pub async fn answer(resolver: &Resolver, query: &[u8], max_len: usize) -> Option<Vec<u8>> {
    let mut reply = Packet::new_reply(u16::from_be_bytes(*query.first_chunk()?));
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    let Some(question) = question(query) else {
        log::debug!(target: "network", "dns: the guest sent a malformed query");
        *reply.rcode_mut() = RCODE::FormatError;
        return reply.build_bytes_vec().ok().filter(|_| query.len() > HEADER_LEN);
    };
    let (rcode, records) = look_up(resolver, &question).await;
    log::debug!(
        target: "network",
        "dns {:?} {:?}: {rcode:?}, {} records",
        question.qname.to_string(),
        question.qtype,
        records.len(),
    );
    let record = |data| ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, data);
    *reply.rcode_mut() = rcode;
    reply.answers = records.into_iter().map(record).collect();
    reply.questions.push(question);
    let whole = reply.build_bytes_vec_compressed().ok()?;
    if whole.len() <= max_len {
        return Some(whole);
    }
    reply.answers.clear();
    reply.set_flags(PacketFlag::TRUNCATION);
    reply.build_bytes_vec().ok()
}

/// Only the question is parsed, whatever else the message says that it has.
fn question(query: &[u8]) -> Option<Question<'static>> {
    let mut query = query.to_vec();
    (query.get(4..6)? == [0, 1]).then_some(())?;
    query.get_mut(6..HEADER_LEN)?.fill(0);
    let mut packet = Packet::parse(&query).ok()?;
    let is_query =
        packet.opcode() == OPCODE::StandardQuery && !packet.has_flags(PacketFlag::RESPONSE);
    packet.questions.pop().filter(|_| is_query).map(Question::into_owned)
}

/// A blocked name does not exist. Told that a query was refused, clients would try again.
async fn look_up(resolver: &Resolver, question: &Question<'_>) -> (RCODE, Vec<RData<'static>>) {
    let evaluator = &resolver.evaluator;
    let Some(name) = HostName::from_labels(question.qname.as_bytes()) else {
        let labels = question.qname.as_bytes().map(|label| label.escape_ascii().to_string());
        let text = labels.collect::<Vec<_>>().join(".");
        let _ =
            evaluator.record_lookup(text, Verdict::refusal("the DNS query is not for a host name"));
        return (RCODE::NameError, Vec::new());
    };
    if is_optional_service_lookup(&name, evaluator) {
        return (RCODE::NameError, Vec::new());
    }
    let mut verdict = evaluator.evaluate_lookup(&name);
    if name.as_str().ends_with(".arpa") || resolver.is_from_search_list(&name).await {
        verdict.suggestion = None;
    } else if evaluator.policy.mode == Mode::Ask && verdict.rule.is_none() && name.may_be_public() {
        // A resolver gives up long before a person answers, and a lookup has no port.
        verdict = Verdict::asking("it is not looked up before the owner allows a connection");
    }
    let outcome = verdict.outcome;
    match (evaluator.record_lookup(name.to_string(), verdict), outcome, question.qtype) {
        (_, Outcome::Deny, _) => (RCODE::NameError, Vec::new()),
        (Err(_), ..) => (RCODE::ServerFailure, Vec::new()),
        (Ok(()), Outcome::Ask, QTYPE::TYPE(kind)) => resolver.synthetic_records(&name, kind),
        (Ok(()), Outcome::Allow | Outcome::WouldDeny, QTYPE::TYPE(kind))
            if TYPES.contains(&kind) =>
        {
            resolver.records(&name, kind).await
        }
        _ => (RCODE::NoError, Vec::new()),
    }
}

/// apt asks for a mirror's SRV record before each download, and goes on to the mirror itself if
/// there is none. Logging that would report a blocked host for every install that worked.
fn is_optional_service_lookup(name: &HostName, evaluator: &RuleEvaluator) -> bool {
    let host = ["_http._tcp.", "_https._tcp."].iter().find_map(|it| name.as_str().strip_prefix(it));
    let Some(host) = host.and_then(|host| host.parse().ok()) else { return false };
    let rules = evaluator.rules();
    rules.decide_lookup(name).rule().is_none() && rules.decide_lookup(&host).is_allowed()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\x01\x01a\x04test\0\0\x01\0\x01junk";

    #[test]
    fn what_follows_the_question_is_ignored() {
        assert_eq!(question(QUERY).unwrap().qname.to_string(), "a.test");
    }

    proptest! {
        #![proptest_config(crate::broker::testing::quick_cases(2000))]

        #[test]
        fn a_damaged_query_gives_at_most_a_short_name(
            damage in prop::collection::vec(
                (0..QUERY.len(), prop_oneof![any::<u8>(), Just(0xc0), 0..24u8]),
                1..4,
            ),
            len in 0..=QUERY.len(),
        ) {
            let mut query = QUERY.to_vec();
            damage.into_iter().for_each(|(at, byte)| query[at] = byte);
            let len_of = |it: Question<'_>| it.qname.as_bytes().map(<[u8]>::len).sum::<usize>();
            prop_assert!(question(&query[..len]).map_or(0, len_of) <= 255);
        }
    }
}
