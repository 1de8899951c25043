//! Checks file names from the guest, so that none can leave its directory.

use std::ffi::{CStr, CString};

use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

const MAX_LEN: usize = 255;

/// One path component, other than `.` and `..`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "CString")]
pub struct Name(Box<CStr>);

impl Name {
    pub fn as_c_str(&self) -> &CStr {
        &self.0
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.to_bytes()
    }
}

impl TryFrom<CString> for Name {
    type Error = Errno;

    fn try_from(name: CString) -> Result<Self> {
        match name.as_bytes() {
            b"" | b"." | b".." => Err(Errno::INVAL),
            bytes if bytes.contains(&b'/') => Err(Errno::INVAL),
            bytes if bytes.len() > MAX_LEN => Err(Errno::NAMETOOLONG),
            _ => Ok(Self(name.into_boxed_c_str())),
        }
    }
}

impl TryFrom<&CStr> for Name {
    type Error = Errno;

    fn try_from(name: &CStr) -> Result<Self> {
        name.to_owned().try_into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saved_state_cannot_smuggle_a_path_in() {
        let load = |name: &CStr| serde_json::from_value::<Name>(serde_json::json!(name));
        assert_eq!(load(c"a\xff\n").unwrap().as_bytes(), b"a\xff\n");
        for name in [c"", c".", c"..", c"a/b", c"/"] {
            assert!(load(name).is_err(), "{name:?}");
        }
    }
}
