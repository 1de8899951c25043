//! `config.json` to a plan and a seccomp filter.

use std::path::Path;

use agentvm::host::config::Config;
use agentvm::plan::{self, BackendKind, DeviceNumber, Host, HostSize, Profile, Source};
use agentvm_protocol::spec::{Container, Rlimit};
use serde_json::{Value, json};

use super::Body;
use crate::cell::Cell;
use crate::input::{Step, script, steps};

const DISK: DeviceNumber = DeviceNumber { is_block: true, major: 8, minor: 0 };

struct Laptop;

impl Host for Laptop {
    fn size(&self) -> HostSize {
        HostSize { memory_mib: 16 << 10, swap_mib: 0, online_cpus: 12, cpus: 12 }
    }

    fn rlimits(&self) -> Vec<Rlimit> {
        vec![Rlimit { resource: libc::RLIMIT_NOFILE, soft: 7, hard: 7 }]
    }

    fn inspect(&self, source: &Path) -> Source {
        match source.extension().and_then(|extension| extension.to_str()) {
            Some("shm") => Source::Tmpfs { bytes: 4096 },
            Some("dev") => Source::Device(DISK),
            Some("sock") => Source::Socket,
            _ => Source::Other,
        }
    }

    fn has_device(&self, device: DeviceNumber) -> bool {
        device == DISK
    }
}

pub fn prepare(_: Cell) -> Body {
    let folder = Some("/agentvm".into());
    let config = Config { cache_dir: folder.clone(), data_dir: folder, ..Config::default() };
    let mut settings = config.settings(BackendKind::Kvm).unwrap();
    settings.profile = Some(Profile::default());
    let samples = samples();
    Box::new(move |input| {
        let Ok(spec) = plan::parse::json(&text(&samples, input)) else { return false };
        let Ok(plan) = plan::plan(&spec, Path::new("/bundle"), &settings, &Laptop) else {
            return false;
        };
        assert!((1..=settings.max_vcpus).contains(&plan.shape.vcpus), "{:?}", plan.shape);
        let message = serde_json::to_vec(&plan.guest).unwrap();
        assert_eq!(serde_json::from_slice::<Container>(&message).unwrap(), plan.guest);

        let seccomp = spec.linux().as_ref().and_then(|linux| linux.seccomp().as_ref());
        seccomp.is_none_or(|profile| {
            let cache = tempfile::tempdir().unwrap();
            agentvm::jail::seccomp::compile(profile, cache.path()).is_ok()
        })
    })
}

/// The input itself; or, since few mutations leave JSON whole, a sample with some values changed.
fn text(samples: &[Value], input: &[u8]) -> Vec<u8> {
    let mut steps = steps(input);
    let Some(sample) = samples.get(usize::from(steps.next().unwrap().byte())) else {
        return input.to_vec();
    };
    let mut spec = sample.clone();
    for mut step in steps {
        let mut leaves = leaves(&mut spec);
        let index = step.index(leaves.len());
        change(leaves[index], step);
    }
    serde_json::to_vec(&spec).unwrap()
}

fn leaves(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().flat_map(leaves).collect(),
        Value::Object(fields) => fields.values_mut().flat_map(leaves).collect(),
        leaf => vec![leaf],
    }
}

fn change(leaf: &mut Value, mut step: Step<'_>) {
    *leaf = match (&*leaf, step.byte() % 4) {
        (_, 3) => Value::Null,
        (Value::Bool(was), _) => (!was).into(),
        (Value::Number(_), 0) => step.take::<u64>().into(),
        (Value::Number(_), _) => step.take::<i64>().into(),
        (Value::String(was), 0) => {
            let mut bytes = was.clone().into_bytes();
            step.damage(&mut bytes);
            String::from_utf8_lossy(&bytes).into()
        }
        _ => String::from_utf8_lossy(step.0).into(),
    };
}

/// runc's sample, with as many more fields as can be planned.
fn samples() -> Vec<Value> {
    let bind = |source: &str, destination: &str| {
        let options = ["rbind", "rro", "rprivate"];
        json!({"type": "bind", "source": source, "destination": destination, "options": options})
    };
    let mut mounts = plan::sample(Some((1000, 1000)));
    mounts["mounts"].as_array_mut().unwrap().extend([
        bind("a.shm", "/dev/shm"),
        bind("/a.sock", "run/../a.sock"),
        bind("/a", "/etc/resolv.conf"),
        json!({"type": "tmpfs", "destination": "/tmp", "options": ["tmpcopyup", "size=1k"]}),
    ]);
    mounts["hooks"] = json!({"startContainer": [{"path": "/a", "env": ["A=b"], "timeout": 1}]});
    mounts["linux"]["rootfsPropagation"] = "rslave".into();

    let mut limits = plan::sample(None);
    let (process, linux) = ("process", "linux");
    limits[process]["consoleSize"] = json!({"height": 24, "width": 80});
    limits[process]["user"] = json!({"uid": 1, "gid": 1, "umask": 18, "additionalGids": [5]});
    limits[process]["oomScoreAdj"] = 1.into();
    limits[process]["scheduler"] =
        json!({"policy": "SCHED_BATCH", "nice": 1, "flags": ["SCHED_FLAG_RESET_ON_FORK"]});
    limits[process]["ioPriority"] = json!({"class": "IOPRIO_CLASS_BE", "priority": 4});
    limits[process]["execCPUAffinity"] = json!({"final": "0-1"});
    limits[linux]["namespaces"].as_array_mut().unwrap().push(json!({"type": "time"}));
    limits[linux]["timeOffsets"] = json!({"boottime": {"secs": 1, "nanosecs": 1}});
    limits[linux]["sysctl"] = json!({"net.ipv4.ip_forward": "1", "kernel.shmmax": "9"});
    limits[linux]["personality"] = json!({"domain": "LINUX32"});
    limits[linux]["devices"] =
        json!([{"path": "/dev/fuse", "type": "c", "major": 10, "minor": 229, "fileMode": 438}]);
    limits[linux]["resources"] = json!({
        "memory": {"limit": 1 << 28, "swap": 1 << 29, "reservation": 1 << 20},
        "cpu": {"shares": 2, "quota": 5000, "period": 10_000, "cpus": "0-2,5"},
        "pids": {"limit": 99},
        "unified": {"memory.high": "99999999", "pids.max": "max"},
        "devices": [{"allow": true, "type": "c", "major": 1, "minor": 3, "access": "rw"}],
    });

    let mut seccomp = plan::sample(None);
    let argument = json!({"index": 0, "value": 8, "valueTwo": 8, "op": "SCMP_CMP_MASKED_EQ"});
    seccomp[linux]["seccomp"] = json!({
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": 1,
        "architectures": ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"],
        "syscalls": [
            {"names": ["read", "socket"], "action": "SCMP_ACT_ALLOW"},
            {"names": ["clone"], "action": "SCMP_ACT_ERRNO", "errnoRet": 38, "args": [argument]},
        ],
    });
    vec![mounts, limits, seccomp]
}

pub fn seeds() -> Vec<Vec<u8>> {
    let forms = |(number, sample): (u8, Value)| {
        [script(&[&[&[number]], &[&[0, 0]]]), serde_json::to_vec(&sample).unwrap()]
    };
    (0..).zip(samples()).flat_map(forms).collect()
}
