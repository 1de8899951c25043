//! Keeps the guest's links, addresses and routes the same as the namespace's, which is only read.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use agentvm_protocol::network::MAX_BATCH_LEN;
use anyhow::{Context as _, Result, ensure};
use rustix::event::epoll::EventFlags;
use rustix::net::SendFlags;

use super::context::{Context, Token};
use super::topology::{Namespace, Topology};
use crate::debug_log::Subscription;

/// Of commands that wait for a guest that does not answer.
const MAX_WAITING: usize = 16;
/// How long the network may stand still for a command that has connected to send a subscription.
const SUBSCRIPTION_TIMEOUT: Duration = Duration::from_secs(2);

/// Copies the namespace's links, addresses and routes to the guest whenever they change.
pub struct Mirror {
    namespace: Namespace,
    service: UnixStream,
    commands: UnixListener,
    /// Whether the namespace has changed since it was last read.
    is_stale: bool,
    unsent: VecDeque<Vec<u8>>,
    /// What has come so far of the answer to the batch that the guest has.
    answer: Option<Vec<u8>>,
    waiting: VecDeque<UnixStream>,
}

impl Mirror {
    pub fn new(cx: &Context, service: UnixStream, commands: UnixListener) -> Result<Self> {
        crate::jail::labels::apply_to_new_sockets()?;
        let namespace = Namespace::open().context("watch the network namespace")?;
        service.set_nonblocking(true)?;
        commands.set_nonblocking(true)?;
        cx.watch(&namespace, Token::Namespace, EventFlags::IN)?;
        cx.watch(&service, Token::Service, EventFlags::IN)?;
        cx.watch(&commands, Token::Commands, EventFlags::IN)?;
        Ok(Self {
            namespace,
            service,
            commands,
            is_stale: true,
            unsent: VecDeque::new(),
            answer: None,
            waiting: VecDeque::new(),
        })
    }

    /// Starts again with a guest that has no links. `service` does not block.
    pub fn connect_guest(&mut self, cx: &Context, service: UnixStream) -> Result<()> {
        cx.watch(&service, Token::Service, EventFlags::IN)?;
        rustix::event::epoll::delete(&cx.epoll, std::mem::replace(&mut self.service, service))?;
        (self.is_stale, self.answer) = (true, None);
        self.unsent.clear();
        Ok(())
    }

    pub fn descriptors(&self) -> [RawFd; 4] {
        let [requests, changes] = self.namespace.descriptors();
        [requests, changes, self.service.as_raw_fd(), self.commands.as_raw_fd()]
    }

    /// A command has connected, and waits for one byte that says the guest is up to date.
    pub fn on_command(&mut self, cx: &mut Context) -> Result<()> {
        match self.commands.accept() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Ok((command, address)) if !address.is_unnamed() => start_debug_log(&command),
            // Descriptors are set aside for this. To go on without would be to spin while it waits.
            accepted => {
                self.waiting.truncate(MAX_WAITING - 1);
                self.waiting.push_front(accepted.context("accept a command")?.0);
            }
        }
        self.update(cx)
    }

    /// Returns false once the guest's agent has gone.
    pub fn on_answer(&mut self, cx: &mut Context) -> Result<bool> {
        let mut bytes = [0; 4];
        let len = match self.service.read(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(true),
            Ok(0) | Err(_) => return Ok(false),
            Ok(len) => len,
        };
        let answer = self.answer.as_mut().filter(|answer| answer.len() + len <= bytes.len());
        let answer = answer.context("the guest answered a network request that was not made")?;
        answer.extend(&bytes[..len]);
        if let Ok(errno) = answer[..].try_into().map(i32::from_le_bytes) {
            if errno != 0 {
                let error = io::Error::from_raw_os_error(errno);
                log::debug!(target: "network", "link: the guest did not apply a change: {error}");
                eprintln!("the guest did not take a link, an address or a route: {error}");
            }
            self.answer = None;
            self.update(cx)?;
        }
        Ok(true)
    }

    /// One batch is with the guest at a time, so changes merge while it is slow or paused.
    pub fn update(&mut self, cx: &mut Context) -> Result<()> {
        self.is_stale |= self.namespace.has_changed();
        if self.answer.is_some() {
            return Ok(());
        }
        if self.unsent.is_empty() && std::mem::take(&mut self.is_stale) {
            let topology = Topology::read(&self.namespace).context("read the network namespace")?;
            self.unsent = topology.changes_since(&cx.topology).into();
            cx.topology = topology;
        }
        if !self.unsent.is_empty() {
            return self.send_batch();
        }
        for command in self.waiting.drain(..) {
            // It may have given up.
            let _ = rustix::net::send(command, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
        Ok(())
    }

    fn send_batch(&mut self) -> Result<()> {
        let mut batch = Vec::new();
        while let Some(next) =
            self.unsent.pop_front_if(|it| batch.len() + it.len() <= MAX_BATCH_LEN)
        {
            batch.extend(next);
        }
        ensure!(!batch.is_empty(), "a route of the network namespace is too long to copy");
        log::trace!(target: "network", "link: sending the guest {} bytes of changes", batch.len());
        self.answer = Some(Vec::new());
        match self.service.write_all(&with_length(&batch)?) {
            // A guest that has gone is noticed by reading.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            sent => sent.context("send links to the guest"),
        }
    }
}

/// What the guest of a typical container is sent first.
pub fn sample_batch() -> Result<Vec<u8>> {
    with_length(&Topology::sample().changes_since(&Topology::default()).concat())
}

fn with_length(batch: &[u8]) -> Result<Vec<u8>> {
    Ok([&u32::try_from(batch.len())?.to_le_bytes(), batch].concat())
}

/// Answers [`BrokerClient::start_debug_log`](super::BrokerClient::start_debug_log).
fn start_debug_log(command: &UnixStream) {
    if command.set_read_timeout(Some(SUBSCRIPTION_TIMEOUT)).is_ok()
        && let Ok(subscription) = Subscription::receive(command)
    {
        subscription.start();
        let _ = rustix::net::send(command, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }
}
