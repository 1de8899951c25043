//! Reads a cgroup's statistics into the JSON shape of `runc events`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::version::Version;

/// The unit of `cpuacct.stat`.
const NANOSECONDS_IN_A_TICK: u64 = 10_000_000;
const MOST_CPUS: usize = 8192;

/// All of a cgroup's statistics, as `runc events` prints them.
#[derive(Debug, Default, Serialize)]
pub struct Stats {
    pub cpu: Cpu,
    pub cpuset: Cpuset,
    pub memory: Memory,
    pub pids: Pids,
    pub blkio: BlockIo,
}

/// A cgroup's CPU statistics.
#[derive(Debug, Default, Serialize)]
pub struct Cpu {
    pub usage: CpuUsage,
    pub throttling: Throttling,
}

/// The CPU time that a cgroup has used, in nanoseconds.
#[derive(Debug, Default, Serialize)]
pub struct CpuUsage {
    pub total: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub percpu: Vec<u64>,
    pub kernel: u64,
    pub user: u64,
}

/// How often and how long a cgroup's CPU quota has held it back.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Throttling {
    pub periods: u64,
    pub throttled_periods: u64,
    pub throttled_time: u64,
}

/// The CPUs and memory nodes that a cgroup may use.
#[derive(Debug, Default, Serialize)]
pub struct Cpuset {
    pub cpus: Vec<usize>,
    pub mems: Vec<usize>,
}

/// A cgroup's memory statistics.
#[derive(Debug, Default, Serialize)]
pub struct Memory {
    pub cache: u64,
    pub usage: MemoryUsage,
    /// Memory and swap together.
    pub swap: MemoryUsage,
    pub raw: BTreeMap<String, u64>,
}

/// The use, peak and limit of memory or of swap.
#[derive(Debug, Default, Serialize)]
pub struct MemoryUsage {
    pub limit: u64,
    pub usage: u64,
    pub max: u64,
    pub failcnt: u64,
}

/// A cgroup's number of tasks, and its limit.
#[derive(Debug, Default, Serialize)]
pub struct Pids {
    pub current: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<u64>,
}

/// A cgroup's disk traffic, in bytes and in operations.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BlockIo {
    pub io_service_bytes_recursive: Vec<BlockIoEntry>,
    pub io_serviced_recursive: Vec<BlockIoEntry>,
}

/// One count of disk traffic, for one device and kind of operation.
#[derive(Debug, Serialize)]
pub struct BlockIoEntry {
    pub major: u64,
    pub minor: u64,
    pub op: String,
    pub value: u64,
}

impl Stats {
    /// `read` gives a file of the cgroup. Figures whose file is absent are zero.
    pub fn gather(version: Version, read: impl Fn(&str) -> Option<String>) -> Self {
        let files = StatFiles(&read);
        let mut stats = if version == Version::V1 { files.v1() } else { files.v2() };
        let limit = files.text("pids.max").trim().parse().ok();
        stats.pids = Pids { current: files.number("pids.current"), limit };
        stats
    }
}

/// Reads and parses a cgroup's statistics files by name.
struct StatFiles<'a>(&'a dyn Fn(&str) -> Option<String>);

impl StatFiles<'_> {
    fn v1(&self) -> Stats {
        let ticks = |key| self.entry("cpuacct.stat", key).saturating_mul(NANOSECONDS_IN_A_TICK);
        let percpu = self.text("cpuacct.usage_percpu");
        let usage = CpuUsage {
            total: self.number("cpuacct.usage"),
            percpu: percpu.split_whitespace().flat_map(str::parse).collect(),
            kernel: ticks("system"),
            user: ticks("user"),
        };
        let memory_usage = |prefix| MemoryUsage {
            limit: self.number(&format!("{prefix}.limit_in_bytes")),
            usage: self.number(&format!("{prefix}.usage_in_bytes")),
            max: self.number(&format!("{prefix}.max_usage_in_bytes")),
            failcnt: self.number(&format!("{prefix}.failcnt")),
        };
        let io = |file| {
            let entry = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
                [device, op, value] => BlockIoEntry::new(device, op, value),
                _ => None,
            };
            self.text(file).lines().filter_map(entry).collect()
        };
        Stats {
            cpu: self.cpu(usage, self.entry("cpu.stat", "throttled_time")),
            cpuset: self.cpuset("cpuset.cpus", "cpuset.mems"),
            memory: self.memory("cache", memory_usage("memory"), memory_usage("memory.memsw")),
            blkio: BlockIo {
                io_service_bytes_recursive: io("blkio.throttle.io_service_bytes_recursive"),
                io_serviced_recursive: io("blkio.throttle.io_serviced_recursive"),
            },
            ..Stats::default()
        }
    }

    fn v2(&self) -> Stats {
        let time = |key| self.entry("cpu.stat", key).saturating_mul(1000);
        let usage = CpuUsage {
            total: time("usage_usec"),
            percpu: Vec::new(),
            kernel: time("system_usec"),
            user: time("user_usec"),
        };
        let memory = MemoryUsage {
            limit: self.number("memory.max"),
            usage: self.number("memory.current"),
            max: self.number("memory.peak"),
            failcnt: self.entry("memory.events", "max"),
        };
        let swap = MemoryUsage {
            limit: memory.limit.saturating_add(self.number("memory.swap.max")),
            usage: memory.usage.saturating_add(self.number("memory.swap.current")),
            ..MemoryUsage::default()
        };
        let table = self.text("io.stat");
        let io = |read: &str, write: &str| {
            let entry = |line: &str, op, key: &str| {
                let value = line.split(' ').find_map(|pair| pair.strip_prefix(key))?;
                BlockIoEntry::new(line.split(' ').next()?, op, value)
            };
            let both = |line| [entry(line, "Read", read), entry(line, "Write", write)];
            table.lines().flat_map(both).flatten().collect()
        };
        Stats {
            cpu: self.cpu(usage, time("throttled_usec")),
            cpuset: self.cpuset("cpuset.cpus.effective", "cpuset.mems.effective"),
            memory: self.memory("file", memory, swap),
            blkio: BlockIo {
                io_service_bytes_recursive: io("rbytes=", "wbytes="),
                io_serviced_recursive: io("rios=", "wios="),
            },
            ..Stats::default()
        }
    }

    fn cpu(&self, usage: CpuUsage, throttled_time: u64) -> Cpu {
        let periods = self.entry("cpu.stat", "nr_periods");
        let throttled_periods = self.entry("cpu.stat", "nr_throttled");
        Cpu { usage, throttling: Throttling { periods, throttled_periods, throttled_time } }
    }

    fn cpuset(&self, cpus: &str, mems: &str) -> Cpuset {
        let list = |file| parse_list(&self.text(file)).unwrap_or_default();
        Cpuset { cpus: list(cpus), mems: list(mems) }
    }

    fn memory(&self, cache_key: &str, usage: MemoryUsage, swap: MemoryUsage) -> Memory {
        let raw = self.table("memory.stat");
        Memory { cache: raw.get(cache_key).copied().unwrap_or(0), usage, swap, raw }
    }

    fn text(&self, file: &str) -> String {
        self.0(file).unwrap_or_default()
    }

    fn number(&self, file: &str) -> u64 {
        match self.text(file).trim() {
            "max" => u64::MAX,
            digits => digits.parse().unwrap_or(0),
        }
    }

    fn table(&self, file: &str) -> BTreeMap<String, u64> {
        let pair = |line: &str| {
            let (key, value) = line.split_once(' ')?;
            Some((key.to_owned(), value.parse().ok()?))
        };
        self.text(file).lines().filter_map(pair).collect()
    }

    fn entry(&self, file: &str, key: &str) -> u64 {
        self.table(file).get(key).copied().unwrap_or(0)
    }
}

impl BlockIoEntry {
    fn new(device: &str, op: &str, value: &str) -> Option<Self> {
        let (major, minor) = device.split_once(':')?;
        let (major, minor, value) = (major.parse().ok()?, minor.parse().ok()?, value.parse().ok()?);
        Some(Self { major, minor, op: op.to_owned(), value })
    }
}

/// The members of a list such as `0-3,8`.
pub fn parse_list(list: &str) -> Option<Vec<usize>> {
    let mut members = std::collections::BTreeSet::new();
    for range in list.split(',').map(str::trim) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
        members.extend((last < MOST_CPUS).then_some(first..=last)?);
    }
    Some(members.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn gather(version: Version, files: &[(&str, &str)]) -> Value {
        let read = |file: &str| Some(files.iter().find(|pair| pair.0 == file)?.1.to_owned());
        serde_json::to_value(Stats::gather(version, read)).unwrap()
    }

    #[test]
    fn both_versions_give_the_same_figures() {
        let v1 = [
            ("cpuacct.usage", "30000000\n"),
            ("cpuacct.stat", "user 2\nsystem 1\n"),
            ("cpu.stat", "nr_periods 5\nnr_throttled 4\nthrottled_time 3000\n"),
            ("cpuset.cpus", "0-1,4\n"),
            ("memory.usage_in_bytes", "9\n"),
            ("memory.stat", "cache 7\n"),
            ("blkio.throttle.io_service_bytes_recursive", "8:0 Read 1\n8:0 Write 2\nTotal 3\n"),
        ];
        let cpu = "usage_usec 30000\nuser_usec 20000\nsystem_usec 10000\n\
                   nr_periods 5\nnr_throttled 4\nthrottled_usec 3\n";
        let v2 = [
            ("cpu.stat", cpu),
            ("cpuset.cpus.effective", "0-1,4\n"),
            ("memory.current", "9\n"),
            ("memory.stat", "file 7\n"),
            ("io.stat", "8:0 rbytes=1 wbytes=2 rios=3 wios=4\n"),
        ];
        for stats in [gather(Version::V1, &v1), gather(Version::V2, &v2)] {
            let cpu = json!({
                "usage": {"total": 30_000_000, "kernel": 10_000_000, "user": 20_000_000},
                "throttling": {"periods": 5, "throttledPeriods": 4, "throttledTime": 3000},
            });
            assert_eq!(stats["cpu"], cpu);
            assert_eq!(stats["cpuset"]["cpus"], json!([0, 1, 4]));
            assert_eq!(stats["memory"]["cache"], 7);
            assert_eq!(stats["memory"]["usage"]["usage"], 9);
            let written = json!({"major": 8, "minor": 0, "op": "Write", "value": 2});
            assert_eq!(stats["blkio"]["ioServiceBytesRecursive"][1], written);
        }
    }
}
