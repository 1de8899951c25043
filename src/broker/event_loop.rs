//! Runs the broker's event loop, which passes each frame and socket event to its handler.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use rustix::event::Timespec;
use rustix::event::epoll::{self, Event, EventFlags};
use rustix::io::Errno;
use rustix::net::sockopt;
use smoltcp::wire::IpProtocol;
use zerocopy::{FromBytes, IntoBytes};

use super::context::{Context, Token};
use super::datagram::Datagrams;
use super::firewall::{Firewall, FirewallConfig};
use super::fragments::Reassembler;
use super::frame::{Header, PortMessage};
use super::limits::Limits;
use super::mirror::Mirror;
use super::nic::Inbox;
use super::packet::Packet;
use super::tcp::Tcp;

const EVENTS_PER_ROUND: usize = 128;
const TURNS_PER_ROUND: usize = 256;
/// An alarm looks at every socket, so alarms are kept apart.
const ALARM_SPACING: Duration = Duration::from_millis(100);
/// With no alarm this near, nothing is in flight, and spare memory goes back to the host.
const IDLE_TIME: Duration = Duration::from_secs(1);
/// The kernel grants what `wmem_max` allows.
const NIC_SEND_BUFFER: usize = 1 << 20;

/// Serves one guest's network: reads its frames, and carries their traffic over the host's sockets.
pub struct Broker {
    nic: UnixStream,
    inbox: Inbox,
    awaits_room: bool,
    mirror: Mirror,
    stack: Stack,
}

/// The network stack that handles the guest's frames: IP reassembly, TCP, UDP and ping.
struct Stack {
    cx: Context,
    fragments: Reassembler,
    tcp: Tcp,
    datagrams: Datagrams,
    /// The sockets that stand for the guest's, by its numbers for them.
    claims: HashMap<u64, Token>,
    max_claims: usize,
}

impl Broker {
    /// A broker for the calling thread's network namespace. The sockets are those of
    /// `BrokerConfig`.
    pub fn new(
        frames: UnixStream,
        service: UnixStream,
        commands: UnixListener,
        socket_relay: Option<UnixStream>,
        limits: Limits,
    ) -> Result<Self> {
        let cx = Context::new()?;
        sockopt::set_socket_send_buffer_size(&frames, NIC_SEND_BUFFER)?;
        cx.watch(&frames, Token::Nic, EventFlags::IN)?;
        Ok(Self {
            nic: frames,
            inbox: Inbox::new(),
            awaits_room: false,
            mirror: Mirror::new(&cx, service, commands)?,
            stack: Stack {
                cx,
                fragments: Reassembler::default(),
                tcp: Tcp::new(limits, socket_relay),
                datagrams: Datagrams::new(limits),
                claims: HashMap::new(),
                max_claims: limits.claims,
            },
        })
    }

    /// Puts the guest under a profile, before it has been heard.
    pub fn start_firewall(&mut self, config: FirewallConfig) -> Result<()> {
        let (cx, firewall) = (&mut self.stack.cx, Firewall::start(config)?);
        cx.watch(firewall.answers_ready(), Token::Firewall, EventFlags::IN)?;
        cx.firewall = Some(firewall);
        Ok(())
    }

    /// What a new broker has open.
    pub(super) fn descriptors(&self) -> Vec<RawFd> {
        let own = [self.nic.as_raw_fd(), self.stack.cx.epoll.as_raw_fd()];
        [&own[..], &self.mirror.descriptors()].concat()
    }

    /// Serves the guest until it has gone.
    pub fn run(&mut self) -> Result<()> {
        self.mirror.update(&mut self.stack.cx)?;
        let mut events = Vec::with_capacity(EVENTS_PER_ROUND);
        loop {
            let cx = &mut self.stack.cx;
            let space = rustix::buffer::spare_capacity(&mut events);
            match epoll::wait(&cx.epoll, space, time_limit(cx).as_ref()) {
                Ok(_) | Err(Errno::INTR) => cx.now = Instant::now(),
                Err(errno) => return Err(errno).context("wait for the network"),
            }
            for event in events.drain(..) {
                if !self.on_event(event)? {
                    return Ok(());
                }
            }
            self.stack.finish_round();
            self.flush().context("write to the guest's NIC")?;
        }
    }

    /// Closes all that a guest which has gone had open. Its peers get a reset.
    pub(super) fn forget_guest(&mut self) {
        let Stack { cx, fragments, tcp, datagrams, claims, .. } = &mut self.stack;
        log::debug!(target: "network", "nic: the guest has gone; closing its sockets");
        tcp.forget_guest(cx);
        datagrams.forget_guest(cx);
        cx.firewall.iter().for_each(Firewall::forget_guest);
        claims.clear();
        (*fragments, cx.outbox, cx.topology) = Default::default();
        (self.inbox, self.awaits_room) = (Inbox::new(), false);
    }

    pub(super) fn connect_guest(&mut self, frames: UnixStream, service: UnixStream) -> Result<()> {
        let cx = &self.stack.cx;
        sockopt::set_socket_send_buffer_size(&frames, NIC_SEND_BUFFER)?;
        cx.watch(&frames, Token::Nic, EventFlags::IN)?;
        epoll::delete(&cx.epoll, std::mem::replace(&mut self.nic, frames))?;
        log::debug!(target: "network", "nic: a new guest is connected");
        self.mirror.connect_guest(cx, service)
    }

    /// Returns false once the guest has gone.
    fn on_event(&mut self, Event { flags, data, .. }: Event) -> Result<bool> {
        let Stack { cx, tcp, datagrams, .. } = &mut self.stack;
        match Token::from(data) {
            Token::Nic if flags == EventFlags::OUT => {}
            Token::Nic => return self.read_frames().context("read from the guest's NIC"),
            Token::Service => return self.mirror.on_answer(cx),
            Token::Commands => self.mirror.on_command(cx)?,
            Token::Namespace => self.mirror.update(cx)?,
            Token::Firewall => {
                cx.firewall.iter_mut().for_each(|firewall| firewall.on_dns_answers(&mut cx.outbox))
            }
            Token::Listener(id) => tcp.accept(cx, id),
            Token::Connection(id) => tcp.on_socket_event(cx, id, flags),
            Token::Port(id) => datagrams.on_socket_event(cx, id),
        }
        Ok(true)
    }

    fn read_frames(&mut self) -> Result<bool> {
        let is_open = self.inbox.fill(self.nic.as_fd())?;
        while let Some(frame) = self.inbox.take()? {
            self.stack.on_frame(frame);
        }
        Ok(is_open)
    }

    fn flush(&mut self) -> Result<()> {
        let cx = &mut self.stack.cx;
        cx.outbox.flush(self.nic.as_fd())?;
        if self.awaits_room == cx.outbox.is_empty() {
            self.awaits_room = !self.awaits_room;
            let room = if self.awaits_room { EventFlags::OUT } else { EventFlags::empty() };
            epoll::modify(&cx.epoll, &self.nic, Token::Nic.into(), EventFlags::IN | room)?;
        }
        Ok(())
    }
}

/// How long to wait for an event.
fn time_limit(cx: &Context) -> Option<Timespec> {
    if !cx.senders.is_empty() && !cx.outbox.is_congested() {
        return Some(Timespec::default());
    }
    cx.alarm?.saturating_duration_since(cx.now).try_into().ok()
}

impl Stack {
    fn on_frame(&mut self, frame: &[u8]) {
        let Ok((header, body)) = Header::ref_from_prefix(frame) else { return };
        if header.kind == Header::PORT
            && let Ok((message, _)) = PortMessage::read_from_prefix(body)
        {
            self.on_port_message(message);
        } else if header.kind == Header::PACKET
            && let Some(packet) = Packet::parse(header.link.get(), body)
        {
            self.on_packet(&packet);
        } else {
            log::trace!(target: "network", "nic: dropped a frame that is malformed or not unicast");
        }
    }

    fn on_packet(&mut self, packet: &Packet<'_>) {
        if let Some(fragment) = packet.fragment {
            if let Some(payload) = self.fragments.add(packet, fragment) {
                self.on_packet(&Packet { fragment: None, payload: &payload, ..*packet });
            }
        } else if packet.protocol == IpProtocol::Tcp {
            self.tcp.on_packet(&mut self.cx, packet);
        } else {
            self.datagrams.on_packet(&mut self.cx, packet);
        }
    }

    fn on_port_message(&mut self, mut message: PortMessage) {
        let outcome = match message.operation {
            PortMessage::CLAIM => self.claim(&message),
            PortMessage::RELEASE => {
                self.release(message.id.get());
                Ok(())
            }
            _ => Err(Errno::INVAL),
        };
        let errno = outcome.err().map_or(0, Errno::raw_os_error);
        message.error = u8::try_from(errno).unwrap_or(u8::MAX);
        self.cx.outbox.push(Header::new(Header::PORT, 0, 0), &[message.as_bytes()], None);
    }

    fn claim(&mut self, claim: &PortMessage) -> Result<(), Errno> {
        if self.claims.contains_key(&claim.id.get()) {
            return Ok(());
        }
        if self.claims.len() >= self.max_claims {
            log::debug!(
                target: "network",
                "port {}: refused, at the limit of {} ports",
                claim.binding().address,
                self.max_claims,
            );
            return Err(Errno::NOBUFS);
        }
        let protocol = IpProtocol::from(claim.protocol);
        let bound = match protocol {
            IpProtocol::Tcp => self.tcp.listen(&mut self.cx, claim),
            IpProtocol::Udp => self.datagrams.bind(&mut self.cx, claim),
            _ => Err(Errno::PROTONOSUPPORT),
        };
        log::debug!(
            target: "network",
            "port {} ({protocol}): {}",
            claim.binding().address,
            bound.map_or_else(|errno| format!("cannot bind: {errno}"), |_| "bound".into()),
        );
        match bound {
            Ok(token) => drop(self.claims.insert(claim.id.get(), token)),
            // The address exists only in the guest, where the socket is of use all the same.
            Err(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT | Errno::INVAL | Errno::NODEV) => {}
            Err(errno) => return Err(errno),
        }
        Ok(())
    }

    /// The guest also releases a claim that it never made, to learn that we have caught up.
    fn release(&mut self, id: u64) {
        match self.claims.remove(&id) {
            Some(Token::Listener(id)) => self.tcp.stop_listening(id),
            Some(Token::Port(id)) => self.datagrams.close(&mut self.cx, id),
            _ => {}
        }
    }

    fn finish_round(&mut self) {
        let Self { cx, tcp, datagrams, .. } = self;
        for _ in 0..TURNS_PER_ROUND {
            match cx.senders.pop_front_if(|_| !cx.outbox.is_congested()) {
                Some(Token::Connection(id)) => tcp.take_turn(cx, id),
                Some(Token::Port(id)) => datagrams.take_turn(cx, id),
                _ => break,
            }
        }
        tcp.send_acks(cx);

        if cx.alarm.take_if(|alarm| *alarm <= cx.now).is_some() {
            tcp.on_alarm(cx);
            datagrams.on_alarm(cx);
            cx.alarm = cx.alarm.map(|alarm| alarm.max(cx.now + ALARM_SPACING));
            if cx.alarm.is_none_or(|alarm| alarm > cx.now + IDLE_TIME) {
                agentvm_sys::heap::trim();
            }
        }
    }
}
