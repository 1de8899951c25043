//! Rewrites libseccomp's program as a binary search over ranges of system calls.
//!
//! libseccomp spends an instruction on every call. Loading a filter makes the guest's kernel check
//! and translate each instruction, and then run the filter once for every call that it knows.
//! Neighbouring calls mostly share a verdict, so ranges make both steps several times shorter.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_GREATER: u16 = 0x25;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;

// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;

const KILL_THREAD: u32 = 0;
pub const FAIL_WITH_ENOSYS: u32 = 0x0005_0000 | libc::ENOSYS.unsigned_abs();
const MAX_INSTRUCTIONS: usize = 4096;
/// A branch skips at most 255 instructions, and one more may yet be put in between.
const REACH: usize = 254;

/// One classic BPF instruction, laid out as a `struct sock_filter`.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    code: u16,
    yes: u8,
    no: u8,
    value: u32,
}

impl Instruction {
    fn plain(code: u16, value: u32) -> Self {
        Self { code, yes: 0, no: 0, value }
    }

    pub fn from_bytes(&[low, high, yes, no, value @ ..]: &[u8; 8]) -> Self {
        Self { code: u16::from_le_bytes([low, high]), yes, no, value: u32::from_le_bytes(value) }
    }

    pub fn to_word(self) -> u64 {
        let Self { code, yes, no, value } = self;
        u64::from(code) | u64::from(yes) << 16 | u64::from(no) << 24 | u64::from(value) << 32
    }
}

/// One system call ABI that the filter handles, and its calls that count as unknown.
pub struct Architecture {
    pub audit: u32,
    /// Calls that fail with `ENOSYS`, whatever the program says.
    pub unknown: Range<u32>,
}

/// The result of running a filter on partial input: a verdict, or the point at which it needs more.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Outcome {
    Verdict(u32),
    /// The instruction at this index loads a word that was not given.
    Undecided(usize),
}

/// Runs `program` on the first words of a `struct seccomp_data`.
pub fn run(program: &[Instruction], words: &[u32]) -> Result<Outcome> {
    let (mut index, mut accumulator) = (0, 0);
    loop {
        let Instruction { code, yes, no, value } = fetch(program, index)?;
        let branch = |taken| usize::from(if taken { yes } else { no });
        index += 1 + match code {
            RETURN => return Ok(Outcome::Verdict(value)),
            LOAD => {
                let Some(&word) = words.get(value as usize / 4) else {
                    return Ok(Outcome::Undecided(index));
                };
                accumulator = word;
                0
            }
            AND => {
                accumulator &= value;
                0
            }
            JUMP => value as usize,
            IF_EQUAL => branch(accumulator == value),
            IF_GREATER => branch(accumulator > value),
            IF_AT_LEAST => branch(accumulator >= value),
            _ => bail!("libseccomp made the unexpected instruction {code:#x}"),
        };
    }
}

fn fetch(program: &[Instruction], index: usize) -> Result<Instruction> {
    program.get(index).copied().context("libseccomp's program runs past its end")
}

/// A program that treats `architectures` as `original` does, and kills calls from any other.
pub fn condense(
    original: &[Instruction],
    architectures: &[Architecture],
) -> Result<Vec<Instruction>> {
    let mut writer =
        Writer { original, code: Vec::new(), written: HashMap::new(), relays: HashMap::new() };
    let mut others = writer.outcome(Outcome::Verdict(KILL_THREAD))?;
    for architecture in architectures.iter().rev() {
        let search = writer.search(&ranges(original, architecture)?)?;
        let start = writer.step(Instruction::plain(LOAD, NUMBER), search)?;
        others = writer.branch(IF_EQUAL, architecture.audit, start, others)?;
    }
    writer.step(Instruction::plain(LOAD, ARCHITECTURE), others)?;
    let mut code = writer.code;
    ensure!(
        code.len() <= MAX_INSTRUCTIONS,
        "the filter has {} instructions, and Linux takes {MAX_INSTRUCTIONS}",
        code.len()
    );
    code.reverse();
    Ok(code)
}

/// The first call of each run of calls with one outcome.
fn ranges(program: &[Instruction], architecture: &Architecture) -> Result<Vec<(u32, Outcome)>> {
    let Architecture { audit, unknown } = architecture;
    // An outcome can change only at, or just after, a number that the program compares with.
    let constants = program.iter().flat_map(|step| [step.value, step.value.wrapping_add(1)]);
    let starts: BTreeSet<u32> = constants.chain([0, unknown.start, unknown.end]).collect();
    let outcome = |number| match unknown.contains(&number) {
        true => Ok((number, Outcome::Verdict(FAIL_WITH_ENOSYS))),
        false => Ok((number, run(program, &[number, *audit])?)),
    };
    let mut ranges = starts.into_iter().map(outcome).collect::<Result<Vec<_>>>()?;
    ranges.dedup_by_key(|&mut (_, outcome)| outcome);
    Ok(ranges)
}

/// A jump's target, as an instruction's distance from the end of the new program.
type Position = usize;

/// Writes a program from its end, so that every jump's target is known.
struct Writer<'a> {
    original: &'a [Instruction],
    code: Vec<Instruction>,
    written: HashMap<Outcome, Position>,
    /// For a position that has gone out of reach, the latest instruction with the same effect.
    relays: HashMap<Position, Position>,
}

impl Writer<'_> {
    fn search(&mut self, ranges: &[(u32, Outcome)]) -> Result<Position> {
        if let &[(_, outcome)] = ranges {
            return self.outcome(outcome);
        }
        let (lower, upper) = ranges.split_at(ranges.len() / 2);
        let (yes, no) = (self.search(upper)?, self.search(lower)?);
        self.branch(IF_AT_LEAST, upper[0].0, yes, no)
    }

    fn outcome(&mut self, outcome: Outcome) -> Result<Position> {
        if let Some(&position) = self.written.get(&outcome) {
            return Ok(position);
        }
        let position = match outcome {
            Outcome::Verdict(verdict) => self.push(Instruction::plain(RETURN, verdict)),
            Outcome::Undecided(index) => self.copy(index)?,
        };
        self.written.insert(outcome, position);
        Ok(position)
    }

    /// Copies the original's tests of arguments, from `index` on.
    fn copy(&mut self, index: usize) -> Result<Position> {
        let instruction @ Instruction { code, yes, no, value } = fetch(self.original, index)?;
        let mut after = |skip: usize| self.outcome(Outcome::Undecided(index + 1 + skip));
        match code {
            RETURN => self.outcome(Outcome::Verdict(value)),
            JUMP => after(value as usize),
            IF_EQUAL | IF_GREATER | IF_AT_LEAST => {
                let (yes, no) = (after(yes.into())?, after(no.into())?);
                self.branch(code, value, yes, no)
            }
            LOAD | AND => {
                let next = after(0)?;
                self.step(instruction, next)
            }
            _ => bail!("libseccomp made the unexpected instruction {code:#x}"),
        }
    }

    fn step(&mut self, instruction: Instruction, next: Position) -> Result<Position> {
        self.within(0, next)?;
        Ok(self.push(instruction))
    }

    fn branch(&mut self, code: u16, value: u32, yes: Position, no: Position) -> Result<Position> {
        let (yes, no) = (self.within(REACH, yes)?, self.within(REACH, no)?);
        let (yes, no) = (self.distance(yes).try_into()?, self.distance(no).try_into()?);
        Ok(self.push(Instruction { code, yes, no, value }))
    }

    /// A position with the effect of `target`, at most `reach` instructions ahead.
    fn within(&mut self, reach: usize, target: Position) -> Result<Position> {
        let nearest = self.relays.get(&target).copied().unwrap_or(target);
        if self.distance(nearest) <= reach {
            return Ok(nearest);
        }
        let relay = match self.code[target] {
            verdict @ Instruction { code: RETURN, .. } => self.push(verdict),
            _ => self.push(Instruction::plain(JUMP, self.distance(target).try_into()?)),
        };
        self.relays.insert(target, relay);
        Ok(relay)
    }

    fn distance(&self, position: Position) -> usize {
        self.code.len() - 1 - position
    }

    fn push(&mut self, instruction: Instruction) -> Position {
        self.code.push(instruction);
        self.code.len() - 1
    }
}
