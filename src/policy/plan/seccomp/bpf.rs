//! Ordered rules as BPF. libseccomp has no order among rules that overlap, and no "not equal" for half an argument.
//!
//! A rule can only answer in the kernel's place. Nothing here lets a call through.

use std::collections::BTreeSet;

use super::Arch;

pub type Instruction = [u8; 8];

/// Offsets in `struct seccomp_data`, on a little-endian machine.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

/// Answers its calls with `errno` when all of its tests hold. An errno of 0 is a success with no effect.
#[derive(Clone, Copy)]
pub struct Rule {
    pub calls: &'static [&'static str],
    pub tests: &'static [Test],
    pub errno: i32,
}

/// Each takes an argument's index, and looks at its low half unless it says otherwise.
pub enum Test {
    OneOf(u32, &'static [u32]),
    NoneOf(u32, &'static [u32]),
    /// The bits of a mask have this value.
    Bits(u32, u32, u32),
    /// Both halves together are not zero.
    NotNull(u32),
}

/// The first rule that fits answers. Otherwise, as for another ABI, what follows these instructions runs.
pub fn assemble(rules: &[Rule], arch: Arch) -> Vec<Instruction> {
    let program: Vec<_> = rules.iter().flat_map(|rule| rule.assemble(arch)).collect();
    let numbers = BTreeSet::from_iter(rules.iter().flat_map(|rule| rule.numbers(arch)));
    // At each start the kernel runs the filter once for every call number, so other calls must get past quickly.
    let search = search(&Vec::from_iter(numbers), 0);
    let start = vec![load(ARCH), if_equal(arch.audit_number(), 0, search.len() + 1), load(NUMBER)];
    [start, search, vec![skip(program.len())], program].concat()
}

/// A binary search. It skips `rest` instructions after its own, and one more if the value is among `sorted`.
fn search(sorted: &[u32], rest: usize) -> Vec<Instruction> {
    if sorted.len() <= 3 {
        let tests = sorted.iter().zip((0..sorted.len()).rev());
        return tests
            .map(|(value, later)| if_equal(*value, later + rest + 1, if later == 0 { rest } else { 0 }))
            .collect();
    }
    let (low, high) = sorted.split_at(sorted.len() / 2);
    let upper = search(high, rest);
    let lower = search(low, upper.len() + rest);
    [vec![branch(libc::BPF_JGE, high[0], lower.len(), 0)], lower, upper].concat()
}

impl Rule {
    fn numbers(&self, arch: Arch) -> Vec<u32> {
        self.calls.iter().filter_map(|call| arch.number(call)).map(i32::cast_unsigned).collect()
    }

    /// It is built from its end, so that each part knows how far to jump when it does not hold.
    fn assemble(&self, arch: Arch) -> Vec<Instruction> {
        let tested = self.tests.iter().rev().fold(vec![answer(self.errno)], |rest, test| {
            let part = test.assemble(rest.len());
            [part, rest].concat()
        });
        let numbers = self.numbers(arch);
        if numbers.is_empty() {
            return Vec::new();
        }
        [vec![load(NUMBER)], one_of(&numbers, tested.len()), tested].concat()
    }
}

impl Test {
    /// Skips `rest` instructions if the test does not hold.
    fn assemble(&self, rest: usize) -> Vec<Instruction> {
        let low = |index: u32| ARGUMENTS + 8 * index;
        match *self {
            Self::OneOf(index, values) => [vec![load(low(index))], one_of(values, rest)].concat(),
            Self::NoneOf(index, values) => {
                let tests = values.iter().zip((0..values.len()).rev());
                let tests = tests.map(|(value, later)| if_equal(*value, later + rest, 0));
                [load(low(index))].into_iter().chain(tests).collect()
            }
            Self::Bits(index, mask, value) => {
                vec![load(low(index)), encode(libc::BPF_ALU | libc::BPF_AND, [0, 0], mask), if_equal(value, 0, rest)]
            }
            Self::NotNull(index) => {
                vec![load(low(index)), if_equal(0, 0, 2), load(low(index) + 4), if_equal(0, rest, 0)]
            }
        }
    }
}

fn one_of(values: &[u32], rest: usize) -> Vec<Instruction> {
    let tests = values.iter().zip((0..values.len()).rev());
    tests.map(|(value, later)| if_equal(*value, later, if later == 0 { rest } else { 0 })).collect()
}

pub fn answer(errno: i32) -> Instruction {
    encode(libc::BPF_RET, [0, 0], libc::SECCOMP_RET_ERRNO | errno.cast_unsigned())
}

pub fn skip(count: usize) -> Instruction {
    encode(libc::BPF_JMP | libc::BPF_JA, [0, 0], count as u32)
}

fn load(offset: u32) -> Instruction {
    encode(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, [0, 0], offset)
}

fn if_equal(value: u32, then_skip: usize, else_skip: usize) -> Instruction {
    branch(libc::BPF_JEQ, value, then_skip, else_skip)
}

fn branch(test: u32, value: u32, then_skip: usize, else_skip: usize) -> Instruction {
    let jumps = [then_skip, else_skip].map(|count| u8::try_from(count).expect("a rule is short"));
    encode(libc::BPF_JMP | test, jumps, value)
}

fn encode(code: u32, [yes, no]: [u8; 2], constant: u32) -> Instruction {
    (u64::from(code) | u64::from(yes) << 16 | u64::from(no) << 24 | u64::from(constant) << 32).to_le_bytes()
}
