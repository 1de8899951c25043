//! Defines the exit codes and the bounded text with which the monitor reports a failure.

/// The exit code of a process that SIGKILL ended.
pub const KILLED: u8 = 137;
/// The exit code when the sandbox, and not the workload, has failed.
pub const BROKEN: u8 = 255;
pub const MAX_REASON_LEN: usize = 4096;

/// Bounds an error's text that may hold the guest's words.
pub fn clip_reason(mut reason: String) -> String {
    reason.truncate(reason.floor_char_boundary(MAX_REASON_LEN));
    reason
}
