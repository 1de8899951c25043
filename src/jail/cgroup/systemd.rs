//! Starts, updates and stops the transient scope that holds a sandbox under the systemd driver.

use std::collections::BTreeMap;
use std::env;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, geteuid};
use serde::{Deserialize, Serialize};

use super::bus::{Bus, MethodError, Value};
use super::limits::Limit;
use super::unit_properties;

const MANAGER: &str = "org.freedesktop.systemd1.Manager";
const UNLIMITED: u64 = u64::MAX;

/// The systemd scope unit of one sandbox.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Scope {
    unit: String,
    slice: String,
    /// Stored, since later commands get less of the environment. `None` for the system's manager.
    user_runtime_dir: Option<PathBuf>,
    /// The text of each property that the spec's annotations set, by its name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    annotated: BTreeMap<String, String>,
}

impl Scope {
    /// Parses `slice:prefix:name`. Also returns the cgroup that systemd will make for it.
    pub fn locate(cgroups_path: Option<&Path>, id: &str) -> Result<(Self, PathBuf)> {
        let text = cgroups_path.map_or(format!(":agentvm:{id}"), |path| path.display().to_string());
        let scope = Self::parse(&text, user_runtime_dir())?;
        let mut path = PathBuf::from("/");
        if scope.user_runtime_dir.is_some() {
            let property = [Value::text(MANAGER), Value::text("ControlGroup")];
            let reply = scope.connect()?.call("org.freedesktop.DBus.Properties", "Get", &property);
            path.push(reply?.body().text_variant()?);
        }
        path.extend([slice_path(&scope.slice)?, scope.unit.clone().into()]);
        Ok((scope, path))
    }

    fn parse(text: &str, user_runtime_dir: Option<PathBuf>) -> Result<Self> {
        let [slice, prefix, name] = text.split(':').collect::<Vec<_>>()[..] else {
            bail!("with systemd, cgroupsPath must have the form slice:prefix:name, not {text:?}");
        };
        ensure!(!text.contains('/'), "with systemd, cgroupsPath {text:?} cannot have a slash");
        let slice = match slice {
            "" if user_runtime_dir.is_some() => "user.slice",
            "" => "system.slice",
            slice => slice,
        };
        let unit = format!("{prefix}-{name}.scope");
        Ok(Self { unit, slice: slice.into(), user_runtime_dir, annotated: BTreeMap::new() })
    }

    /// Refuses, before anything is made, what [`Self::start`] could not pass on.
    pub fn annotate(&mut self, annotations: &BTreeMap<String, String>) -> Result<()> {
        self.annotated = unit_properties::select(annotations);
        self.annotated_properties().map(drop)
    }

    fn annotated_properties(&self) -> Result<Vec<Value>> {
        let parsed = self.annotated.iter().map(|(name, text)| unit_properties::parse(name, text));
        parsed.map(|parsed| parsed.map(|(name, value)| property(name, value))).collect()
    }

    /// Returns when `process` is in the new scope.
    pub fn start(&self, process: Pid, limits: &[Limit]) -> Result<()> {
        let mut all = vec![
            property("Description", Value::text(&format!("agentvm sandbox {}", self.unit))),
            property("Slice", Value::text(&self.slice)),
            property("PIDs", pid_list(process)),
            property("Delegate", Value::Bool(true)),
            property("DefaultDependencies", Value::Bool(false)),
            // Otherwise a scope that saw an OOM kill stays, as failed, and blocks its name.
            property("CollectMode", Value::text("inactive-or-failed")),
        ];
        let accounted = ["CPUAccounting", "IOAccounting", "MemoryAccounting", "TasksAccounting"];
        all.extend(accounted.map(|name| property(name, Value::Bool(true))));
        all.extend(properties(limits));
        // Of two values for a property, systemd keeps the later.
        all.extend(self.annotated_properties()?);
        let rest = [Value::Array("(sv)", all), Value::Array("(sa(sv))", Vec::new())];
        self.run_job("StartTransientUnit", rest).with_context(|| format!("start {}", self.unit))
    }

    /// Tells systemd of new limits, or its next reload would put the old ones back.
    pub fn update(&self, limits: &[Limit]) -> Result<()> {
        let until_reboot = Value::Bool(true);
        self.call("SetUnitProperties", [until_reboot, Value::Array("(sv)", properties(limits))])
    }

    pub fn attach(&self, process: Pid) -> Result<()> {
        self.call("AttachProcessesToUnit", [Value::text("/"), pid_list(process)])
    }

    pub fn stop(&self) -> Result<()> {
        let gone = |error: &anyhow::Error| {
            error
                .downcast_ref::<MethodError>()
                .is_some_and(|error| error.name.ends_with(".NoSuchUnit"))
        };
        match self.run_job("StopUnit", []) {
            Err(error) if gone(&error) => Ok(()),
            stopped => stopped.with_context(|| format!("stop {}", self.unit)),
        }
    }

    fn call(&self, method: &str, [second, third]: [Value; 2]) -> Result<()> {
        let reply =
            self.connect()?.call(MANAGER, method, &[Value::text(&self.unit), second, third]);
        reply.map(drop).with_context(|| format!("change {}", self.unit))
    }

    fn run_job(&self, method: &str, rest: impl IntoIterator<Item = Value>) -> Result<()> {
        let first = [Value::text(&self.unit), Value::text("replace")];
        let mut bus = self.connect()?;
        bus.watch(MANAGER, "JobRemoved")?;
        let reply =
            bus.call(MANAGER, method, &first.into_iter().chain(rest).collect::<Vec<_>>())?;
        let job = reply.body().text()?;
        loop {
            let signal = bus.signal("JobRemoved")?;
            let mut body = signal.body();
            let (_id, ended, _unit, result) =
                (body.u32()?, body.text()?, body.text()?, body.text()?);
            if ended == job {
                ensure!(result == "done", "systemd's job ended as {result:?}; see its journal");
                return Ok(());
            }
        }
    }

    fn connect(&self) -> Result<Bus> {
        let (bus, direct) = match &self.user_runtime_dir {
            Some(folder) => (folder.join("bus"), folder.join("systemd/private")),
            None => ("/run/dbus/system_bus_socket".into(), "/run/systemd/private".into()),
        };
        // The cause is left out: engines would take its words to be about the container's program.
        Bus::through_broker(&bus).or_else(|_| Bus::direct(&direct)).ok().with_context(|| {
            format!(
                "systemd does not answer at {}; use the engine's cgroupfs driver",
                bus.display()
            )
        })
    }
}

/// `None` if the system's manager is ours to use, as it is for root, even in a system container.
fn user_runtime_dir() -> Option<PathBuf> {
    let owner = fs::metadata("/run/systemd").map_or(0, |folder| folder.uid());
    let usual = || format!("/run/user/{}", crate::jail::caller::outer_uid()).into();
    let named = env::var_os("XDG_RUNTIME_DIR").filter(|folder| !folder.is_empty());
    (owner != geteuid().as_raw()).then(|| named.map_or_else(usual, PathBuf::from))
}

/// `a-b.slice` lies in `a.slice`, and `-.slice` is the root.
fn slice_path(slice: &str) -> Result<PathBuf> {
    let valid = |name: &&str| *name == "-" || !name.split('-').any(str::is_empty);
    let name = slice.strip_suffix(".slice").filter(valid);
    let name = name.with_context(|| format!("{slice:?} in cgroupsPath is not a slice's name"))?;
    let ends = name.match_indices('-').map(|(index, _)| index).chain([name.len()]);
    Ok(ends.filter(|_| name != "-").map(|end| format!("{}.slice", &name[..end])).collect())
}

fn property(name: &str, value: Value) -> Value {
    Value::Struct(vec![Value::text(name), Value::Variant(Box::new(value))])
}

fn pid_list(process: Pid) -> Value {
    Value::Array("u", vec![Value::U32(process.as_raw_nonzero().get().unsigned_abs())])
}

/// The unit's properties for the files that systemd also writes.
fn properties(limits: &[Limit]) -> Vec<Value> {
    let number = |text: &str| match text.trim() {
        "max" | "-1" => Some(UNLIMITED),
        digits => digits.parse().ok(),
    };
    let last = |file| Some(limits.iter().rfind(|limit| limit.file == file)?.value.as_str());
    let mut all = Vec::new();
    for (file, name) in [
        ("cpu.shares", "CPUShares"),
        ("cpu.weight", "CPUWeight"),
        ("io.weight", "IOWeight"),
        ("memory.limit_in_bytes", "MemoryLimit"),
        ("memory.min", "MemoryMin"),
        ("memory.low", "MemoryLow"),
        ("memory.high", "MemoryHigh"),
        ("memory.max", "MemoryMax"),
        ("memory.swap.max", "MemorySwapMax"),
        ("pids.max", "TasksMax"),
    ] {
        all.extend(last(file).and_then(number).map(|value| property(name, Value::U64(value))));
    }
    for (file, name) in [("cpuset.cpus", "AllowedCPUs"), ("cpuset.mems", "AllowedMemoryNodes")] {
        all.extend(last(file).and_then(bit_mask).map(|mask| property(name, mask)));
    }
    let v1 = last("cpu.cfs_quota_us").zip(last("cpu.cfs_period_us"));
    if let Some((quota, period)) = v1.or_else(|| last("cpu.max")?.split_once(' '))
        && let (Some(quota), Some(period @ 1..)) = (number(quota), number(period))
    {
        // systemd keeps whole percents of a CPU, so round up to one.
        let per_second =
            quota.checked_mul(100).and_then(|q| q.div_ceil(period).checked_mul(10_000));
        all.push(property("CPUQuotaPerSecUSec", Value::U64(per_second.unwrap_or(UNLIMITED))));
        all.push(property("CPUQuotaPeriodUSec", Value::U64(period)));
    }
    all
}

fn bit_mask(list: &str) -> Option<Value> {
    let members = super::stats::parse_list(list)?;
    let mut mask = vec![0; members.iter().max()? / 8 + 1];
    members.iter().for_each(|member| mask[member / 8] |= 1 << (member % 8));
    Some(Value::Array("y", mask.into_iter().map(Value::Byte).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_lies_in_those_that_begin_its_name() {
        assert_eq!(slice_path("a-b-c.slice").unwrap(), Path::new("a.slice/a-b.slice/a-b-c.slice"));
        assert_eq!(slice_path("-.slice").unwrap(), Path::new(""));
        for bad in ["a", ".slice", "a--b.slice", "-a.slice"] {
            assert!(slice_path(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn the_path_names_a_unit_and_its_slice() {
        let scope = Scope::parse(":docker:abc", None).unwrap();
        assert_eq!((&*scope.slice, &*scope.unit), ("system.slice", "docker-abc.scope"));
        assert_eq!(Scope::parse(":a:b", Some("/run/user/1".into())).unwrap().slice, "user.slice");
        assert!(Scope::parse("/docker/abc", None).is_err());
        assert!(Scope::parse("a.slice:../x:y", None).is_err());
    }

    #[test]
    fn limits_become_properties() {
        let limits = [("pids.max", "max"), ("cpuset.cpus", "0,8-9"), ("cpu.max", "12345 100000")]
            .map(|(file, value)| Limit { file: file.into(), value: value.into(), optional: false });
        let expected = [
            property("TasksMax", Value::U64(UNLIMITED)),
            property("AllowedCPUs", Value::Array("y", vec![Value::Byte(1), Value::Byte(3)])),
            property("CPUQuotaPerSecUSec", Value::U64(130_000)),
            property("CPUQuotaPeriodUSec", Value::U64(100_000)),
        ];
        assert_eq!(properties(&limits), expected);
    }
}
