//! Tests that seccomp profiles compile to filters with runc's meaning.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::bpf::{FAIL_WITH_ENOSYS, Outcome};
use super::*;

const KILL: u32 = 0;
const ALLOW: u32 = 0x7fff_0000;
const ERRNO: u32 = 0x0005_0000;

fn seccomp_profile(json: Value) -> LinuxSeccomp {
    serde_json::from_value(json).unwrap()
}

fn compiled(seccomp_profile: &LinuxSeccomp) -> Result<Vec<Instruction>> {
    let filter = compile(seccomp_profile, tempfile::tempdir()?.path())?;
    Ok(filter.program.iter().map(|word| Instruction::from_bytes(&word.to_le_bytes())).collect())
}

fn verdict(program: &[Instruction], audit: u32, number: u32, [first, second]: [u32; 2]) -> u32 {
    match bpf::run(program, &[number, audit, 0, 0, first, 0, second, 0]).unwrap() {
        Outcome::Verdict(verdict) => verdict,
        undecided => panic!("{undecided:?}"),
    }
}

fn native(program: &[Instruction], call: libc::c_long, arguments: [u32; 2]) -> u32 {
    verdict(program, AUDIT_ARCH, call.try_into().unwrap(), arguments)
}

/// The names of the first calls, in order.
fn named_calls() -> impl Iterator<Item = String> {
    (0..330).filter_map(|number| ScmpSyscall::from_raw_syscall(number).get_name().ok())
}

#[test]
fn rules_mean_what_they_mean_to_runc() {
    let equal = |index, value| json!({"index": index, "value": value, "op": "SCMP_CMP_EQ"});
    let program = compiled(&seccomp_profile(json!({
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": 13,
        "syscalls": [
            {"names": ["read", "not_a_call"], "action": "SCMP_ACT_ALLOW"},
            {"names": ["write"], "action": "SCMP_ACT_ERRNO"},
            {"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": 13},
            {"names": ["dup"], "action": "SCMP_ACT_ALLOW", "args": [equal(0, 1), equal(0, 2)]},
            {"names": ["dup3"], "action": "SCMP_ACT_ALLOW", "args": [equal(0, 1), equal(1, 2)]},
            {"names": ["kill"], "action": "SCMP_ACT_ALLOW",
             "args": [{"index": 0, "value": 6, "valueTwo": 2, "op": "SCMP_CMP_MASKED_EQ"}]},
        ],
    })))
    .unwrap();
    for (call, arguments, expected) in [
        (libc::SYS_read, [0, 0], ALLOW),
        (libc::SYS_write, [0, 0], ERRNO | 1),
        (libc::SYS_close, [0, 0], ERRNO | 13),
        (libc::SYS_dup, [2, 0], ALLOW),
        (libc::SYS_dup, [3, 0], ERRNO | 13),
        (libc::SYS_dup3, [1, 2], ALLOW),
        (libc::SYS_dup3, [1, 1], ERRNO | 13),
        (libc::SYS_kill, [3, 0], ALLOW),
        (libc::SYS_kill, [6, 0], ERRNO | 13),
        (libc::SYS_clone3, [0, 0], ERRNO | 13),
        (libc::SYS_clone3 + 1, [0, 0], FAIL_WITH_ENOSYS),
        (END_OF_CALLS.into(), [0, 0], ALIAS.map_or(FAIL_WITH_ENOSYS, |_| KILL)),
    ] {
        assert_eq!(native(&program, call, arguments), expected, "call {call}{arguments:?}");
    }
    assert_eq!(verdict(&program, COMPAT.2, 3, [0, 0]), KILL);
}

#[test]
fn a_permissive_seccomp_profile_allows_newer_calls() {
    let program = compiled(&seccomp_profile(json!({
        "defaultAction": "SCMP_ACT_ALLOW",
        "architectures": ["SCMP_ARCH_X86", "SCMP_ARCH_X32", "SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"],
        "syscalls": [{"names": ["read"], "action": "SCMP_ACT_ERRNO"}],
    })))
    .unwrap();
    assert_eq!(native(&program, libc::SYS_clone3, [0, 0]), ALLOW);
    assert_eq!(native(&program, END_OF_CALLS.into(), [0, 0]), FAIL_WITH_ENOSYS);
    assert_eq!(verdict(&program, COMPAT.2, 3, [0, 0]), ERRNO | 1);
}

#[test]
fn notify_is_refused_by_name() {
    let rules = json!([{"names": ["mount"], "action": "SCMP_ACT_NOTIFY"}]);
    let seccomp_profile =
        seccomp_profile(json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules}));
    assert!(format!("{:#}", compiled(&seccomp_profile).unwrap_err()).contains("SCMP_ACT_NOTIFY"));
}

#[test]
fn flags_default_as_in_runc() {
    let of =
        |list| flags(&seccomp_profile(json!({"defaultAction": "SCMP_ACT_ALLOW", "flags": list})));
    assert_eq!(of(Value::Null), FLAG_SPEC_ALLOW);
    assert_eq!(of(json!([])), 0);
    assert_eq!(of(json!(["SECCOMP_FILTER_FLAG_LOG", "SECCOMP_FILTER_FLAG_TSYNC"])), FLAG_LOG);
}

#[test]
fn neighbouring_calls_share_instructions() {
    let names: Vec<_> = named_calls().take(300).collect();
    let rules = json!([{"names": names, "action": "SCMP_ACT_ALLOW"}]);
    let seccomp_profile =
        seccomp_profile(json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": rules}));
    assert!(compiled(&seccomp_profile).unwrap().len() < 16);
}

fn any_rule() -> impl Strategy<Value = Value> {
    let condition = (0..2, 0..4, 0..4, "SCMP_CMP_(NE|LT|LE|EQ|GE|GT|MASKED_EQ)").prop_map(
        |(at, value, two, op)| json!({"index": at, "value": value, "valueTwo": two, "op": op}),
    );
    let conditions = prop::option::weighted(0.2, condition).prop_map(Vec::from_iter);
    ("SCMP_ACT_(ALLOW|ERRNO|KILL|LOG)", conditions)
        .prop_map(|(action, conditions)| json!({"action": action, "args": conditions}))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 12,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn condensing_changes_no_verdict(rules in prop::collection::vec(any_rule(), 1..330)) {
        let named = rules.into_iter().zip(named_calls()).map(|(mut rule, name)| {
            rule["names"] = json!([name]);
            rule
        });
        let seccomp_profile = seccomp_profile(json!({
            "defaultAction": "SCMP_ACT_ALLOW",
            "architectures": [COMPAT.0],
            "syscalls": named.collect::<Vec<_>>(),
        }));
        let original = expand(&seccomp_profile).unwrap();
        let condensed = compiled(&seccomp_profile).unwrap();
        for audit in [AUDIT_ARCH, COMPAT.2, 7] {
            for number in (0..400).chain([u32::MAX]) {
                for arguments in [[0, 3], [1, 2], [2, 1], [3, 0]] {
                    prop_assert_eq!(
                        verdict(&condensed, audit, number, arguments),
                        verdict(&original, audit, number, arguments)
                    );
                }
            }
        }
    }
}
