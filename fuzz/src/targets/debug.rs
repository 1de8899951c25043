//! A record of a sandbox's debug log.

use agentvm::debug_log::Record;
use agentvm_sys::errors::steers;

use super::Body;
use crate::cell::Cell;

pub fn prepare(_: Cell) -> Body {
    Box::new(|input| {
        Record::decode(input).inspect(|record| assert!(!record.text.contains(steers))).is_some()
    })
}

pub fn seeds() -> Vec<Vec<u8>> {
    vec![b"\x01\x07\0\0\0a line\x1b[2J\xc3\xa9".into()]
}
