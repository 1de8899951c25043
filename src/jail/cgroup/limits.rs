//! Translates `linux.resources` into the cgroup files and values that runc would write.

use anyhow::{Result, ensure};
use oci_spec::runtime::{LinuxBlockIo, LinuxCpu, LinuxMemory, LinuxResources};

use super::version::Version;

const DEFAULT_PERIOD: &str = "100000";

/// A value to write to one file of a cgroup.
#[derive(Debug)]
pub struct Limit {
    pub file: String,
    pub value: String,
    /// The guest enforces this limit too, so a host without the file is no error.
    pub optional: bool,
}

/// `current` reads a file of the cgroup, if it exists.
pub fn translate(
    resources: &LinuxResources,
    version: Version,
    current: &dyn Fn(&str) -> Option<String>,
) -> Result<Vec<Limit>> {
    let mut list = LimitList { version, current, limits: Vec::new() };
    if let Some(memory) = resources.memory() {
        list.memory(memory)?;
    }
    let pids = resources.pids().as_ref().map(|pids| pids.limit());
    list.set("pids.max", given(pids).map(or_max));
    for size in resources.hugepage_limits().iter().flatten() {
        let file = list.pick("limit_in_bytes", "max");
        list.set(&format!("hugetlb.{}.{file}", size.page_size()), Some(size.limit()));
    }
    list.limits.iter_mut().for_each(|limit| limit.optional = true);

    if let Some(cpu) = resources.cpu() {
        list.cpu(cpu);
    }
    if let Some(io) = resources.block_io() {
        list.io_weights(io)?;
        list.io_rates(io);
    }
    if let (Version::V1, Some(network)) = (version, resources.network()) {
        list.set("net_cls.classid", given(network.class_id()));
        for link in network.priorities().iter().flatten() {
            list.set("net_prio.ifpriomap", Some(format!("{} {}", link.name(), link.priority())));
        }
    }
    let mut unified: Vec<_> = resources.unified().iter().flatten().collect();
    unified.sort();
    for (file, value) in unified {
        ensure!(
            version == Version::V2,
            "invalid configuration: linux.resources.unified needs a host with cgroup v2"
        );
        value.lines().for_each(|line| list.set(file, Some(line)));
    }
    for Limit { file, .. } in &list.limits {
        ensure!(file.contains('.') && !file.contains('/'), "{file:?} is not a cgroup setting");
    }
    Ok(list.limits)
}

/// Engines send zero, or an empty string, for a value that is not set.
fn given<T: Default + PartialEq>(value: Option<T>) -> Option<T> {
    value.filter(|value| *value != T::default())
}

fn or_max(limit: i64) -> String {
    if limit < 0 { "max".to_owned() } else { limit.to_string() }
}

/// The curve through the least, default and greatest values of both scales.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is 1 to 10000")]
fn weight_of(shares: u64) -> u64 {
    let power = (shares.clamp(2, 1 << 18) as f64).log2();
    10f64.powf((power - 1.0) * (power + 126.0) / 612.0).ceil() as u64
}

/// Collects the [`Limit`]s for a spec's resources, for cgroup v1 or v2.
struct LimitList<'a> {
    version: Version,
    current: &'a dyn Fn(&str) -> Option<String>,
    limits: Vec<Limit>,
}

impl LimitList<'_> {
    fn set(&mut self, file: &str, value: Option<impl ToString>) {
        self.limits.extend(value.map(|value| Limit {
            file: file.to_owned(),
            value: value.to_string(),
            optional: false,
        }));
    }

    fn pick<T>(&self, v1: T, v2: T) -> T {
        if self.version == Version::V1 { v1 } else { v2 }
    }

    fn word(&self, file: &str, index: usize) -> Option<String> {
        Some((self.current)(file)?.split_whitespace().nth(index)?.to_owned())
    }

    fn memory(&mut self, memory: &LinuxMemory) -> Result<()> {
        let (limit, reservation) = (given(memory.limit()), given(memory.reservation()));
        // The spec's `swap` counts memory too. Lifting the memory limit lifts it as well.
        let total = given(memory.swap()).or(limit.filter(|&limit| limit < 0));
        if self.version == Version::V1 {
            self.set("memory.limit_in_bytes", limit);
            self.set("memory.memsw.limit_in_bytes", total);
            self.set("memory.soft_limit_in_bytes", reservation);
            self.set("memory.swappiness", memory.swappiness().filter(|&value| value <= 100));
            return Ok(());
        }
        let swap = match (total, limit.or_else(|| self.word("memory.max", 0)?.parse().ok())) {
            (Some(total @ 1..), Some(limit @ 1..)) => {
                ensure!(total >= limit, "the limit on memory and swap is below that on memory");
                Some(total - limit)
            }
            (total, _) => total,
        };
        self.set("memory.max", limit.map(or_max));
        self.set("memory.swap.max", swap.map(or_max));
        self.set("memory.low", reservation.map(or_max));
        Ok(())
    }

    fn cpu(&mut self, cpu: &LinuxCpu) {
        self.set("cpu.idle", cpu.idle());
        let shares = given(cpu.shares());
        self.set(self.pick("cpu.shares", "cpu.weight"), self.pick(shares, shares.map(weight_of)));

        let (quota, period) = (given(cpu.quota()), given(cpu.period()));
        if quota.is_some() || period.is_some() {
            let old_quota = || self.word(self.pick("cpu.cfs_quota_us", "cpu.max"), 0)?.parse().ok();
            let quota = quota.or_else(old_quota).unwrap_or(-1);
            let (file, index) = self.pick(("cpu.cfs_period_us", 0), ("cpu.max", 1));
            let period = period.map(|period| period.to_string()).or_else(|| self.word(file, index));
            let period = period.as_deref().unwrap_or(DEFAULT_PERIOD);
            if self.version == Version::V1 {
                self.set("cpu.cfs_period_us", Some(period));
                self.set("cpu.cfs_quota_us", Some(quota));
            } else {
                self.set("cpu.max", Some(format!("{} {period}", or_max(quota))));
            }
        }
        self.set(self.pick("cpu.cfs_burst_us", "cpu.max.burst"), cpu.burst());
        self.set("cpu.rt_period_us", given(cpu.realtime_period()));
        self.set("cpu.rt_runtime_us", given(cpu.realtime_runtime()));
        self.set("cpuset.cpus", given(cpu.cpus().as_deref()));
        self.set("cpuset.mems", given(cpu.mems().as_deref()));
    }

    fn io_weights(&mut self, io: &LinuxBlockIo) -> Result<()> {
        let has = |file| (self.current)(file).is_some();
        let (file, device_file) = match self.version {
            Version::V1 if has("blkio.weight") => ("blkio.weight", "blkio.weight_device"),
            Version::V1 => ("blkio.bfq.weight", "blkio.bfq.weight_device"),
            Version::V2 if has("io.bfq.weight") => ("io.bfq.weight", "io.bfq.weight"),
            Version::V2 => ("io.weight", "io.weight"),
        };
        let scaled = |weight: Option<u16>| {
            let Some(weight) = given(weight).map(u32::from) else { return Ok(None) };
            ensure!((10..=1000).contains(&weight), "the I/O weight {weight} is not 10 to 1000");
            Ok(Some(if file == "io.weight" { 1 + (weight - 10) * 9999 / 990 } else { weight }))
        };
        self.set(file, scaled(io.weight())?);
        self.set("blkio.leaf_weight", given(io.leaf_weight()));
        for device in io.weight_device().iter().flatten() {
            let line = |weight: u32| format!("{}:{} {weight}", device.major(), device.minor());
            self.set(device_file, scaled(device.weight())?.map(line));
            let leaf_weight = given(device.leaf_weight()).map(u32::from);
            self.set("blkio.leaf_weight_device", leaf_weight.map(line));
        }
        Ok(())
    }

    fn io_rates(&mut self, io: &LinuxBlockIo) {
        for (devices, name, key) in [
            (io.throttle_read_bps_device(), "read_bps", "rbps"),
            (io.throttle_write_bps_device(), "write_bps", "wbps"),
            (io.throttle_read_iops_device(), "read_iops", "riops"),
            (io.throttle_write_iops_device(), "write_iops", "wiops"),
        ] {
            for device in devices.iter().flatten() {
                let (number, rate) =
                    (format!("{}:{}", device.major(), device.minor()), device.rate());
                let (file, value) = match (self.version, rate) {
                    (Version::V1, _) => (format!("blkio.throttle.{name}_device"), rate.to_string()),
                    (Version::V2, 0) => ("io.max".to_owned(), format!("{key}=max")),
                    (Version::V2, _) => ("io.max".to_owned(), format!("{key}={rate}")),
                };
                self.set(&file, Some(format!("{number} {value}")));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn lines(version: Version, current: &[(&str, &str)], resources: Value) -> Result<Vec<String>> {
        let current = |file: &str| Some(current.iter().find(|pair| pair.0 == file)?.1.to_owned());
        let limits = translate(&serde_json::from_value(resources)?, version, &current)?;
        Ok(limits.iter().map(|limit| format!("{}={}", limit.file, limit.value)).collect())
    }

    #[test]
    fn each_version_gets_its_own_files() {
        let resources = json!({
            "memory": {"limit": 100, "swap": 150},
            "pids": {"limit": -1},
            "cpu": {"shares": 1024, "quota": 50000, "cpus": "0-1", "mems": ""},
            "blockIO": {
                "weight": 1000,
                "throttleWriteIOPSDevice": [{"major": 8, "minor": 0, "rate": 7}],
            },
        });
        assert_eq!(
            lines(Version::V1, &[], resources.clone()).unwrap().join(", "),
            "memory.limit_in_bytes=100, memory.memsw.limit_in_bytes=150, pids.max=max, \
             cpu.shares=1024, cpu.cfs_period_us=100000, cpu.cfs_quota_us=50000, cpuset.cpus=0-1, \
             blkio.bfq.weight=1000, blkio.throttle.write_iops_device=8:0 7"
        );
        assert_eq!(
            lines(Version::V2, &[], resources).unwrap().join(", "),
            "memory.max=100, memory.swap.max=50, pids.max=max, cpu.weight=100, \
             cpu.max=50000 100000, cpuset.cpus=0-1, io.weight=10000, io.max=8:0 wiops=7"
        );
    }

    #[test]
    fn what_is_absent_or_zero_keeps_its_value() {
        let update = |cpu| lines(Version::V2, &[("cpu.max", "3000 7000\n")], json!({"cpu": cpu}));
        assert_eq!(update(json!({"period": 9000, "quota": 0})).unwrap(), ["cpu.max=3000 9000"]);
        assert_eq!(update(json!({"quota": -1})).unwrap(), ["cpu.max=max 7000"]);
        assert!(update(json!({"shares": 0, "cpus": ""})).unwrap().is_empty());
    }

    #[test]
    fn shares_span_the_weights() {
        assert_eq!([0, 2, 1024, 1 << 18, u64::MAX].map(weight_of), [1, 1, 100, 10000, 10000]);
    }

    #[test]
    fn unified_names_a_file_of_a_v2_cgroup() {
        let unified = |version, file: &str| lines(version, &[], json!({"unified": {file: "a\nb"}}));
        assert_eq!(unified(Version::V2, "io.max").unwrap(), ["io.max=a", "io.max=b"]);
        assert!(unified(Version::V2, "../io.max").is_err());
        assert!(unified(Version::V1, "io.max").is_err());
    }
}
