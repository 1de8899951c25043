//! Receives log lines in `agentvm debug`, and limits their rate.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, socketpair, sockopt};

use super::filter::{Filter, Topic};
use super::record::{HEADER_LEN, MAX_TEXT_LEN, Record};
use super::writer::Subscription;

/// Room for a burst of a few thousand lines. Without privilege, `wmem_max` may allow less.
const SOCKET_BUFFER: usize = 1 << 20;

/// The receiving end of one [`Subscription`]'s socket.
#[derive(Debug)]
pub struct Reader {
    socket: OwnedFd,
    is_open: bool,
}

impl Reader {
    /// Also returns the subscription to give to the processes that are to log.
    pub fn open(filter: &Filter) -> io::Result<(Self, Subscription)> {
        let (socket, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        sockopt::set_socket_send_buffer_size_force(&theirs, SOCKET_BUFFER)
            .or_else(|_| sockopt::set_socket_send_buffer_size(&theirs, SOCKET_BUFFER))?;
        Ok((
            Self { socket, is_open: true },
            Subscription { filter: filter.clone(), socket: theirs },
        ))
    }

    /// The next line, if a well-formed one is waiting.
    pub fn read(&mut self) -> Option<Record> {
        let mut bytes = [0; HEADER_LEN + MAX_TEXT_LEN];
        match rustix::net::recv(&self.socket, &mut bytes, RecvFlags::DONTWAIT) {
            Ok((len @ 1.., _)) => return Record::decode(&bytes[..len]),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(_) | Err(_) => self.is_open = false,
        }
        None
    }

    /// False once a read has found that every process with the subscription has ended.
    pub fn is_open(&self) -> bool {
        self.is_open
    }
}

impl AsFd for Reader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Limits the lines of each topic in each second, so that a guest cannot fill a disk at full speed
/// or bury one topic under another. The reader applies it, because a writer may have been taken over.
#[derive(Debug)]
pub struct RateLimit {
    second_began: Instant,
    counts: [u32; Topic::ALL.len()],
    /// Lines that writers have lost, and that no line shown so far has reported.
    lost: u32,
}

impl RateLimit {
    const LINES_PER_SECOND: u32 = 1000;

    pub fn new(now: Instant) -> Self {
        Self { second_began: now, counts: Default::default(), lost: 0 }
    }

    /// The text to show for a record: its own, a warning for the first one too many, or none.
    pub fn apply(&mut self, record: Record, now: Instant) -> Option<String> {
        if now.duration_since(self.second_began) >= Duration::from_secs(1) {
            *self = Self { lost: self.lost, ..Self::new(now) };
        }
        let (count, limit) = (&mut self.counts[record.topic as usize], Self::LINES_PER_SECOND);
        *count = count.saturating_add(1);
        self.lost = self.lost.saturating_add(record.lost);
        match (*count).checked_sub(limit + 1) {
            None if self.lost == 0 => Some(record.text),
            None => Some(format!(
                "({} lines were lost before this) {}",
                std::mem::take(&mut self.lost),
                record.text
            )),
            Some(0) => Some(format!("(over {limit} lines in this second; dropping the rest)")),
            Some(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_off_in_its_own_topic_and_second() {
        let start = Instant::now();
        let mut limit = RateLimit::new(start);
        let mut show = |topic, now| limit.apply(Record { topic, lost: 0, text: "x".into() }, now);
        let shown: Vec<_> = (0..5000).filter_map(|_| show(Topic::Files, start)).collect();
        assert_eq!(shown.len(), 1001);
        assert!(shown[999] == "x" && shown[1000].contains("dropping the rest"));
        assert_eq!(show(Topic::Network, start).unwrap(), "x");
        assert_eq!(show(Topic::Files, start + Duration::from_secs(1)).unwrap(), "x");
    }

    #[test]
    fn a_loss_is_reported_even_if_the_line_that_counts_it_is_dropped() {
        let start = Instant::now();
        let mut limit = RateLimit::new(start);
        let mut show =
            |lost, now| limit.apply(Record { topic: Topic::Files, lost, text: "x".into() }, now);
        (0..2000).for_each(|_| drop(show(0, start)));
        assert_eq!(show(7, start), None);
        let later = start + Duration::from_secs(1);
        assert_eq!(show(0, later).unwrap(), "(7 lines were lost before this) x");
        assert_eq!(show(0, later).unwrap(), "x");
    }
}
