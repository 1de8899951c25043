//! A minimal D-Bus client for calling systemd's manager.
//!
//! The command forks after it has used the bus, so the client can have no threads. It must also
//! log in from a user namespace, where the uid that it would claim is not the one the bus sees.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_MESSAGE_BYTES: usize = 1 << 20;
const MAX_WAITING_SIGNALS: usize = 4096;
const FIXED_HEADER_BYTES: usize = 16;

/// The destination of a D-Bus call: a bus name and an object's path.
type Peer = (&'static str, &'static str);
const BROKER: Peer = ("org.freedesktop.DBus", "/org/freedesktop/DBus");
const SYSTEMD: Peer = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1");

mod kind {
    pub const CALL: u8 = 1;
    pub const SIGNAL: u8 = 4;
}

mod field {
    pub const PATH: u8 = 1;
    pub const INTERFACE: u8 = 2;
    pub const MEMBER: u8 = 3;
    pub const ERROR_NAME: u8 = 4;
    pub const REPLY_SERIAL: u8 = 5;
    pub const DESTINATION: u8 = 6;
    pub const SIGNATURE: u8 = 8;
}

/// A value that can be sent in a D-Bus message.
#[derive(Debug, PartialEq)]
pub enum Value {
    Byte(u8),
    Bool(bool),
    I32(i32),
    U32(u32),
    U64(u64),
    Text(String),
    Path(&'static str),
    Signature(String),
    /// With the signature of an element, which an empty array needs too.
    Array(&'static str, Vec<Value>),
    Struct(Vec<Value>),
    Variant(Box<Value>),
}

impl Value {
    pub fn text(text: &str) -> Self {
        Self::Text(text.to_owned())
    }

    fn signature(&self) -> String {
        match self {
            Self::Byte(_) => "y".into(),
            Self::Bool(_) => "b".into(),
            Self::I32(_) => "i".into(),
            Self::U32(_) => "u".into(),
            Self::U64(_) => "t".into(),
            Self::Text(_) => "s".into(),
            Self::Path(_) => "o".into(),
            Self::Signature(_) => "g".into(),
            Self::Array(element, _) => format!("a{element}"),
            Self::Struct(fields) => format!("({})", signature_of(fields)),
            Self::Variant(_) => "v".into(),
        }
    }

    fn write(&self, out: &mut Vec<u8>) -> Result<()> {
        align(out, &self.signature());
        match self {
            Self::Byte(byte) => out.push(*byte),
            Self::Bool(truth) => out.extend(u32::from(*truth).to_le_bytes()),
            Self::I32(number) => out.extend(number.to_le_bytes()),
            Self::U32(number) => out.extend(number.to_le_bytes()),
            Self::U64(number) => out.extend(number.to_le_bytes()),
            Self::Text(text) => {
                out.extend(u32::try_from(text.len())?.to_le_bytes());
                out.extend(text.bytes().chain([0]));
            }
            Self::Path(path) => Self::text(path).write(out)?,
            Self::Signature(text) => {
                out.push(text.len().try_into()?);
                out.extend(text.bytes().chain([0]));
            }
            Self::Array(element, elements) => {
                let length_at = out.len();
                out.extend([0; 4]);
                align(out, element);
                let start = out.len();
                elements.iter().try_for_each(|element| element.write(out))?;
                let length = u32::try_from(out.len() - start)?;
                out[length_at..][..4].copy_from_slice(&length.to_le_bytes());
            }
            Self::Struct(fields) => fields.iter().try_for_each(|field| field.write(out))?,
            Self::Variant(inner) => {
                Self::Signature(inner.signature()).write(out)?;
                inner.write(out)?;
            }
        }
        Ok(())
    }
}

fn signature_of(values: &[Value]) -> String {
    values.iter().map(Value::signature).collect()
}

fn align(out: &mut Vec<u8>, signature: &str) {
    let alignment = match signature.as_bytes().first() {
        Some(b'y' | b'g' | b'v') => 1,
        Some(b't' | b'(') => 8,
        _ => 4,
    };
    out.resize(out.len().next_multiple_of(alignment), 0);
}

/// Reads the fields of a received D-Bus message.
pub struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, alignment: usize, count: usize) -> Result<&'a [u8]> {
        let start = self.at.next_multiple_of(alignment);
        self.at = start + count;
        self.bytes.get(start..self.at).context("a D-Bus message is cut short")
    }

    pub fn u32(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.take(4, 4)?.try_into()?))
    }

    pub fn text(&mut self) -> Result<&'a str> {
        let length = self.u32()? as usize;
        Ok(str::from_utf8(&self.take(1, length + 1)?[..length])?)
    }

    fn signature(&mut self) -> Result<&'a [u8]> {
        let length = usize::from(self.take(1, 1)?[0]);
        Ok(&self.take(1, length + 1)?[..length])
    }

    pub fn text_variant(&mut self) -> Result<&'a str> {
        ensure!(self.signature()? == b"s", "a D-Bus property is not text");
        self.text()
    }
}

/// A received D-Bus message: a reply, an error or a signal.
#[derive(Default)]
pub struct Message {
    kind: u8,
    member: String,
    error_name: Option<String>,
    reply_serial: Option<u32>,
    body: Vec<u8>,
}

impl Message {
    pub fn body(&self) -> Reader<'_> {
        Reader { bytes: &self.body, at: 0 }
    }

    fn read(stream: &mut impl Read) -> Result<Self> {
        let mut fixed = [0; FIXED_HEADER_BYTES];
        stream.read_exact(&mut fixed)?;
        ensure!(fixed[0] == b'l', "a D-Bus message is not little-endian");
        let mut header = Reader { bytes: &fixed, at: 4 };
        let (body_bytes, _serial) = (header.u32()? as usize, header.u32()?);
        let field_bytes = header.u32()? as usize;
        ensure!(body_bytes + field_bytes <= MAX_MESSAGE_BYTES, "a D-Bus message is too long");
        let mut rest = vec![0; field_bytes.next_multiple_of(8) + body_bytes];
        stream.read_exact(&mut rest)?;

        let body = rest.split_off(field_bytes.next_multiple_of(8));
        let mut message = Self { kind: fixed[1], body, ..Self::default() };
        let mut fields = Reader { bytes: &rest, at: 0 };
        while fields.at < field_bytes {
            match (fields.take(8, 1)?[0], fields.signature()?) {
                (field::MEMBER, b"s") => message.member = fields.text()?.to_owned(),
                (field::ERROR_NAME, b"s") => message.error_name = Some(fields.text()?.to_owned()),
                (field::REPLY_SERIAL, b"u") => message.reply_serial = Some(fields.u32()?),
                (_, b"s" | b"o") => _ = fields.text()?,
                (_, b"g") => _ = fields.signature()?,
                (_, b"u") => _ = fields.u32()?,
                (code, _) => bail!("a D-Bus message has the unknown field {code}"),
            }
        }
        Ok(message)
    }
}

/// The error with which systemd answered a D-Bus call.
#[derive(Debug, thiserror::Error)]
#[error("systemd refused: {reason}")]
pub struct MethodError {
    pub name: String,
    reason: String,
}

/// A D-Bus connection to systemd, either direct or through the bus daemon.
pub struct Bus {
    stream: BufReader<UnixStream>,
    brokered: bool,
    serial: u32,
    /// Those that came while we waited for a reply.
    signals: VecDeque<Message>,
}

impl Bus {
    /// Connects to systemd's own socket.
    pub fn direct(socket: &Path) -> Result<Self> {
        let mut stream = UnixStream::connect(socket)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        // With no uid in it, this asks to be whoever the kernel says that we are.
        stream.write_all(b"\0AUTH EXTERNAL\r\nDATA\r\nBEGIN\r\n")?;
        let mut stream = BufReader::new(stream);
        for expected in ["DATA", "OK"] {
            let mut line = String::new();
            stream.by_ref().take(256).read_line(&mut line)?;
            ensure!(line.starts_with(expected), "D-Bus refused this user");
        }
        Ok(Self { stream, brokered: false, serial: 0, signals: VecDeque::new() })
    }

    pub fn through_broker(socket: &Path) -> Result<Self> {
        let mut bus = Self { brokered: true, ..Self::direct(socket)? };
        bus.send(BROKER, BROKER.0, "Hello", &[])?;
        Ok(bus)
    }

    /// Asks for one of systemd's signals. A direct connection gets them all.
    pub fn watch(&mut self, interface: &str, member: &str) -> Result<()> {
        if !self.brokered {
            return Ok(());
        }
        let sender = SYSTEMD.0;
        let rule =
            format!("type='signal',sender='{sender}',interface='{interface}',member='{member}'");
        self.send(BROKER, BROKER.0, "AddMatch", &[Value::Text(rule)])
    }

    pub fn call(&mut self, interface: &str, method: &str, arguments: &[Value]) -> Result<Message> {
        self.send(SYSTEMD, interface, method, arguments)?;
        loop {
            let message = self.receive()?;
            if let Some(name) = &message.error_name {
                let reason = message.body().text().unwrap_or(name).to_owned();
                bail!(MethodError { name: name.clone(), reason });
            } else if message.reply_serial == Some(self.serial) {
                return Ok(message);
            } else if message.kind == kind::SIGNAL && self.signals.len() < MAX_WAITING_SIGNALS {
                self.signals.push_back(message);
            }
        }
    }

    pub fn signal(&mut self, member: &str) -> Result<Message> {
        loop {
            let message = self.signals.pop_front().map_or_else(|| self.receive(), Ok)?;
            if message.kind == kind::SIGNAL && message.member == member {
                return Ok(message);
            }
        }
    }

    fn receive(&mut self) -> Result<Message> {
        Message::read(&mut self.stream).context("wait for systemd's answer")
    }

    fn send(&mut self, to: Peer, interface: &str, method: &str, arguments: &[Value]) -> Result<()> {
        self.serial += 1;
        let message = encode_call(self.serial, to, interface, method, arguments)?;
        Ok(self.stream.get_mut().write_all(&message)?)
    }
}

fn encode_call(
    serial: u32,
    (destination, path): Peer,
    interface: &str,
    method: &str,
    arguments: &[Value],
) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    arguments.iter().try_for_each(|argument| argument.write(&mut body))?;
    let fields = [
        (field::PATH, Value::Path(path)),
        (field::INTERFACE, Value::text(interface)),
        (field::MEMBER, Value::text(method)),
        (field::DESTINATION, Value::text(destination)),
        (field::SIGNATURE, Value::Signature(signature_of(arguments))),
    ]
    .map(|(code, value)| Value::Struct(vec![Value::Byte(code), Value::Variant(Box::new(value))]));

    let (flags, protocol_version) = (0, 1);
    let mut message = vec![b'l', kind::CALL, flags, protocol_version];
    Value::U32(body.len().try_into()?).write(&mut message)?;
    Value::U32(serial).write(&mut message)?;
    Value::Array("(yv)", fields.into()).write(&mut message)?;
    align(&mut message, "(");
    message.extend(body);
    Ok(message)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_arrays_length_leaves_out_its_padding() {
        let mut out = Vec::new();
        Value::Array("t", vec![Value::U64(5)]).write(&mut out).unwrap();
        assert_eq!(out, [8, 0, 0, 0, 0, 0, 0, 0, 5, 0, 0, 0, 0, 0, 0, 0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_message_reads_back_and_damage_never_panics(
            text in "[a-z]{0,20}", number: u32, place: prop::sample::Index, byte: u8,
        ) {
            let arguments = [Value::text(&text), Value::U32(number)];
            let mut bytes = encode_call(1, SYSTEMD, "a.b", &text, &arguments).unwrap();
            let message = Message::read(&mut &bytes[..]).unwrap();
            let mut body = message.body();
            prop_assert_eq!(&message.member, &text);
            prop_assert_eq!((body.text().unwrap(), body.u32().unwrap()), (&*text, number));

            *place.get_mut(&mut bytes) = byte;
            let _ = Message::read(&mut &bytes[..]).map(|message| message.body().text().is_ok());
        }
    }
}
