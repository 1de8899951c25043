//! Passes the host's `binfmt_misc` handlers on to the guest, so that an image for another CPU runs.

use std::path::Path;

use agentvm_protocol::spec::{BinfmtHandler, BinfmtPattern};

use super::{Plan, ViewMount, ViewSource};

/// Parses a handler's file in `/proc/sys/fs/binfmt_misc`. `None` if it is disabled, or no handler.
pub fn parse(name: String, text: &str) -> Option<BinfmtHandler> {
    let lines = text.strip_prefix("enabled\n")?.lines();
    let field = |key| lines.clone().find_map(|line| line.strip_prefix(key));
    let pattern = match field("extension .") {
        Some(extension) => BinfmtPattern::Extension(extension.into()),
        None => BinfmtPattern::Magic {
            offset: field("offset ")?.parse().ok()?,
            bytes: from_hex(field("magic ")?)?,
            mask: from_hex(field("mask ").unwrap_or_default())?,
        },
    };
    let (interpreter, flags) = (field("interpreter ")?.into(), field("flags: ")?.into());
    Some(BinfmtHandler { name, pattern, interpreter, flags })
}

fn from_hex(text: &str) -> Option<Vec<u8>> {
    let byte = |start| u8::from_str_radix(text.get(start..start + 2)?, 16).ok();
    (0..text.len()).step_by(2).map(byte).collect()
}

impl Plan {
    /// Puts each fixed interpreter in the view, read-only. It goes below a mount of the guest's
    /// own, where it leaves no trace in the image and the container does not see it.
    pub(super) fn add_binfmt_handlers(&mut self, handlers: Vec<BinfmtHandler>) {
        let is_blank = |path: &&Path| {
            let is_it = |mount: &ViewMount| {
                mount.destination == *path && mount.source == ViewSource::Blank { copy_up: false }
            };
            self.view.mounts.iter().any(is_it)
        };
        let blank = ["/dev", "/sys", "/proc"].map(Path::new).into_iter().find(is_blank);
        for mut handler in handlers {
            if handler.is_fixed() {
                let Some(blank) = blank else { continue };
                // A restored guest finds the file again by this name.
                let destination = blank.join(".binfmt").join(&handler.name);
                let source = ViewSource::Bind {
                    path: std::mem::replace(&mut handler.interpreter, destination.clone()),
                    recursive: false,
                    read_only: true,
                    read_only_below: false,
                    follows_host: false,
                    id_maps: None,
                };
                self.view.mounts.push(ViewMount { destination, source });
            }
            self.guest.binfmt_handlers.push(handler);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_enabled_handlers_are_read() {
        let text = "enabled\ninterpreter /usr/bin/run a:b\nflags: \nextension .tar.x\n";
        let handler = parse("x".into(), text).unwrap();
        assert_eq!(handler.pattern, BinfmtPattern::Extension("tar.x".into()));
        assert_eq!(handler.interpreter, Path::new("/usr/bin/run a:b"));
        assert!(!handler.is_fixed());
        assert_eq!(parse("x".into(), &text.replace("enabled", "disabled")), None);
        assert_eq!(parse("status".into(), "enabled\n"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn magic_is_read_as_the_kernel_prints_it(offset: u32, bytes: Vec<u8>, mask: Vec<u8>) {
            let hex = |bytes: &[u8]| bytes.iter().map(|it| format!("{it:02x}")).collect::<String>();
            let mut text = format!(
                "enabled\ninterpreter /q\nflags: POF\noffset {offset}\nmagic {}\n", hex(&bytes)
            );
            if !mask.is_empty() {
                text += &format!("mask {}\n", hex(&mask));
            }
            let handler = parse("q".into(), &text).unwrap();
            prop_assert!(handler.is_fixed());
            prop_assert_eq!(handler.pattern, BinfmtPattern::Magic { offset, bytes, mask });
        }

        #[test]
        fn magic_that_is_not_hex_is_refused(magic in "[0-9a-f]{0,5}[g-zé][0-9a-f]{0,5}") {
            let text = format!("enabled\ninterpreter /q\nflags: \noffset 0\nmagic {magic}\n");
            prop_assert_eq!(parse("q".into(), &text), None);
        }
    }
}
