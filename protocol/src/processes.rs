//! Defines the list of the workload's processes, which guest-init makes for `agentvm top`.

use serde::{Deserialize, Serialize};

/// With [`MAX_COMMAND_LEN`], this keeps a list within one message even if all of it is escaped.
pub const MAX_PROCESSES: usize = 2048;
/// In bytes, as is the next.
pub const MAX_COMMAND_LEN: usize = 400;
const MAX_USER_LEN: usize = 32;

/// The container's processes, in order of PID.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProcessList {
    pub processes: Vec<ProcessInfo>,
    /// How many more there are.
    pub omitted: u64,
}

/// One process, as the container itself would see it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProcessInfo {
    pub pid: u32,
    pub uid: u32,
    /// From the container's `/etc/passwd`.
    pub user: Option<String>,
    /// The letter that `ps` shows.
    pub state: char,
    pub cpu_milliseconds: u64,
    /// Resident memory.
    pub memory_bytes: u64,
    pub command: String,
}

impl ProcessList {
    /// Keeps of `processes` what the limits allow.
    pub fn new(mut processes: Vec<ProcessInfo>, omitted: u64) -> Self {
        let excess = processes.len().saturating_sub(MAX_PROCESSES);
        processes.truncate(MAX_PROCESSES);
        let clip = |text: &mut String, len| text.truncate(text.floor_char_boundary(len));
        for process in &mut processes {
            clip(&mut process.command, MAX_COMMAND_LEN);
            process.user.iter_mut().for_each(|user| clip(user, MAX_USER_LEN));
        }
        Self { processes, omitted: omitted.saturating_add(excess as u64) }
    }

    /// Reads what a guest has sent, which need not have kept to the limits.
    pub fn parse(json: &str) -> serde_json::Result<Self> {
        serde_json::from_str(json).map(|Self { processes, omitted }| Self::new(processes, omitted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::Frame;
    use crate::{GuestMessage, PROCESS_LIST};

    fn oversized(filler: &str) -> ProcessList {
        let process = ProcessInfo {
            pid: u32::MAX,
            uid: u32::MAX,
            user: Some(filler.repeat(MAX_USER_LEN + 1)),
            state: '\0',
            cpu_milliseconds: u64::MAX,
            memory_bytes: u64::MAX,
            command: filler.repeat(MAX_COMMAND_LEN + 1),
        };
        ProcessList { processes: vec![process; MAX_PROCESSES + 3], omitted: 1 }
    }

    #[test]
    fn a_guests_list_is_cut_to_the_limits() {
        let list = ProcessList::parse(&serde_json::to_string(&oversized("€")).unwrap()).unwrap();
        assert_eq!((list.processes.len(), list.omitted), (MAX_PROCESSES, 4));
        assert_eq!(list.processes[0].command, "€".repeat(MAX_COMMAND_LEN / 3));
        assert_eq!(list.processes[0].user, Some("€".repeat(MAX_USER_LEN / 3)));
    }

    #[test]
    fn the_longest_list_fits_into_a_message() {
        let list = ProcessList::new(oversized("\u{1}").processes, u64::MAX);
        let files = [(PROCESS_LIST.into(), serde_json::to_string(&list).unwrap())].into();
        let json = serde_json::to_vec(&GuestMessage::Stats { ticket: 1, files }).unwrap();
        let mut bytes = Vec::new();
        Frame::Message(&json).append_to(&mut bytes);
        assert!(matches!(Frame::parse(&bytes), Ok(Some(_))));
    }
}
