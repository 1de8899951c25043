//! Keeps the guest's bytes from steering a terminal, with which they could hide a line of a patch.

use std::io::{self, Write};

use agentvm_sys::errors::{printable, steers};

/// Whether these lines can go to a pipe as they are. What reads the pipe may well be a terminal.
pub fn is_inert(text: &[u8]) -> bool {
    let is_harmless = |c| matches!(c, '\t' | '\x0c') || !steers(c);
    let mut lines = text.split(|&byte| byte == b'\n');
    lines.all(|line| {
        // A carriage return hides nothing at the end of its line.
        line.strip_suffix(b"\r").unwrap_or(line).utf8_chunks().all(|chunk| {
            // A terminal that is set to Latin-1 has its controls among these.
            let mut strays = chunk.invalid().iter().copied().map(char::from);
            chunk.valid().chars().all(is_harmless) && strays.all(is_harmless)
        })
    })
}

/// Writes lines for reading, each after `margin`.
pub fn write_inertly(out: &mut impl Write, margin: &str, text: &[u8]) -> io::Result<()> {
    String::from_utf8_lossy(text).split_terminator('\n').try_for_each(|line| {
        let cells: Vec<_> = line.split('\t').map(printable).collect();
        writeln!(out, "{margin}{}", cells.join("\t"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_as_editors_save_it_is_inert_and_controls_are_not() {
        for text in [&b"a\tb\r\n\x0c\n"[..], b"caf\xe9\n", "\u{feff}\u{201b}é".as_bytes()] {
            assert!(is_inert(text), "{}", text.escape_ascii());
        }
        for text in [
            &b"a\rb\n"[..],
            b"\x1b[K",
            b"\x08",
            b"\x9b",
            "\u{9b}".as_bytes(),
            "\u{202e}".as_bytes(),
        ] {
            assert!(!is_inert(text), "{}", text.escape_ascii());
        }
    }
}
