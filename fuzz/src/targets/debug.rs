//! A record of a sandbox's debug log, or of its guest kernel's log.

use agentvm::debug_log::Record;
use agentvm::host::debug::kernel_log;
use agentvm_sys::errors::steers;

use super::Body;
use crate::cell::Cell;

pub fn prepare(_: Cell) -> Body {
    Box::new(|input| {
        let own = Record::decode(input).inspect(|record| assert!(!record.text.contains(steers)));
        let text = String::from_utf8_lossy(input);
        let kernels = kernel_log::parse(&text).inspect(|(number, line)| {
            assert_eq!(text.split(',').nth(1).unwrap().parse(), Ok(*number));
            assert_eq!(line.split_once("] ").unwrap().1, text.split_once(';').unwrap().1);
        });
        own.is_some() || kernels.is_some()
    })
}

pub fn seeds() -> Vec<Vec<u8>> {
    vec![b"\x01\x07\0\0\0a line\x1b[2J\xc3\xa9".into(), b"6,41,2000305,-;a; b".into()]
}
