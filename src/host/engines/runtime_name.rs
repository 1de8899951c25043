//! The names by which engines know agentvm: `agentvm`, and `agentvm-NAME` for each profile.

use std::fmt;

/// What users pass to `--runtime`.
pub const RUNTIME: &str = "agentvm";

/// The name of one of our runtimes, as users pass it to `--runtime`. It holds the profile, if there
/// is one.
#[derive(Clone, Copy)]
pub struct RuntimeName<'a>(pub Option<&'a str>);

impl fmt::Display for RuntimeName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(RUNTIME)?;
        self.0.map_or(Ok(()), |profile| write!(f, "-{profile}"))
    }
}

pub fn is_ours(runtime: &str) -> bool {
    runtime.strip_prefix(RUNTIME).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
}
