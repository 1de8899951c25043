//! Keeps of a guest's `sd_notify` message only what a container may say to the service manager.
//!
//! The rest could make it watch or kill another process, keep descriptors, or wait for ever.

use agentvm_sys::errors::printable;
use rustix::time::ClockId;

/// Where runc and Podman mount the folder of the socket, and its name there.
pub const FOLDER: &str = "/run/notify";
pub const NAME: &str = "notify.sock";
/// systemd reads no more of a message.
pub const MAX_LEN: usize = 4096;

const MAX_VALUE_LEN: usize = 1024;
const WHOLE_LINES: [&str; 5] =
    ["READY=1", "RELOADING=1", "STOPPING=1", "WATCHDOG=1", "WATCHDOG=trigger"];

/// The lines that may pass, each with a newline.
pub fn filter(message: &[u8]) -> Vec<u8> {
    let text = String::from_utf8_lossy(&message[..message.len().min(MAX_LEN)]);
    let mut kept = String::new();
    for line in text.split('\n').filter_map(keep) {
        if kept.len() + line.len() + 1 < MAX_LEN {
            kept += &(line + "\n");
        }
    }
    kept.into_bytes()
}

fn keep(line: &str) -> Option<String> {
    match line.split_once('=')? {
        _ if WHOLE_LINES.contains(&line) => Some(line.to_owned()),
        ("ERRNO", number) => Some(format!("ERRNO={}", number.parse::<u16>().ok()?)),
        (key @ ("STATUS" | "BUSERROR"), text) => {
            let text = printable(text);
            Some(format!("{key}={}", &text[..text.floor_char_boundary(MAX_VALUE_LEN)]))
        }
        // It dates a reload, and the guest's clock is not the one that it is compared with.
        ("MONOTONIC_USEC", _) => {
            let now = rustix::time::clock_gettime(ClockId::Monotonic);
            Some(format!("MONOTONIC_USEC={}", now.tv_sec * 1_000_000 + now.tv_nsec / 1000))
        }
        _ => None,
    }
}

/// Whether a message that [`filter`] has passed says that the service is ready.
pub fn is_ready(message: &[u8]) -> bool {
    message.split(|&byte| byte == b'\n').any(|line| line == b"READY=1")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_readiness_status_and_the_watchdog_pass() {
        let message = b"MAINPID=1\nREADY=1\nFDSTORE=1\nSTATUS=up\nNOTIFYACCESS=all\nWATCHDOG=1\n\
                        EXTEND_TIMEOUT_USEC=9\nWATCHDOG_USEC=0\nERRNO=x\nERRNO=2\nREADY=10";
        assert_eq!(filter(message), b"READY=1\nSTATUS=up\nWATCHDOG=1\nERRNO=2\n");
        assert_eq!(filter(b"BARRIER=1"), b"");
        assert!(is_ready(&filter(message)) && !is_ready(&filter(b"STATUS=READY=1")));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        /// systemd also ends a line at a carriage return.
        #[test]
        fn a_status_cannot_hold_another_line(text in "(STATUS=|MAINPID=1|[\r\n\0\x1b]|.{0,900}){0,9}") {
            let kept = String::from_utf8(filter(text.as_bytes())).unwrap();
            prop_assert!(kept.len() < MAX_LEN);
            for line in kept.split_terminator('\n') {
                prop_assert!(line.starts_with("STATUS=") && !line.contains(char::is_control));
            }
        }
    }
}
