//! Runs a target on a thread of its own, so that only that thread is shut into a cell.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, mpsc};
use std::{panic, thread};

use crate::Target;
use crate::cell::Cell;

/// Tokio swallows a task's panic, which would end the product.
static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

pub struct Runner {
    inputs: mpsc::Sender<Vec<u8>>,
    outcomes: Mutex<mpsc::Receiver<bool>>,
}

impl Runner {
    pub fn start(target: &'static Target) -> Self {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.store(true, Ordering::SeqCst);
            report(panic);
        }));
        let (inputs, queued) = mpsc::channel::<Vec<u8>>();
        let (done, outcomes) = mpsc::channel();
        thread::spawn(move || {
            let mut body = (target.prepare)(Cell::enter());
            queued.iter().try_for_each(|input| done.send(body(&input)))
        });
        Self { inputs, outcomes: Mutex::new(outcomes) }
    }

    /// Returns whether the product accepted the input. Panics if any thread has.
    pub fn run(&self, input: &[u8]) -> bool {
        self.inputs.send(input.to_vec()).expect("the target has panicked");
        let is_accepted = self.outcomes.lock().unwrap().recv().expect("the target has panicked");
        assert!(!HAS_PANICKED.load(Ordering::SeqCst), "a thread has panicked");
        is_accepted
    }
}

// A cell takes root to enter.
#[cfg(all(test, feature = "privileged-tests"))]
mod tests {
    use super::*;
    use crate::TARGETS;

    const MUTANTS: usize = 12;

    /// A seed that is refused would leave the fuzzer at the parser's door.
    #[test]
    fn each_target_accepts_its_seeds_and_survives_their_mutants() {
        let mut refused = Vec::new();
        for target in TARGETS {
            let runner = Runner::start(target);
            for (number, seed) in (target.seeds)().into_iter().enumerate() {
                if !runner.run(&seed) {
                    refused.push((target.name, number));
                }
                for mutant in 0..MUTANTS {
                    let noise = crc32fast::hash(&[number, mutant].map(usize::to_le_bytes).concat());
                    let mut input = seed.clone();
                    input[(noise >> 8) as usize % seed.len()] ^= noise.to_le_bytes()[0];
                    runner.run(&input);
                }
            }
        }
        assert_eq!(refused, []);
    }
}
