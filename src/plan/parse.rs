//! Reads the spec's JSON as leniently as runc does.

use oci_spec::runtime::Capability;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// The keys of `linux.resources`. Go matches keys in any case, and a limit must not be lost to that.
const RESOURCE_KEYS: &str = "access allow blockIO burst checkBeforeUpdate classID cpu cpus devices \
    disableOOMKiller hugepageLimits idle leafWeight limit major memory mems minor name network \
    pageSize period pids priorities priority quota rate realtimePeriod realtimeRuntime reservation \
    shares swap swappiness throttleReadBpsDevice throttleReadIOPSDevice throttleWriteBpsDevice \
    throttleWriteIOPSDevice type unified weight weightDevice";

/// Parses a whole `config.json`, or a process or resources on their own.
pub fn json<T: DeserializeOwned>(bytes: &[u8]) -> serde_json::Result<T> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut value: Value = serde_json::from_slice(bytes)?;
    if value.get("args").is_some() {
        repair_process(&mut value);
    } else if ["ociVersion", "process", "linux"].iter().any(|key| value.get(key).is_some()) {
        value.get_mut("process").into_iter().for_each(repair_process);
        value.pointer_mut("/linux/resources").into_iter().for_each(repair_resources);
    } else {
        repair_resources(&mut value);
    }
    // The same error from the text is the better one, since it names a line.
    T::deserialize(value).map_err(|error| {
        let with_line = serde_json::from_slice::<T>(bytes).err();
        with_line.filter(|it| it.to_string().starts_with(&error.to_string())).unwrap_or(error)
    })
}

/// Rewrites what is valid, or tolerated by runc, but fails in oci-spec.
fn repair_process(process: &mut Value) {
    if process.is_object() && process["user"].is_null() {
        process["user"] = json!({});
    }
    let sets = process.get_mut("capabilities").and_then(Value::as_object_mut);
    for names in sets.into_iter().flat_map(|sets| sets.values_mut()).filter_map(Value::as_array_mut)
    {
        names.retain(|name| Capability::deserialize(name).is_ok());
    }
    let flags = process.pointer_mut("/scheduler/flags").and_then(Value::as_array_mut);
    for flag in flags.into_iter().flatten() {
        match flag.as_str() {
            Some("SCHED_FLAG_RESET_ON_FORK") => *flag = "SCHED_RESET_ON_FORK".into(),
            Some("SCHED_FLAG_DL_OVERRUN") => *flag = "SCHED_FLAG_D_L_OVERRUN".into(),
            _ => {}
        }
    }
}

fn repair_resources(resources: &mut Value) {
    correct_case(resources);
    // oci-spec would read a missing limit as 0, which is a limit.
    if let Some(pids) = resources.get_mut("pids").filter(|pids| pids.is_object())
        && pids["limit"].is_null()
    {
        *pids = Value::Null;
    }
}

fn correct_case(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(correct_case),
        Value::Object(fields) => {
            for (key, mut field) in std::mem::take(fields) {
                let known = RESOURCE_KEYS.split(' ').find(|it| it.eq_ignore_ascii_case(&key));
                correct_case(&mut field);
                fields.insert(known.map_or(key, String::from), field);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use oci_spec::runtime::{LinuxResources, Process};

    use super::*;

    #[test]
    fn a_process_with_no_user_is_roots() {
        let process: Process = json(br#"{"args": ["id"], "cwd": "/"}"#).unwrap();
        assert_eq!((process.user().uid(), process.user().gid()), (0, 0));
    }

    #[test]
    fn a_limit_is_read_in_any_case_and_a_missing_one_is_not_zero() {
        let resources: LinuxResources = json(br#"{"CPU": {"Cpus": "1"}, "pids": {}}"#).unwrap();
        assert_eq!(resources.cpu().as_ref().unwrap().cpus().as_deref(), Some("1"));
        assert_eq!(*resources.pids(), None);
    }

    #[test]
    fn an_error_names_its_line() {
        let error = json::<Process>(b"{\"args\": [],\n\"cwd\": 7}").unwrap_err();
        assert_eq!(error.line(), 2);
    }
}
