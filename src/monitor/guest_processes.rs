//! Keeps track of the container's first process and its execs. Whatever the guest says may be a
//! lie, but it can name only the processes that we asked for.

use std::collections::BTreeMap;

use agentvm_protocol::spec::WindowSize;
use agentvm_protocol::{INIT, Relay, StreamId, Ticket};
use anyhow::{Result, ensure};

use super::{Streams, streams};

const MAX_EXECS: usize = 1024;

/// How far a process in the guest has come, from its request to its end.
enum Stage {
    /// The guest has yet to say that it started.
    Requested(Streams),
    Running,
    /// Its output is still being written.
    Ended(u8),
}

/// What the monitor knows of one process in the guest.
struct Process {
    stage: Stage,
    has_terminal: bool,
}

/// The table of the container's first process and its execs, by ticket. An exec has the ticket of
/// its proxy's connection.
#[derive(Default)]
pub struct GuestProcesses(BTreeMap<Ticket, Process>);

impl GuestProcesses {
    pub fn request(&mut self, ticket: Ticket, streams: Streams) -> Result<()> {
        ensure!(
            self.0.len() <= MAX_EXECS,
            "the container has {MAX_EXECS} execs already; wait for some to end"
        );
        self.0.insert(
            ticket,
            Process { has_terminal: streams.is_terminal(), stage: Stage::Requested(streams) },
        );
        Ok(())
    }

    pub fn contains(&self, ticket: Ticket) -> bool {
        self.0.contains_key(&ticket)
    }

    pub fn is_requested(&self, ticket: Ticket) -> bool {
        self.0.get(&ticket).is_some_and(|process| matches!(process.stage, Stage::Requested(_)))
    }

    /// The execs that have started and not ended.
    pub fn running_execs(&self) -> Vec<Ticket> {
        let execs = self.0.range(INIT + 1..).filter(|it| matches!(it.1.stage, Stage::Running));
        execs.map(|(&ticket, _)| ticket).collect()
    }

    /// Forgets all execs but these, and returns their tickets.
    pub fn drop_execs_but(&mut self, kept: &[Ticket]) -> Vec<Ticket> {
        self.0.extract_if(INIT + 1.., |it, _| !kept.contains(it)).map(|it| it.0).collect()
    }

    pub fn has_terminal(&self, ticket: Ticket) -> bool {
        self.0.get(&ticket).is_some_and(|process| process.has_terminal)
    }

    /// Forgets a process that could not be started.
    pub fn cancel(&mut self, ticket: Ticket) {
        if self.is_requested(ticket) {
            self.0.remove(&ticket);
        }
    }

    pub fn started(&mut self, ticket: Ticket, relay: &mut Relay) -> Result<()> {
        let Some(process) = self.0.get_mut(&ticket) else { return Ok(()) };
        match std::mem::replace(&mut process.stage, Stage::Running) {
            Stage::Requested(streams) => {
                log::debug!(target: "monitor", "process {ticket}: relaying its streams");
                streams.open(ticket, relay)?;
            }
            later => process.stage = later,
        }
        Ok(())
    }

    pub fn ended(&mut self, ticket: Ticket, code: u8, relay: &mut Relay) {
        if let Some(process) = self.0.get_mut(&ticket) {
            log::debug!(target: "monitor", "process {ticket}: ended with code {code}");
            process.stage = Stage::Ended(code);
            // Its input may be a terminal that others go on to read.
            relay.end_sources(|stream| stream.owner == ticket);
            relay.catch_up(ticket);
        }
    }

    /// Takes a process that has ended and whose output is all written. The first comes last.
    pub fn take_finished(&mut self, relay: &Relay) -> Option<(Ticket, u8)> {
        let finished = self.0.iter().rev().find_map(|(&ticket, process)| match process.stage {
            Stage::Ended(code) if relay.has_written(ticket) => Some((ticket, code)),
            _ => None,
        });
        finished.inspect(|(ticket, _)| drop(self.0.remove(ticket)))
    }

    /// The size of the host's terminal behind the process's own.
    pub fn window_size(&self, ticket: Ticket, relay: &Relay) -> Option<WindowSize> {
        let mut descriptors = relay.descriptors(StreamId { owner: ticket, slot: 0 });
        self.has_terminal(ticket).then(|| descriptors.find_map(streams::window_size))?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_an_exec_is_refused_until_another_has_gone() {
        let mut processes = GuestProcesses::default();
        let no_streams = || Streams::received(&[], Vec::new()).unwrap();
        (INIT..=INIT + 1024).for_each(|ticket| processes.request(ticket, no_streams()).unwrap());
        let error = processes.request(INIT + 1025, no_streams()).unwrap_err();
        assert!(error.to_string().contains("1024 execs already"), "{error}");
        processes.cancel(INIT + 1);
        processes.request(INIT + 1025, no_streams()).unwrap();
    }
}
