//! Bounds the guest's part of a start's timeline. With `--debug`, each step is a line in the
//! engine's log.

const MAX_STEPS: usize = 64;
const MAX_STEP_LEN: usize = 200;

/// Limits how many timeline steps a guest may log, and how long each may be.
#[derive(Default)]
pub struct StepLimiter {
    count: usize,
}

impl StepLimiter {
    /// As much of a step as may be logged.
    pub fn admit(&mut self, step: &str) -> Option<String> {
        self.count = self.count.saturating_add(1);
        (self.count <= MAX_STEPS).then(|| step[..step.floor_char_boundary(MAX_STEP_LEN)].to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_cannot_fill_the_engines_log() {
        let (mut steps, long) = (StepLimiter::default(), "€".repeat(9999));
        assert_eq!(steps.admit("created").unwrap(), "created");
        let logged: Vec<_> = (0..999).filter_map(|_| steps.admit(&long)).collect();
        assert_eq!(logged, vec!["€".repeat(66); 63]);
    }
}
