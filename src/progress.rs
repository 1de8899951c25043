//! A progress bar on standard error, for work that turns out to be long.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

/// Work that ends sooner shows no bar.
const DELAY: Duration = Duration::from_millis(300);
const INTERVAL: Duration = Duration::from_millis(100);
const WIDTH: u64 = 30;
const CLEAR_LINE: &str = "\r\x1b[K";

/// The progress bar of one task.
pub struct Progress {
    task: &'static str,
    /// `None` if nobody is watching.
    next_draw: Option<Instant>,
    draws: u64,
}

impl Progress {
    pub fn new(task: &'static str) -> Self {
        let next_draw = std::io::stderr().is_terminal().then(|| Instant::now() + DELAY);
        Self { task, next_draw, draws: 0 }
    }

    pub fn show(&mut self, done: u64, total: u64) {
        let share = |whole| done.saturating_mul(whole).checked_div(total).unwrap_or(0).min(whole);
        self.draw(0..share(WIDTH), format_args!("{}%", share(100)));
    }

    /// Shows that work of unknown length goes on, until `work` returns.
    pub fn during<T>(mut self, work: impl FnOnce() -> T) -> T {
        if self.next_draw.is_none() {
            return work();
        }
        let (working, ended) = std::sync::mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while ended.recv_timeout(INTERVAL)
                    == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
                {
                    let at = self.draws % WIDTH;
                    self.draw(at..at + 3, format_args!(""));
                }
            });
            let _working = working;
            work()
        })
    }

    fn draw(&mut self, filled: std::ops::Range<u64>, figure: std::fmt::Arguments<'_>) {
        let Some(next) = self.next_draw.as_mut().filter(|next| **next <= Instant::now()) else {
            return;
        };
        *next = Instant::now() + INTERVAL / 2;
        self.draws += 1;
        let bar: String =
            (0..WIDTH).map(|at| if filled.contains(&at) { '#' } else { '.' }).collect();
        let line = format!("{CLEAR_LINE}{} [{bar}] {figure}", self.task);
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.draws > 0 {
            let _ = std::io::stderr().write_all(CLEAR_LINE.as_bytes());
        }
    }
}
