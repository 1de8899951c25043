//! Spreads work over a few threads. All have ended when a call returns, so the caller may fork.

use std::sync::atomic::{AtomicUsize, Ordering};

/// More would only wait for the same disk.
const MAX_THREADS: usize = 8;

/// The results are in the order of `items`. After an error, no further item is begun.
pub fn try_map<T: Sync, U: Send, E: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<U, E> + Sync,
) -> Result<Vec<U>, E> {
    let next = AtomicUsize::new(0);
    let take_turns = || {
        let mut done = Vec::new();
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { return Ok(done) };
            done.push((
                index,
                work(item).inspect_err(|_| next.store(items.len(), Ordering::Relaxed))?,
            ));
        }
    };
    let cpus = rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count() as usize);
    let mut done = std::thread::scope(|scope| {
        // A thread that cannot be had leaves its share to the others.
        let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, take_turns).ok();
        let others: Vec<_> =
            (1..cpus.min(MAX_THREADS).min(items.len())).filter_map(spawn).collect();
        let mut done = take_turns()?;
        for other in others {
            done.extend(other.join().expect("a panic ends the process")?);
        }
        Ok(done)
    })?;
    done.sort_unstable_by_key(|(index, _)| *index);
    Ok(done.into_iter().map(|(_, result)| result).collect())
}
