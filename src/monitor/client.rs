//! Lets commands and exec proxies talk to a monitor. A monitor outlives an upgrade of the binary,
//! so these messages may be added to but not changed.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use agentvm_protocol::processes::ProcessList;
use agentvm_protocol::spec::{Limits, Process};
use agentvm_protocol::{KERNEL_LOG, PROCESS_LIST, Ticket};
use agentvm_sys::socket;
use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use super::{MachineSockets, Streams};
use crate::debug_log::{Filter, Subscription};

/// Long enough for an emulated boot on a crowded host, and within Podman's patience.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(200);

/// What a command or an exec proxy asks of the monitor.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Start,
    /// Comes with the process's streams. The connection then stands for the process, which is
    /// killed if it closes.
    Exec(Box<Process>),
    /// For the connection's exec, or else the first process. It has no reply.
    Signal(i32),
    /// It has no reply.
    SignalAll(i32),
    Quiesce,
    /// Goes on after [`Request::Quiesce`].
    Attach,
    Update(Limits),
    Stats,
    /// Is answered when the guest next kills a process for lack of memory.
    AwaitOutOfMemory,
    /// Which execs are running.
    Execs,
    /// Ends the machine, and all execs but these. The reply comes with a [`MachineSockets`].
    #[serde(rename = "Vacate")]
    EndMachine(Vec<Ticket>),
    /// These processes of the sandbox are its machine now. Is answered once their guest runs.
    #[serde(rename = "Adopt")]
    AdoptMachine {
        pids: Vec<i32>,
        hostname: Option<String>,
    },
    /// Comes with the socket to log to.
    DebugLog(Filter),
    /// Asks for the guest kernel's log from this record on. The reply is a [`Reply::Stats`].
    KernelLog(u64),
    /// Asks for the workload's processes. The reply is a [`Reply::Stats`].
    Processes,
    /// Comes with two datagram sockets. What arrives on the first is sent on the second.
    ForwardNotifications,
    /// Another container shares the network. The reply is [`Reply::FirewallSet`] if it is too late.
    AddNeighbour,
}

impl Request {
    /// The request's name, for the log. Its contents stay out, since an exec's hold its variables.
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Exec(_) => "exec",
            Self::Signal(_) => "signal",
            Self::SignalAll(_) => "signal all",
            Self::Quiesce => "quiesce",
            Self::Attach => "attach",
            Self::Update(_) => "update",
            Self::DebugLog(_) => "debug log",
            Self::KernelLog(_) => "kernel log",
            Self::Stats => "stats",
            Self::ForwardNotifications => "forward notifications",
            Self::AddNeighbour => "add neighbour",
            Self::Processes => "list processes",
            Self::AwaitOutOfMemory => "await out of memory",
            Self::Execs => "list execs",
            Self::EndMachine(_) => "end machine",
            Self::AdoptMachine { .. } => "adopt machine",
        }
    }
}

/// What the monitor answers to a [`Request`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// The request, or the container's spec, is at fault.
    Failed(String),
    /// The sandbox is at fault.
    Broken(String),
    Stats(BTreeMap<String, String>),
    Execs(Vec<Ticket>),
    Exited(u8),
    /// The container has set a firewall, which would not apply to a neighbour.
    FirewallSet,
    /// A step of the timeline, and its time since the Unix epoch. The real reply follows.
    Step(String, Duration),
}

/// A command's or an exec proxy's connection to a container's monitor.
#[derive(Debug)]
pub struct Client {
    socket: UnixStream,
}

impl Client {
    pub fn new(socket: UnixStream) -> Result<Self> {
        Self { socket }.with_timeout(DEFAULT_TIMEOUT)
    }

    pub fn with_timeout(self, limit: Duration) -> Result<Self> {
        self.socket.set_read_timeout(Some(limit))?;
        self.socket.set_write_timeout(Some(limit))?;
        Ok(self)
    }

    /// Sends a request that has no reply.
    pub fn send(&self, request: &Request) -> Result<()> {
        socket::send(&self.socket, request).context("container not running")
    }

    pub fn call(&self, request: &Request) -> Result<()> {
        self.send(request)?;
        self.wait_until_done()
    }

    /// Returns once the process has found its program.
    pub fn exec(&self, mut process: Process, streams: Streams) -> Result<()> {
        process.descriptors = streams.descriptors();
        socket::send_with(&self.socket, &Request::Exec(Box::new(process)), &streams.as_fds())
            .context("cannot exec in a stopped container")?;
        self.wait_until_done()
    }

    /// Leaves it to the monitor to pass the container's `sd_notify` messages to the service manager.
    pub fn forward_notifications(&self, from: BorrowedFd<'_>, to: BorrowedFd<'_>) -> Result<()> {
        socket::send_with(&self.socket, &Request::ForwardNotifications, &[from, to])?;
        self.wait_until_done()
    }

    /// Says that another container shares the network. Returns false if this one has set a firewall.
    pub fn add_neighbour(&self) -> Result<bool> {
        self.send(&Request::AddNeighbour)?;
        match self.reply()? {
            Reply::Done => Ok(true),
            Reply::FirewallSet => Ok(false),
            other => Err(failure(other)),
        }
    }

    /// The files of the workload's cgroup in the guest, by name.
    pub fn stats(&self) -> Result<BTreeMap<String, String>> {
        self.send(&Request::Stats)?;
        match self.reply()? {
            Reply::Stats(files) => Ok(files),
            other => Err(failure(other)),
        }
    }

    /// Returns false if the monitor hangs up, as one from an earlier release does.
    pub fn start_debug_log(&self, Subscription { filter, socket }: &Subscription) -> Result<bool> {
        socket::send_with(&self.socket, &Request::DebugLog(filter.clone()), &[socket.as_fd()])
            .context("container not running")?;
        match self.receive()? {
            None => Ok(false),
            Some(Reply::Done) => Ok(true),
            Some(other) => Err(failure(other)),
        }
    }

    /// Records of the guest's `/dev/kmsg`. `None` for a guest that an earlier release saved.
    pub fn kernel_log(&self, first: u64) -> Result<Option<String>> {
        self.send(&Request::KernelLog(first))?;
        match self.reply()? {
            Reply::Stats(mut files) => Ok(files.remove(KERNEL_LOG)),
            // The guest is not running just now.
            Reply::Done => Ok(Some(String::new())),
            other => Err(failure(other)),
        }
    }

    /// `None` if the monitor hangs up or the guest sends other files, as those of an earlier
    /// release do.
    pub fn processes(&self) -> Result<Option<ProcessList>> {
        self.send(&Request::Processes)?;
        let json = match self.receive()? {
            None => None,
            Some(Reply::Stats(mut files)) => files.remove(PROCESS_LIST),
            Some(other) => return Err(failure(other)),
        };
        // The parser's own message could quote megabytes of the guest's text.
        let parse =
            |json: String| ProcessList::parse(&json).ok().context("the guest's list is damaged");
        json.map(parse).transpose()
    }

    pub fn execs(&self) -> Result<Vec<Ticket>> {
        self.send(&Request::Execs)?;
        match self.reply()? {
            Reply::Execs(tickets) => Ok(tickets),
            other => Err(failure(other)),
        }
    }

    pub fn end_machine(&self, kept_execs: Vec<Ticket>) -> Result<MachineSockets> {
        self.send(&Request::EndMachine(kept_execs))?;
        match socket::receive_with(&self.socket)?.context("container not running")? {
            (Reply::Done, fds) => MachineSockets::received(fds),
            (other, _) => Err(failure(other)),
        }
    }

    /// Waits for [`Reply::Done`].
    pub fn wait_until_done(&self) -> Result<()> {
        match self.reply()? {
            Reply::Done => Ok(()),
            other => Err(failure(other)),
        }
    }

    /// Logs what is left of the timeline, once the monitor has gone.
    pub fn finish_timeline(&self) {
        while let Ok(Some(_)) = self.receive() {}
    }

    fn reply(&self) -> Result<Reply> {
        self.receive()?.context("container not running: its monitor has ended")
    }

    /// The next reply, or `None` if the monitor has gone.
    pub(super) fn receive(&self) -> Result<Option<Reply>> {
        loop {
            match socket::receive(&self.socket) {
                Ok(Some(Reply::Step(step, at))) => {
                    log::debug!(target: "timeline", "{} guest: {step}", at.as_micros())
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    bail!("the VM did not answer in time; run `agentvm doctor`")
                }
                other => return other.context("read the monitor's reply"),
            }
        }
    }
}

fn failure(reply: Reply) -> anyhow::Error {
    match reply {
        Reply::Failed(reason) => agentvm_sys::errors::ContainerFault(reason).into(),
        Reply::Broken(reason) => anyhow!(reason),
        _ => anyhow!("the monitor's reply does not fit the request"),
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
