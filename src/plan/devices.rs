//! Compiles the spec's device rules into the eBPF program of the workload's cgroup.
//!
//! For each kind of access, the last rule that covers a device decides. As in runc, everything is
//! denied at first, a rule of type `a` replaces all before it, and the default devices come last.

use anyhow::{Context, Result, bail, ensure};
use oci_spec::runtime::{LinuxDeviceCgroup, LinuxDeviceType};

// The values of `struct bpf_cgroup_dev_ctx`.
const BLOCK: u32 = 1;
const CHARACTER: u32 = 2;
const MKNOD: u32 = 1;
const READ: u32 = 2;
const WRITE: u32 = 4;
const EVERY_ACCESS: u32 = MKNOD | READ | WRITE;

/// Keeps every jump within its 16 bits.
const MAX_RULES: usize = 4096;

/// One of the spec's rules that allow or deny access to devices.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Rule {
    allow: bool,
    kind: u32,
    major: Option<u32>,
    minor: Option<u32>,
    access: u32,
}

const fn usable(major: u32, minor: Option<u32>) -> Rule {
    Rule { allow: true, kind: CHARACTER, major: Some(major), minor, access: EVERY_ACCESS }
}

const DEFAULTS: [Rule; 11] = [
    Rule { allow: true, kind: BLOCK, major: None, minor: None, access: MKNOD },
    Rule { allow: true, kind: CHARACTER, major: None, minor: None, access: MKNOD },
    usable(10, Some(200)), // tun
    usable(136, None),     // pseudo-terminals
    usable(5, Some(2)),    // ptmx
    usable(5, Some(0)),    // tty
    usable(1, Some(9)),    // urandom
    usable(1, Some(8)),    // random
    usable(1, Some(7)),    // full
    usable(1, Some(5)),    // zero
    usable(1, Some(3)),    // null
];

/// The instructions of a `BPF_PROG_TYPE_CGROUP_DEVICE` program, each a little-endian `bpf_insn`.
pub fn program(spec: &[LinuxDeviceCgroup]) -> Result<Vec<u64>> {
    ensure!(spec.len() <= MAX_RULES, "linux.resources.devices has more than {MAX_RULES} rules");
    let mut allow_the_rest = false;
    let mut rules = Vec::new();
    for (index, entry) in spec.iter().enumerate() {
        match parse(entry).with_context(|| format!("linux.resources.devices[{index}]"))? {
            Some(rule) => rules.push(rule),
            None => (allow_the_rest, rules) = (entry.allow(), Vec::new()),
        }
    }
    // Engines repeat the defaults, and the guest's verifier takes time over each instruction.
    rules.retain(|rule| !DEFAULTS.contains(rule));
    rules.extend(DEFAULTS);
    let first_exception = rules.iter().position(|rule| rule.allow != allow_the_rest);
    assemble(&rules[first_exception.unwrap_or(rules.len())..], allow_the_rest)
}

/// `None` for a rule about all devices.
fn parse(entry: &LinuxDeviceCgroup) -> Result<Option<Rule>> {
    let letters = entry.access().as_deref().unwrap_or_default();
    // runc passes over other letters.
    let known = [('m', MKNOD), ('r', READ), ('w', WRITE)];
    let access = known.iter().filter(|it| letters.contains(it.0)).fold(0, |all, it| all | it.1);
    ensure!(access != 0, "access {letters:?} has none of r, w and m");
    let kind = match entry.typ().unwrap_or_default() {
        LinuxDeviceType::A => return Ok(None),
        LinuxDeviceType::B => BLOCK,
        LinuxDeviceType::C | LinuxDeviceType::U => CHARACTER,
        LinuxDeviceType::P => bail!("type must be a, b or c"),
    };
    let number = |number: Option<i64>| match number {
        None | Some(-1) => Ok(None),
        Some(number @ 0..=0x7fff_ffff) => Ok(Some(u32::try_from(number)?)),
        Some(number) => bail!("{number} is not a device number"),
    };
    let (major, minor) = (number(entry.major())?, number(entry.minor())?);
    Ok(Some(Rule { allow: entry.allow(), kind, major, minor, access }))
}

mod op {
    pub const LOAD_WORD: u8 = 0x61;
    pub const LOAD_HALF: u8 = 0x69;
    pub const AND: u8 = 0x57;
    pub const SET: u8 = 0xb7;
    pub const IF_EQUAL: u8 = 0x15;
    pub const IF_ANY_BIT: u8 = 0x45;
    pub const IF_DIFFERENT: u8 = 0x55;
    pub const EXIT: u8 = 0x95;
}

mod register {
    pub const VERDICT: u8 = 0;
    pub const CONTEXT: u8 = 1;
    pub const KIND: u8 = 2;
    /// The kinds of access that were asked for and that no rule has granted yet.
    pub const WANTED: u8 = 3;
    pub const MAJOR: u8 = 4;
    pub const MINOR: u8 = 5;
}

fn instruction(op: u8, registers: u8, offset: usize, value: u32) -> Result<u64> {
    let offset = u64::from(u16::try_from(offset)?);
    Ok(u64::from(op) | u64::from(registers) << 8 | offset << 16 | u64::from(value) << 32)
}

/// Builds the program from its end, so that every jump's target is known.
fn assemble(rules: &[Rule], allow_the_rest: bool) -> Result<Vec<u64>> {
    use register::{CONTEXT, KIND, MAJOR, MINOR, VERDICT, WANTED};

    let mut code = Vec::new();
    let verdict = |code: &mut Vec<u64>, allow: bool| -> Result<usize> {
        code.push(instruction(op::EXIT, 0, 0, 0)?);
        code.push(instruction(op::SET, VERDICT, 0, allow.into())?);
        Ok(code.len())
    };
    // The verifier refuses code that nothing leads to.
    let exception = if rules.is_empty() { 0 } else { verdict(&mut code, !allow_the_rest)? };
    let the_rest = verdict(&mut code, allow_the_rest)?;

    for rule in rules {
        let earlier_rules = code.len();
        let to_verdict = |code: &Vec<u64>| {
            code.len() - if rule.allow == allow_the_rest { the_rest } else { exception }
        };
        if rule.allow {
            code.push(instruction(op::IF_EQUAL, WANTED, to_verdict(&code), 0)?);
            code.push(instruction(op::AND, WANTED, 0, EVERY_ACCESS & !rule.access)?);
        } else {
            code.push(instruction(op::IF_ANY_BIT, WANTED, to_verdict(&code), rule.access)?);
        }
        for (register, value) in [(KIND, Some(rule.kind)), (MAJOR, rule.major), (MINOR, rule.minor)]
        {
            if let Some(value) = value {
                let skip = code.len() - earlier_rules;
                code.push(instruction(op::IF_DIFFERENT, register, skip, value)?);
            }
        }
    }
    for (op, register, offset) in [
        (op::LOAD_WORD, MINOR, 8),
        (op::LOAD_WORD, MAJOR, 4),
        (op::LOAD_HALF, WANTED, 2),
        (op::LOAD_HALF, KIND, 0),
    ] {
        code.push(instruction(op, CONTEXT << 4 | register, offset, 0)?);
    }
    code.reverse();
    Ok(code)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn run(program: &[u64], kind: u32, major: u32, minor: u32, access: u32) -> bool {
        let context = [access << 16 | kind, major, minor];
        let mut registers = [0; 6];
        let mut next = 0;
        loop {
            let [op, both, low, high, value @ ..] = program[next].to_le_bytes();
            let offset = usize::from(u16::from_le_bytes([low, high]));
            let value = u32::from_le_bytes(value);
            let register = &mut registers[usize::from(both & 15)];
            next += 1;
            match op {
                op::LOAD_WORD => *register = context[offset / 4],
                op::LOAD_HALF => *register = context[offset / 4] >> (offset % 4 * 8) & 0xffff,
                op::AND => *register &= value,
                op::SET => *register = value,
                op::IF_EQUAL => next += offset * usize::from(*register == value),
                op::IF_DIFFERENT => next += offset * usize::from(*register != value),
                op::IF_ANY_BIT => next += offset * usize::from(*register & value != 0),
                op::EXIT => return registers[0] == 1,
                _ => panic!("unknown instruction {op:#x}"),
            }
        }
    }

    fn model(spec: &[LinuxDeviceCgroup], kind: u32, major: u32, minor: u32, access: u32) -> bool {
        let mut granted = 0;
        let everything = |entry: &LinuxDeviceCgroup| Rule {
            allow: entry.allow(),
            kind,
            major: None,
            minor: None,
            access: EVERY_ACCESS,
        };
        let rules = spec.iter().map(|entry| parse(entry).unwrap().unwrap_or(everything(entry)));
        for rule in rules.chain(DEFAULTS) {
            let device = (rule.kind, rule.major.unwrap_or(major), rule.minor.unwrap_or(minor));
            if device == (kind, major, minor) {
                granted = if rule.allow { granted | rule.access } else { granted & !rule.access };
            }
        }
        access & !granted == 0
    }

    fn rules(json: serde_json::Value) -> Vec<LinuxDeviceCgroup> {
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn by_default_any_node_can_be_made_and_few_opened() {
        let program = program(&rules(json!([{"allow": false, "access": "rwm"}]))).unwrap();
        assert!(run(&program, CHARACTER, 1, 3, READ | WRITE));
        assert!(run(&program, CHARACTER, 136, 77, WRITE));
        assert!(run(&program, BLOCK, 8, 0, MKNOD));
        assert!(!run(&program, BLOCK, 1, 3, READ));
        assert!(!run(&program, CHARACTER, 1, 1, READ));
    }

    #[test]
    fn a_bad_rule_is_named() {
        for (rule, reason) in [
            (json!({"allow": true}), "has none of"),
            (json!({"allow": true, "access": "x"}), "has none of"),
            (json!({"allow": true, "type": "c", "major": -2, "access": "r"}), "-2 is not"),
        ] {
            let error = format!("{:#}", program(&rules(json!([rule]))).unwrap_err());
            assert!(error.contains("devices[0]") && error.contains(reason), "{error}");
        }
    }

    fn any_rule() -> impl Strategy<Value = serde_json::Value> {
        let number = || prop::option::of(-1..4i64);
        (any::<bool>(), "[abbbcccc]", number(), number(), "[rwm]{1,3}").prop_map(
            |(allow, kind, major, minor, access)| {
                json!({
                    "allow": allow, "type": kind, "major": major, "minor": minor, "access": access,
                })
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_program_agrees_with_the_model(spec in prop::collection::vec(any_rule(), 0..10)) {
            let spec = rules(spec.into());
            let program = program(&spec).unwrap();
            let devices = (0..25).flat_map(|number| [(BLOCK, number), (CHARACTER, number)]);
            for (kind, number) in devices {
                for access in 1..=EVERY_ACCESS {
                    let (major, minor) = (number / 5, number % 5);
                    prop_assert_eq!(
                        run(&program, kind, major, minor, access),
                        model(&spec, kind, major, minor, access)
                    );
                }
            }
        }
    }
}
