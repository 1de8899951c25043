//! Error text that engines can read. They choose a container's exit code by searching it.

/// The error and its causes on one line, with errno text in lower case, as Go prints it.
pub fn one_line(error: &anyhow::Error) -> String {
    let causes: Vec<String> = error.chain().map(|cause| go_style(&cause.to_string())).collect();
    printable(&causes.join(": "))
}

/// A failure that the container's own command, mounts or hooks have caused. Engines are meant to
/// find its errno text, and to turn that into the exit code 126 or 127.
#[derive(Debug)]
pub struct ContainerFault(pub String);

impl From<anyhow::Error> for ContainerFault {
    fn from(error: anyhow::Error) -> Self {
        Self(one_line(&error))
    }
}

impl std::fmt::Display for ContainerFault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ContainerFault {}

/// The line for an engine that has failed to start a process. Unless it is a [`ContainerFault`],
/// each phrase that the engine would blame the container's command for gives way to its errno's name.
pub fn for_engine(error: &anyhow::Error) -> String {
    const NAMES: [(&str, &str); 7] = [
        ("no such file or directory", "ENOENT"),
        ("no such file", "ENOENT"),
        ("not found", "missing"),
        ("permission denied", "EACCES"),
        ("operation not permitted", "EPERM"),
        ("not a directory", "ENOTDIR"),
        ("is a directory", "EISDIR"),
    ];
    let line = one_line(error);
    if error.is::<ContainerFault>() {
        return line;
    }
    NAMES.iter().fold(line, |line, (phrase, name)| line.replace(phrase, name))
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
    fn only_a_fault_of_the_container_looks_like_a_forbidden_command() {
        let error = anyhow::Error::new(Errno::ACCESS).context("open /dev/kvm");
        assert_eq!(for_engine(&error), "open /dev/kvm: EACCES");
        let error = anyhow::Error::new(ContainerFault::from(error)).context("create");
        assert_eq!(for_engine(&error), "create: open /dev/kvm: permission denied");
    }

    #[test]
    fn control_characters_stay_text() {
        assert_eq!(printable("a\nb\x1b[2J\u{202e}é"), "a\\nb\\u{1b}[2J\\u{202e}é");
        assert_eq!(printable("\u{9b}\u{200f}\x7f"), "\\u{9b}\\u{200f}\\u{7f}");
    }
}
