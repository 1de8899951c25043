//! Remembers which pages have been written, by their numbers, where the host's kernel cannot.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use agentvm_sys::lock;

const WORD: usize = u64::BITS as usize;

/// A bit for each page. Until it is started, it notes nothing and costs nothing.
#[derive(Debug, Default)]
pub struct WriteLog {
    is_started: AtomicBool,
    words: Mutex<Vec<u64>>,
}

impl WriteLog {
    /// Forgets what has been noted so far.
    pub fn start(&self) {
        lock(&self.words).clear();
        self.is_started.store(true, Ordering::SeqCst);
    }

    pub fn is_started(&self) -> bool {
        self.is_started.load(Ordering::SeqCst)
    }

    /// Call this after the write, so that a copy which is made from now on has it or is made again.
    pub fn note(&self, pages: Range<usize>) {
        self.set(pages);
    }

    /// Notes the pages from `first` on whose bits are set.
    pub fn note_bitmap(&self, first: usize, words: &[u64]) {
        self.set(set_bits(words).map(|page| first + page));
    }

    /// The pages that have been noted, in order.
    pub fn pages(&self) -> Vec<usize> {
        set_bits(&lock(&self.words)).collect()
    }

    fn set(&self, pages: impl Iterator<Item = usize>) {
        if !self.is_started() {
            return;
        }
        let mut words = lock(&self.words);
        for page in pages {
            let len = words.len().max(page / WORD + 1);
            words.resize(len, 0);
            words[page / WORD] |= 1 << (page % WORD);
        }
    }
}

fn set_bits(words: &[u64]) -> impl Iterator<Item = usize> {
    let in_use = words.iter().enumerate().filter(|&(_, &word)| word != 0);
    in_use.flat_map(|(index, word)| {
        (0..WORD).filter(move |bit| word >> bit & 1 != 0).map(move |bit| index * WORD + bit)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_written_after_the_latest_start_is_noted() {
        let log = WriteLog::default();
        log.note(0..1);
        assert!(log.pages().is_empty());
        log.start();
        log.note(1..2);
        log.start();
        log.note(63..65);
        log.note_bitmap(128, &[0, 0b101]);
        assert_eq!(log.pages(), [63, 64, 192, 194]);
    }
}
