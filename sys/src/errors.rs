//! Error text that engines can read. They choose a container's exit code by searching it.

/// The error and its causes on one line, with errno text in lower case, as Go prints it.
pub fn one_line(error: &anyhow::Error) -> String {
    let causes: Vec<String> = error.chain().map(|cause| go_style(&cause.to_string())).collect();
    printable(&causes.join(": "))
}

/// Rewords the phrases that make an engine blame the container's command, for a fault of the host.
pub fn host_fault(error: anyhow::Error) -> anyhow::Error {
    const REWORDINGS: [(&str, &str); 7] = [
        ("no such file or directory", "it is missing"),
        ("no such file", "missing file"),
        ("not found", "missing"),
        ("permission denied", "access is refused"),
        ("operation not permitted", "it is not allowed"),
        ("not a directory", "not a folder"),
        ("is a directory", "is a folder"),
    ];
    let reword = |text: String, (phrase, other): &(&str, &str)| text.replace(phrase, other);
    anyhow::Error::msg(REWORDINGS.iter().fold(one_line(&error), reword))
}

/// Whether it could end a line, command a terminal, or change the order in which text is shown.
pub fn steers(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes whatever [`steers`].
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if steers(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

/// Rewrites each "No such process (os error 3)" as "no such process". It takes one pass, since the
/// text may be a guest's.
fn go_style(text: &str) -> String {
    let mut styled = String::with_capacity(text.len());
    for piece in text.split_inclusive(')') {
        styled.push_str(piece);
        if let Some((rust, go)) = errno_wordings(piece)
            && styled.ends_with(&rust)
        {
            styled.replace_range(styled.len() - rust.len().., &go);
        }
    }
    styled
}

/// Rust's and Go's words for the error whose number ends `text`.
fn errno_wordings(text: &str) -> Option<(String, String)> {
    const MARK: &str = " (os error ";
    let code = text.strip_suffix(')')?.rsplit_once(MARK)?.1.parse().ok()?;
    let rust = std::io::Error::from_raw_os_error(code).to_string();
    let mut go = rust.rsplit_once(MARK)?.0.to_owned();
    go.get_mut(..1)?.make_ascii_lowercase();
    Some((rust, go))
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::io::Errno;

    #[test]
    fn errno_text_reads_as_it_does_in_go() {
        let error = anyhow::Error::new(Errno::NOENT).context("stat /Missing");
        assert_eq!(one_line(&error), "stat /Missing: no such file or directory");
    }

    #[test]
    fn megabytes_of_errno_text_are_reworded_in_one_pass() {
        let text = format!("{}, odd (os error 2) ", Errno::SRCH).repeat(100_000);
        assert!(go_style(&text) == "no such process, odd (os error 2) ".repeat(100_000));
    }

    #[test]
    fn a_host_fault_does_not_look_like_a_missing_command() {
        let error = host_fault(anyhow::Error::new(Errno::ACCESS).context("open /dev/kvm"));
        assert_eq!(one_line(&error), "open /dev/kvm: access is refused");
    }

    #[test]
    fn control_characters_stay_text() {
        assert_eq!(printable("a\nb\x1b[2J\u{202e}é"), "a\\nb\\u{1b}[2J\\u{202e}é");
        assert_eq!(printable("\u{9b}\u{200f}\x7f"), "\\u{9b}\\u{200f}\\u{7f}");
    }
}
