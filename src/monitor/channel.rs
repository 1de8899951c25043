//! Runs the monitor's side of quiescing: nothing goes to a guest that is not attached.

use agentvm_protocol::{Attach, HostMessage, INIT, Relay, ResumeOptions};
use anyhow::{Result, ensure};

const MAX_DEFERRED: usize = 1024;

/// Says whether the guest is attached, and so may be sent messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The guest has yet to say hello, or to be attached after a restore.
    Unattached,
    Attached,
    Quiescing,
    Quiesced,
}

/// The monitor's end of the control channel, which holds messages back while the guest is not
/// attached.
pub struct GuestChannel {
    pub relay: Relay,
    phase: Phase,
    deferred: Vec<HostMessage>,
    /// Quiesce requests that we stopped waiting for, whose answers are still to come.
    stale_answers: u32,
}

impl GuestChannel {
    pub fn new(mut relay: Relay) -> Self {
        relay.hold(true);
        Self { relay, phase: Phase::Unattached, deferred: Vec::new(), stale_answers: 0 }
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Sends the message now, or when the guest is next attached.
    pub fn send(&mut self, message: HostMessage) -> Result<()> {
        if self.phase == Phase::Attached {
            return Ok(self.relay.send(&message)?);
        }
        ensure!(
            self.deferred.len() < MAX_DEFERRED,
            "too many requests are waiting; resume the container"
        );
        log::trace!(
            target: "monitor",
            "guest: not attached, so a message waits behind {}",
            self.deferred.len(),
        );
        self.deferred.push(message);
        Ok(())
    }

    pub fn quiesce(&mut self) -> Result<()> {
        if self.phase == Phase::Attached {
            self.relay.send(&HostMessage::Quiesce)?;
            self.relay.hold(true);
            log::debug!(target: "monitor", "guest: quiescing");
            self.phase = Phase::Quiescing;
        }
        Ok(())
    }

    pub fn on_quiesced(&mut self) {
        if self.stale_answers > 0 {
            self.stale_answers -= 1;
        } else if self.phase == Phase::Quiescing {
            log::debug!(target: "monitor", "guest: quiesced");
            self.phase = Phase::Quiesced;
        }
    }

    /// Takes the guest for gone. Nothing is sent until [`GuestChannel::attach_restored`].
    pub fn detach(&mut self) {
        self.relay.hold(true);
        (self.phase, self.stale_answers) = (Phase::Unattached, 0);
    }

    /// Attaches a guest that comes from a snapshot to streams that were open before.
    pub fn attach_restored(&mut self, resume: ResumeOptions) -> Result<()> {
        let owners = [&[INIT], &resume.execs[..]].concat();
        self.send_attach(Attach { resume: Some(resume), ..Attach::now(true)? })?;
        owners.into_iter().for_each(|owner| self.relay.repeat_ends(owner));
        Ok(())
    }

    pub fn attach(&mut self) -> Result<()> {
        if self.phase == Phase::Attached {
            return Ok(());
        }
        self.stale_answers += u32::from(self.phase == Phase::Quiescing);
        self.send_attach(Attach::now(self.phase == Phase::Unattached)?)
    }

    fn send_attach(&mut self, attach: Attach) -> Result<()> {
        log::debug!(
            target: "monitor", "guest: attaching, with {} messages waiting", self.deferred.len()
        );
        self.relay.send(&HostMessage::Attach(attach))?;
        self.relay.hold(false);
        self.phase = Phase::Attached;
        std::mem::take(&mut self.deferred).into_iter().try_for_each(|message| self.send(message))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::time::Instant;

    use agentvm_protocol::Endpoint;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_quiesced_guest_hears_only_attach_and_no_signal_is_lost(
            steps in prop::collection::vec(0..4_u8, 0..40),
        ) {
            let (near, far) = UnixStream::pair().unwrap();
            let mut channel = GuestChannel::new(Relay::new(Endpoint::new(near).unwrap()));
            let mut sent = Vec::new();
            for (number, step) in (0..).zip(steps) {
                match step {
                    0 => channel.quiesce().unwrap(),
                    1 => channel.on_quiesced(),
                    2 => channel.attach().unwrap(),
                    _ => {
                        channel.send(HostMessage::SignalAll { number }).unwrap();
                        sent.push(number);
                    }
                }
            }
            channel.attach().unwrap();
            channel.relay.wait(&[], Some(Instant::now())).unwrap();

            let mut guest = Relay::new(Endpoint::new(far).unwrap());
            guest.wait(&[], None).unwrap();
            let (mut is_attached, mut received) = (false, Vec::new());
            while let Some(message) = guest.receive().unwrap() {
                prop_assert_eq!(is_attached, !matches!(message, HostMessage::Attach(_)));
                is_attached = message != HostMessage::Quiesce;
                if let HostMessage::SignalAll { number } = message {
                    received.push(number);
                }
            }
            prop_assert_eq!(received, sent);
        }
    }
}
