//! Handles each message from the guest.

use agentvm_protocol::{GuestMessage, HostMessage, INIT, Ticket, VERSION, wall_clock};
use anyhow::{Result, ensure};

use super::{Monitor, container_log};
use crate::monitor::channel::Phase;
use crate::monitor::failure::clip_reason;
use crate::monitor::peers::Event;
use crate::monitor::{HostMemory, OomReports, Reply};

impl Monitor {
    pub(super) fn on_guest_message(&mut self, message: GuestMessage) -> Result<()> {
        match message {
            GuestMessage::Hello { version } => {
                log::debug!(target: "monitor", "guest: booted, with protocol version {version}");
                ensure!(self.channel.phase() == Phase::Unattached, "the guest has started again");
                ensure!(
                    version == VERSION,
                    "the guest speaks version {version} of the control channel's protocol"
                );
                self.channel.attach()?;
            }
            GuestMessage::Quiesced => self.channel.on_quiesced(),
            GuestMessage::Done { ticket } => self.on_done(ticket)?,
            GuestMessage::Failed { ticket, reason } => {
                // The reason goes only to the command, since it may quote a hook's output.
                log::debug!(target: "monitor", "request {ticket}: failed in the guest");
                self.processes.cancel(ticket);
                self.peers.reply(ticket, &Reply::Failed(clip_reason(reason)));
            }
            GuestMessage::Stats { ticket, files } => self.peers.reply(ticket, &Reply::Stats(files)),
            GuestMessage::Exited { process, code } => {
                self.processes.ended(process, code, &mut self.channel.relay)
            }
            GuestMessage::OutOfMemory => {
                log::debug!(target: "monitor", "guest: killed a process for lack of memory");
                self.oom_reports.iter_mut().for_each(OomReports::add);
                self.peers.announce(Event::OutOfMemory);
            }
            GuestMessage::CacheIdle => self.on_cache_idle()?,
            GuestMessage::FirewallSet => self.firewall.on_set(container_log(&self.channel.relay)),
            GuestMessage::ClockQuery { asked } => {
                self.send_time(HostMessage::ClockAnswer { asked, now: wall_clock() })?
            }
            GuestMessage::Step(step) => {
                if let Some(step) = self.steps.admit(&step) {
                    self.peers.reply(INIT, &Reply::Step(step, wall_clock()));
                }
            }
        }
        Ok(())
    }

    /// A time must not wait to be sent. A guest that is not attached gets a new one when it is, and
    /// one that does not read finds out by its next query.
    pub(super) fn send_time(&mut self, message: HostMessage) -> Result<()> {
        if self.channel.relay.has_room() { self.channel.send(message) } else { Ok(()) }
    }

    /// A guest that does not read its answers gets no more of them, and nor does a paused one.
    fn on_cache_idle(&mut self) -> Result<()> {
        let is_short = || self.host_memory.as_ref().is_some_and(HostMemory::is_short);
        if self.channel.relay.has_room() && is_short() {
            log::debug!(target: "monitor", "guest: to drop its cache, since the host is short of memory");
            self.channel.send(HostMessage::DropCache)?;
        }
        Ok(())
    }

    fn on_done(&mut self, ticket: Ticket) -> Result<()> {
        log::trace!(target: "monitor", "request {ticket}: done in the guest");
        let is_first = !std::mem::replace(&mut self.has_answered, true);
        let has_arrived =
            self.adopting_peer.take_if(|adopting_peer| *adopting_peer == ticket).is_some();
        if is_first || has_arrived {
            self.channel.send(HostMessage::Clock(wall_clock()))?;
        }
        if has_arrived {
            let all = [vec![INIT], self.processes.running_execs()].concat();
            all.into_iter().try_for_each(|process| self.resize(process))?;
        }
        if is_first || self.processes.is_requested(ticket) {
            self.processes.started(ticket, &mut self.channel.relay)?;
            // The engine may have resized the terminal before anyone listened.
            self.resize(ticket)?;
        }
        self.peers.reply(ticket, &Reply::Done);
        Ok(())
    }
}
