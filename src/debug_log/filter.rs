//! The topics and levels by which a user chooses what to log.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// A part of the sandbox whose log can be turned on by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Topic {
    /// File requests, with their paths and results
    Files,
    /// Connections, ports, name lookups and a profile's decisions
    Network,
    /// Events of the virtio devices and the backend
    Devices,
    /// Commands, signals and the ends of processes
    Monitor,
    /// The guest kernel's log
    Kernel,
}

impl Topic {
    pub const ALL: [Self; 5] =
        [Self::Files, Self::Network, Self::Devices, Self::Monitor, Self::Kernel];

    /// The word that users type, which is also the `target` of the `log` macros.
    pub fn name(self) -> &'static str {
        match self {
            Self::Files => "files",
            Self::Network => "network",
            Self::Devices => "devices",
            Self::Monitor => "monitor",
            Self::Kernel => "kernel",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|topic| topic.name() == name)
    }
}

/// How much detail to log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Level {
    /// Events and failures
    Debug,
    /// Also each read, write, datagram and queue notification
    Trace,
}

impl From<Level> for log::LevelFilter {
    fn from(level: Level) -> Self {
        match level {
            Level::Debug => Self::Debug,
            Level::Trace => Self::Trace,
        }
    }
}

/// The lines that a user has asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Filter {
    pub level: Level,
    pub topics: Vec<Topic>,
}

impl Filter {
    pub(super) fn allows(&self, topic: Topic, level: log::Level) -> bool {
        self.topics.contains(&topic) && level <= log::LevelFilter::from(self.level)
    }
}
