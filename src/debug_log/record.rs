//! One line of the log, and the bytes in which it is sent.

use agentvm_sys::errors::printable;

use super::filter::Topic;

/// A longer text is cut off.
pub const MAX_TEXT_LEN: usize = 1000;
/// A byte for the topic, and four for the count of lost lines.
pub const HEADER_LEN: usize = 5;

/// One line of the log.
#[derive(Debug, PartialEq, Eq)]
pub struct Record {
    pub topic: Topic,
    /// How many lines its process had to drop before this one, because the socket was full.
    pub lost: u32,
    pub text: String,
}

impl Record {
    pub(super) fn encode(&self) -> Vec<u8> {
        let text = &self.text[..self.text.floor_char_boundary(MAX_TEXT_LEN)];
        [&[self.topic as u8], &self.lost.to_le_bytes()[..], text.as_bytes()].concat()
    }

    /// The sender may have been taken over by its guest, so the text is made safe to print here.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[topic, ref lost @ ..], text) = bytes.split_first_chunk::<HEADER_LEN>()?;
        Some(Self {
            topic: *Topic::ALL.get(usize::from(topic))?,
            lost: u32::from_le_bytes(*lost),
            text: printable(&String::from_utf8_lossy(&text[..text.len().min(MAX_TEXT_LEN)])),
        })
    }
}

#[cfg(test)]
mod tests {
    use agentvm_sys::errors::steers;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_long_line_is_cut_between_characters() {
        for topic in Topic::ALL {
            let sent = Record { topic, lost: 7, text: format!("a{}", "é".repeat(5000)) };
            let text = format!("a{}", "é".repeat(499));
            assert_eq!(Record::decode(&sent.encode()), Some(Record { text, ..sent }));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_bytes_give_one_short_line(
            topic in 0..7u8,
            rest in prop::collection::vec(any::<u8>(), 0..3000),
        ) {
            let record = Record::decode(&[&[topic], &rest[..]].concat());
            prop_assert_eq!(record.is_some(), topic < 5 && rest.len() >= 4);
            let text = record.map(|it| it.text).unwrap_or_default();
            prop_assert!(!text.contains(steers) && text.len() <= 6 * MAX_TEXT_LEN);
        }
    }
}
