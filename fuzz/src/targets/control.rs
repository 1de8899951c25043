//! The guest's bytes on the control channel, against a relay with streams open.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use agentvm_protocol::frame::Frame;
use agentvm_protocol::processes::{MAX_COMMAND_LEN, ProcessList};
use agentvm_protocol::{Endpoint, Error, GuestMessage, PROCESS_LIST, Relay, StreamId};

use super::Body;
use crate::cell::Cell;
use crate::input::{script, steps};

pub fn prepare(_: Cell) -> Body {
    Box::new(|input| converse(input).is_ok_and(|messages| messages > 0))
}

fn socket() -> (UnixStream, Endpoint) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    rustix::net::sockopt::set_socket_send_buffer_size(&theirs, 4096).unwrap();
    (ours, Endpoint::new(theirs).unwrap())
}

/// Returns how many messages came.
fn converse(input: &[u8]) -> Result<usize, Error> {
    let (mut guest, channel) = socket();
    let (mut relay, mut messages) = (Relay::new(channel), 0);
    let mut locals = [0, 1].map(|slot| {
        let (local, endpoint) = socket();
        relay.open_duplex(StreamId { owner: 0, slot }, endpoint).unwrap();
        local
    });
    let mut heard = Vec::new();
    for mut step in steps(input) {
        let (action, slot) = (step.byte(), step.choose(&[0, 1, 2]));
        let (id, local) = (StreamId { owner: 0, slot }, &mut locals[usize::from(slot % 2)]);
        let mut sent = Vec::new();
        match action % 12 {
            0 => sent.extend(step.0),
            1 => Frame::Message(step.0).append_to(&mut sent),
            2 => Frame::Data(id, &vec![0; step.take::<u16>().into()]).append_to(&mut sent),
            3 => Frame::Credit(id, step.take()).append_to(&mut sent),
            4 => Frame::End(id).append_to(&mut sent),
            5 => Frame::Refuse(id).append_to(&mut sent),
            6 => drop(local.write(step.0)),
            7 => drop(local.read_to_end(&mut Vec::new())),
            8 => drop(local.shutdown(std::net::Shutdown::Both)),
            9 => relay.hold(slot == 0),
            10 => relay.catch_up(0),
            _ => relay.reset_for_new_peer(|kept| kept != id),
        }
        guest.write_all(&sent).unwrap();
        relay.wait(&[], Some(Instant::now()))?;
        while let Some(message) = relay.receive::<GuestMessage>()? {
            let json = serde_json::to_vec(&message).unwrap();
            assert_eq!(serde_json::from_slice::<GuestMessage>(&json).unwrap(), message);
            if let GuestMessage::Stats { files, .. } = &message
                && let Some(Ok(list)) = files.get(PROCESS_LIST).map(|it| ProcessList::parse(it))
            {
                assert!(list.processes.iter().all(|it| it.command.len() <= MAX_COMMAND_LEN));
            }
            messages += 1;
        }
        let _ = guest.read_to_end(&mut heard);
        while let Some((_, len)) = Frame::parse(&heard).expect("the relay sends sound frames") {
            heard.drain(..len);
        }
    }
    Ok(messages)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let messages = [
        r#"{"Hello":{"version":1}}"#,
        r#""Quiesced""#,
        r#"{"Failed":{"ticket":1,"reason":"\u001b"}}"#,
        r#"{"Stats":{"ticket":2,"files":{"cpu.stat":"usage_usec 1"}}}"#,
        concat!(
            r#"{"Stats":{"ticket":3,"files":{"processes":"{\"omitted\":0,\"processes\":[{"#,
            r#"\"pid\":1,\"uid\":0,\"user\":\"root\",\"state\":\"S\",\"command\":\"sh\","#,
            r#"\"cpu_milliseconds\":1,\"memory_bytes\":1}]}"}}}"#,
        ),
        r#"{"Exited":{"process":0,"code":137}}"#,
    ];
    let around = |message: &str| {
        script(&[
            &[&[1, 0], message.as_bytes()],
            &[&[2, 1, 0, 200]],
            &[&[3, 0, 9]],
            &[&[6, 0], b"input"],
            &[&[7, 1]],
            &[&[0, 0], &[4, 0, 1, 0], &[0; 8]],
        ])
    };
    messages.map(around).into()
}
