//! The monitor's side of quiescing: nothing goes to a guest that is not attached.

use agentvm_protocol::{Attach, HostMessage, INIT, Relay, Revival};
use anyhow::{Result, ensure};

const MAX_DEFERRED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The guest has yet to say hello, or to be attached after a restore.
    Unmet,
    Attached,
    Quiescing,
    Quiesced,
}

pub struct Link {
    pub relay: Relay,
    phase: Phase,
    deferred: Vec<HostMessage>,
    /// Quiesce requests that we stopped waiting for, whose answers are still to come.
    stale_answers: u32,
}

impl Link {
    pub fn new(mut relay: Relay) -> Self {
        relay.hold(true);
        Self { relay, phase: Phase::Unmet, deferred: Vec::new(), stale_answers: 0 }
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
        self.deferred.push(message);
        Ok(())
    }

    pub fn quiesce(&mut self) -> Result<()> {
        if self.phase == Phase::Attached {
            self.relay.send(&HostMessage::Quiesce)?;
            self.relay.hold(true);
            self.phase = Phase::Quiescing;
        }
        Ok(())
    }

    pub fn hear_quiesced(&mut self) {
        if self.stale_answers > 0 {
            self.stale_answers -= 1;
        } else if self.phase == Phase::Quiescing {
            self.phase = Phase::Quiesced;
        }
    }

    /// Takes the guest for gone. Nothing is sent until [`Link::revive`].
    pub fn part(&mut self) {
        self.relay.hold(true);
        (self.phase, self.stale_answers) = (Phase::Unmet, 0);
    }

    /// Attaches a guest that comes from a snapshot to streams that were open before.
    pub fn revive(&mut self, revival: Revival) -> Result<()> {
        let owners = [&[INIT], &revival.execs[..]].concat();
        self.greet(Attach { revival: Some(revival), ..Attach::now(true)? })?;
        owners.into_iter().for_each(|owner| self.relay.repeat_ends(owner));
        Ok(())
    }

    pub fn attach(&mut self) -> Result<()> {
        if self.phase == Phase::Attached {
            return Ok(());
        }
        self.stale_answers += u32::from(self.phase == Phase::Quiescing);
        self.greet(Attach::now(self.phase == Phase::Unmet)?)
    }

    fn greet(&mut self, attach: Attach) -> Result<()> {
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
            let mut link = Link::new(Relay::new(Endpoint::new(near).unwrap()));
            let mut sent = Vec::new();
            for (number, step) in (0..).zip(steps) {
                match step {
                    0 => link.quiesce().unwrap(),
                    1 => link.hear_quiesced(),
                    2 => link.attach().unwrap(),
                    _ => {
                        link.send(HostMessage::SignalAll { number }).unwrap();
                        sent.push(number);
                    }
                }
            }
            link.attach().unwrap();
            link.relay.wait(&[], Some(Instant::now())).unwrap();

            let mut guest = Relay::new(Endpoint::new(far).unwrap());
            guest.wait(&[], None).unwrap();
            let (mut is_attached, mut heard) = (false, Vec::new());
            while let Some(message) = guest.receive().unwrap() {
                prop_assert_eq!(is_attached, !matches!(message, HostMessage::Attach(_)));
                is_attached = message != HostMessage::Quiesce;
                if let HostMessage::SignalAll { number } = message {
                    heard.push(number);
                }
            }
            prop_assert_eq!(heard, sent);
        }
    }
}
