//! Reads the spec's JSON as leniently as runc does.

use oci_spec::runtime::Capability;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Parses a whole `config.json`, or a process on its own.
pub fn json<T: DeserializeOwned>(bytes: &[u8]) -> serde_json::Result<T> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(bytes).or_else(|first_error| {
        let original: Value = serde_json::from_slice(bytes)?;
        let mut repaired = original.clone();
        repair_process(if original.get("process").is_some() {
            &mut repaired["process"]
        } else {
            &mut repaired
        });
        // The first error is the better one, since it names a line.
        if repaired == original { Err(first_error) } else { T::deserialize(repaired) }
    })
}

/// Rewrites what is valid, or tolerated by runc, but fails in oci-spec.
fn repair_process(process: &mut Value) {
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
