//! Defines the wire format: a 12-byte little-endian header, then a payload for messages and data.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | kind |
//! | 2..4 | the stream's slot |
//! | 4..8 | the stream's owner |
//! | 8..12 | the payload's length, or the credit granted |

use crate::Ticket;

pub const HEADER_LEN: usize = 12;
/// Room for the largest arguments and environment that Linux executes.
const MAX_MESSAGE_LEN: u32 = 8 << 20;
pub const MAX_DATA_LEN: u32 = 64 << 10;

/// Identifies a stream on the control channel. A stream may run in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId {
    /// The process that it belongs to.
    pub owner: Ticket,
    /// The descriptor's number in that process.
    pub slot: u16,
}

impl StreamId {
    /// Between the file server and its agent in the guest.
    pub const FILES: Self = Self { owner: Ticket::MAX, slot: 0 };
    /// Between the broker and its agent in the guest.
    pub const NETWORK: Self = Self { owner: Ticket::MAX, slot: 1 };
    const NONE: Self = Self { owner: 0, slot: 0 };
}

/// One unit on the control channel: a JSON message, or a stream's data or flow control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    Message(&'a [u8]),
    Data(StreamId, &'a [u8]),
    /// The receiver has room for this many more bytes.
    Credit(StreamId, u32),
    /// The sender has no more to send.
    End(StreamId),
    /// The receiver wants no more.
    Refuse(StreamId),
}

/// Says why some bytes are not a frame.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a frame of unknown kind {0}")]
    Kind(u16),
    #[error("a frame of {0} bytes, which is past the limit")]
    Length(u32),
}

impl<'a> Frame<'a> {
    /// The first frame of `bytes` and its size, or `None` until it has all arrived.
    pub fn parse(bytes: &'a [u8]) -> Result<Option<(Self, usize)>, Malformed> {
        let Some((header, rest)) = bytes.split_first_chunk::<HEADER_LEN>() else { return Ok(None) };
        let [k0, k1, s0, s1, o0, o1, o2, o3, value @ ..] = *header;
        let stream = StreamId {
            owner: u32::from_le_bytes([o0, o1, o2, o3]),
            slot: u16::from_le_bytes([s0, s1]),
        };
        let value = u32::from_le_bytes(value);
        let payload = |limit| {
            if value > limit {
                Err(Malformed::Length(value))
            } else {
                Ok(rest.get(..value as usize))
            }
        };
        let frame = match u16::from_le_bytes([k0, k1]) {
            1 => payload(MAX_MESSAGE_LEN)?.map(Self::Message),
            2 => payload(MAX_DATA_LEN)?.map(|data| Self::Data(stream, data)),
            3 => Some(Self::Credit(stream, value)),
            4 => Some(Self::End(stream)),
            5 => Some(Self::Refuse(stream)),
            kind => return Err(Malformed::Kind(kind)),
        };
        Ok(frame.map(|frame| (frame, HEADER_LEN + frame.payload().len())))
    }

    pub fn append_to(&self, out: &mut Vec<u8>) {
        // The peer refuses a length that has saturated.
        let len = u32::try_from(self.payload().len()).unwrap_or(u32::MAX);
        let (kind, stream, value): (u16, _, _) = match *self {
            Self::Message(_) => (1, StreamId::NONE, len),
            Self::Data(stream, _) => (2, stream, len),
            Self::Credit(stream, bytes) => (3, stream, bytes),
            Self::End(stream) => (4, stream, 0),
            Self::Refuse(stream) => (5, stream, 0),
        };
        out.extend(kind.to_le_bytes());
        out.extend(stream.slot.to_le_bytes());
        out.extend(stream.owner.to_le_bytes());
        out.extend(value.to_le_bytes());
        out.extend_from_slice(self.payload());
    }

    fn payload(&self) -> &'a [u8] {
        match *self {
            Self::Message(bytes) | Self::Data(_, bytes) => bytes,
            _ => &[],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_frame_parses_only_once_it_is_whole(owner: u32, slot: u16, credit: u32, data: Vec<u8>) {
            let id = StreamId { owner, slot };
            let frames = [
                Frame::Message(&data), Frame::Data(id, &data), Frame::Credit(id, credit),
                Frame::End(id), Frame::Refuse(id),
            ];
            for frame in frames {
                let mut bytes = Vec::new();
                frame.append_to(&mut bytes);
                prop_assert_eq!(Frame::parse(&bytes), Ok(Some((frame, bytes.len()))));
                prop_assert_eq!(Frame::parse(&bytes[..bytes.len() - 1]), Ok(None));
            }
        }

        #[test]
        fn noise_never_yields_more_than_it_holds(kind in 0_u8..7, mut bytes: Vec<u8>) {
            bytes.splice(0..0, [kind, 0]);
            if let Ok(Some((_, len))) = Frame::parse(&bytes) {
                prop_assert!(len <= bytes.len());
            }
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_header() {
        let header = [2, 0, 0, 0, 0, 0, 0, 0, 1, 0, 1, 0];
        assert_eq!(Frame::parse(&header), Err(Malformed::Length(MAX_DATA_LEN + 1)));
    }
}
