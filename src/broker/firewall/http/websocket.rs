//! Relays a WebSocket, and masks the server's messages even across their fragments.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::{Buf, Bytes, BytesMut};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::broker::firewall::dialer::Stream;
use crate::broker::firewall::mask::{Masker, SecretPatterns};
use crate::broker::firewall::turns::TurnSignal;

const READ_LEN: usize = 16 << 10;
const MAX_HELD_FRAMES: usize = 1024;
const MAX_CONTROL_LEN: u64 = 125;

/// With `turns`, the guest's messages are requests to a model.
pub async fn relay(
    guest: OnUpgrade,
    server: OnUpgrade,
    patterns: Option<Arc<SecretPatterns>>,
    turns: Option<TurnSignal>,
) -> Result<()> {
    let mut guest: Stream = Box::new(TokioIo::new(guest.await?));
    if let Some(turns) = turns {
        guest = turns.watch(guest);
    }
    let mut server = TokioIo::new(server.await?);
    let Some(patterns) = patterns else {
        return Ok(tokio::io::copy_bidirectional(&mut guest, &mut server).await.map(drop)?);
    };
    let (mut from_guest, mut to_guest) = tokio::io::split(guest);
    let (mut from_server, mut to_server) = tokio::io::split(server);
    let up = async {
        tokio::io::copy(&mut from_guest, &mut to_server).await?;
        Ok(to_server.shutdown().await?)
    };
    let down = async {
        let (mut frames, mut input) = (FrameMasker::new(patterns), BytesMut::new());
        loop {
            input.reserve(READ_LEN);
            if from_server.read_buf(&mut input).await? == 0 {
                return anyhow::Ok(to_guest.shutdown().await?);
            }
            to_guest.write_all(&frames.mask(&mut input)?).await?;
            to_guest.flush().await?;
        }
    };
    tokio::try_join!(up, down).map(drop)
}

/// Masks the secrets in a server's WebSocket frames, which otherwise come out as they went in.
struct FrameMasker {
    masker: Masker,
    /// What the frame being read still has of payload, and whether it ends its message.
    current: Option<(u64, bool)>,
    /// Headers and control frames, each with the number of payload bytes that come before it.
    waiting: VecDeque<(u64, Bytes)>,
    payload_in: u64,
    payload_out: u64,
}

impl FrameMasker {
    fn new(patterns: Arc<SecretPatterns>) -> Self {
        let (masker, waiting) = (Masker::new(patterns), VecDeque::new());
        Self { masker, current: None, waiting, payload_in: 0, payload_out: 0 }
    }

    /// Takes all that it can from `input`, and returns what may go to the guest.
    fn mask(&mut self, input: &mut BytesMut) -> Result<Vec<u8>> {
        let mut output = Vec::with_capacity(input.len());
        loop {
            let Some((left, is_final)) = self.current.take() else {
                if !self.read_header(input)? {
                    return Ok(output);
                }
                self.emit(Bytes::new(), &mut output);
                continue;
            };
            let payload = input.split_to(input.len().min(left.try_into().unwrap_or(usize::MAX)));
            let left = left - payload.len() as u64;
            self.payload_in += payload.len() as u64;
            let masked = self.masker.push(payload.freeze());
            self.emit(masked, &mut output);
            if left > 0 {
                self.current = Some((left, is_final));
                return Ok(output);
            }
            if is_final {
                let rest = self.masker.finish();
                self.emit(rest, &mut output);
            }
        }
    }

    /// Returns false if it has not all come yet.
    fn read_header(&mut self, input: &mut BytesMut) -> Result<bool> {
        let &[first, second, ref rest @ ..] = &input[..] else { return Ok(false) };
        ensure!(
            first & 0x70 == 0 && second & 0x80 == 0,
            "a WebSocket frame is compressed or masked by the server"
        );
        ensure!(self.waiting.len() < MAX_HELD_FRAMES, "a WebSocket message has too many fragments");
        let (header_len, len) = match (second, rest.len()) {
            (126, 2..) => (4, (&rest[..2]).get_u16().into()),
            (127, 8..) => (10, (&rest[..8]).get_u64()),
            (126 | 127, _) => return Ok(false),
            (len, _) => (2, u64::from(len)),
        };
        let is_control = first & 0x08 != 0;
        if !is_control {
            self.current = Some((len, first & 0x80 != 0));
            self.waiting.push_back((self.payload_in, input.split_to(header_len).freeze()));
            return Ok(true);
        }
        ensure!(len <= MAX_CONTROL_LEN, "a WebSocket control frame is too long");
        let whole = header_len + usize::try_from(len)?;
        if input.len() < whole {
            return Ok(false);
        }
        let frame = self.masker.patterns.mask(input.split_to(whole).freeze());
        self.waiting.push_back((self.payload_in, frame));
        Ok(true)
    }

    /// Puts the waiting headers back in their places in the payload.
    fn emit(&mut self, mut payload: Bytes, output: &mut Vec<u8>) {
        let end = self.payload_out + payload.len() as u64;
        while let Some((place, header)) = self.waiting.pop_front_if(|(place, _)| *place <= end) {
            let before = usize::try_from(place - self.payload_out).unwrap_or(payload.len());
            output.extend_from_slice(&payload.split_to(before));
            output.extend_from_slice(&header);
            self.payload_out = place;
        }
        output.extend_from_slice(&payload);
        self.payload_out = end;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames() -> FrameMasker {
        FrameMasker::new(Arc::new(SecretPatterns::new(["hunter2"].into_iter())))
    }

    #[test]
    fn a_secret_is_masked_across_fragments_and_in_control_frames() {
        let long = [&b"\x82\x7e\x01\x00"[..], &[b'h'; 256]].concat();
        let sent =
            [b"\x01\x04 hun\x89\x07hunter2\x00\x00\x80\x05ter2!\x81\x01h", &long[..]].concat();
        let seen =
            [b"\x01\x04 ***\x89\x07*******\x00\x00\x80\x05****!\x81\x01h", &long[..]].concat();
        for size in [1, 2, 3, 7, 1000] {
            let (mut frames, mut input, mut output) = (frames(), BytesMut::new(), Vec::new());
            for piece in sent.chunks(size) {
                input.extend_from_slice(piece);
                output.extend(frames.mask(&mut input).unwrap());
            }
            assert_eq!(output, seen, "{size}");
        }
    }

    #[test]
    fn a_frame_that_cannot_be_read_ends_the_connection() {
        for sent in [&b"\xc1\x01x"[..], b"\x81\x81maskx"] {
            assert!(frames().mask(&mut sent.into()).is_err());
        }
    }
}
