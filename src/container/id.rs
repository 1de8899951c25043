//! A container's name, which is safe to use as a file's.

use std::fmt;
use std::str::FromStr;

use anyhow::ensure;
use serde::{Deserialize, Serialize};

const MAX_LEN: usize = 255;

/// A container's id, checked to be safe as a file's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id(String);

impl Id {
    /// Whether it has the form of those that engines make up, which are never used twice.
    pub fn is_generated(&self) -> bool {
        self.0.len() == 64 && self.0.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Id {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_+-.".contains(&byte);
        ensure!(
            text.len() <= MAX_LEN
                && text.bytes().all(is_allowed)
                && !matches!(text, "" | "." | ".."),
            "invalid container ID format: use up to {MAX_LEN} letters, digits and any of _+-."
        );
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_one_plain_file_name() {
        assert!("a.B_c+1-".parse::<Id>().is_ok());
        for bad in ["", ".", "..", "a/b", "a b", "é", "a\n", &"a".repeat(256)] {
            assert!(bad.parse::<Id>().is_err(), "{bad:?}");
        }
    }
}
