//! Puts the guest's fragmented datagrams back together.
//!
//! The guest sends a datagram's fragments in order, and nothing on the way reorders them.

use std::collections::VecDeque;
use std::net::IpAddr;

use super::packet::{Fragment, Packet};

/// Datagrams interleave only when several CPUs send at once. The oldest gives way to a new one.
const MAX_UNFINISHED: usize = 16;
const MAX_LEN: usize = 65535;

/// Identifies a fragmented datagram by its source, its destination and its IP identifier.
type Key = (IpAddr, IpAddr, u32);

/// Collects IP fragments until their datagram is whole.
#[derive(Default)]
pub struct Reassembler {
    unfinished: VecDeque<(Key, Vec<u8>)>,
}

impl Reassembler {
    /// Returns the whole payload when `packet` completes it.
    pub fn add(&mut self, packet: &Packet<'_>, fragment: Fragment) -> Option<Vec<u8>> {
        let key = (packet.source, packet.destination, fragment.id);
        let known = self.unfinished.iter().position(|(known, _)| *known == key);
        let earlier = known.and_then(|at| self.unfinished.remove(at));
        let mut payload = if fragment.offset == 0 { Vec::new() } else { earlier?.1 };
        if payload.len() != fragment.offset || payload.len() + packet.payload.len() > MAX_LEN {
            log::trace!(
                target: "network", "ip: dropped a fragmented datagram to {}", packet.destination
            );
            return None;
        }
        payload.extend_from_slice(packet.payload);
        if fragment.is_last {
            return Some(payload);
        }
        self.unfinished.truncate(MAX_UNFINISHED - 1);
        self.unfinished.push_front((key, payload));
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use smoltcp::wire::IpProtocol;

    fn add(to: &mut Reassembler, id: u32, offset: usize, is_last: bool, payload: &[u8]) -> Vec<u8> {
        let ip = IpAddr::from([192, 0, 2, 1]);
        let fragment = Fragment { id, offset, is_last };
        let packet = Packet {
            link: 2,
            source: ip,
            destination: ip,
            protocol: IpProtocol::Udp,
            hop_limit: 64,
            fragment: Some(fragment),
            payload,
        };
        to.add(&packet, fragment).unwrap_or_default()
    }

    #[test]
    fn interleaved_datagrams_come_out_whole_and_one_with_a_gap_does_not() {
        let mut parts = Reassembler::default();
        for id in 1..=3 {
            assert_eq!(add(&mut parts, id, 0, false, b"first..."), b"");
        }
        assert_eq!(add(&mut parts, 2, 8, true, b"two"), b"first...two");
        assert_eq!(add(&mut parts, 1, 8, true, b"one"), b"first...one");
        assert_eq!(add(&mut parts, 3, 16, true, b"three"), b"");
    }

    proptest! {
        #![proptest_config(crate::broker::testing::quick_cases(32))]

        #[test]
        fn what_is_held_stays_bounded(
            fragments in prop::collection::vec((0..24_u32, 0..3_usize), 0..200),
        ) {
            let mut parts = Reassembler::default();
            for (id, nth) in fragments {
                add(&mut parts, id, nth * 30_000, false, &[0; 30_000]);
                prop_assert!(parts.unfinished.len() <= MAX_UNFINISHED);
                prop_assert!(parts.unfinished.iter().all(|(_, held)| held.len() <= MAX_LEN));
            }
        }
    }
}
