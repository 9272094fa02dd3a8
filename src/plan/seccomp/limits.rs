//! The instructions that come before libseccomp's, and guard resource limits.
//!
//! A piped `core_pattern` hands a dump to the host's root unless the core limit stays exactly 1, yet programs
//! that lower the limit expect that to succeed. And a limit set on the shell, pid 1, could kill it. libseccomp
//! cannot say either: it has no "not equal" for half an argument, and no order among rules that overlap.

use anyhow::{Context, Result};

use super::Arch;

const RLIMIT_CORE: u32 = 4;
const SHELL_PID: u32 = 1;
/// Offsets in `struct seccomp_data`, on a little-endian machine.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const LOW: [u32; 3] = [16, 24, 32];
const HIGH: [u32; 3] = [20, 28, 36];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Label {
    Next,
    Prlimit,
    Write,
    Deny,
    NoEffect,
    /// libseccomp's first instruction.
    Lists,
}

enum Instruction {
    Load(u32),
    IfEqual(u32, Label, Label),
    Errno(i32),
}

pub fn guard(arch: Arch) -> Result<Vec<u8>> {
    use Instruction::{Errno, IfEqual, Load};
    use Label::{Deny, Lists, Next, NoEffect, Prlimit, Write};

    let number = |call| arch.number(call).map(i32::cast_unsigned).context("libseccomp lacks a call");
    Ok(assemble(&[
        (Next, Load(ARCH)),
        (Next, IfEqual(arch.audit_number(), Next, Lists)),
        (Next, Load(NUMBER)),
        // setrlimit(resource, new)
        (Next, IfEqual(number("setrlimit")?, Next, Prlimit)),
        (Next, Load(LOW[0])),
        (Next, IfEqual(RLIMIT_CORE, NoEffect, Lists)),
        // prlimit64(pid, resource, new, old)
        (Prlimit, IfEqual(number("prlimit64")?, Next, Lists)),
        (Next, Load(LOW[2])),
        (Next, IfEqual(0, Next, Write)),
        (Next, Load(HIGH[2])),
        (Next, IfEqual(0, Lists, Write)),
        (Write, Load(LOW[0])),
        (Next, IfEqual(SHELL_PID, Deny, Next)),
        (Next, Load(LOW[1])),
        (Next, IfEqual(RLIMIT_CORE, NoEffect, Lists)),
        (Deny, Errno(libc::EPERM)),
        (NoEffect, Errno(0)),
    ]))
}

fn assemble(program: &[(Label, Instruction)]) -> Vec<u8> {
    let encode = |(index, (_, instruction)): (usize, &(Label, Instruction))| {
        let rest = &program[index + 1..];
        let distance = |to: Label| rest.iter().take_while(|(label, _)| to != Label::Next && to != *label).count() as u8;
        let (code, jumps, constant) = match *instruction {
            Instruction::Load(offset) => (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, [0, 0], offset),
            Instruction::IfEqual(value, yes, no) => (libc::BPF_JMP | libc::BPF_JEQ, [yes, no].map(distance), value),
            Instruction::Errno(errno) => (libc::BPF_RET, [0, 0], libc::SECCOMP_RET_ERRNO | errno.cast_unsigned()),
        };
        [&(code as u16).to_le_bytes()[..], &jumps, &constant.to_le_bytes()].concat()
    };
    program.iter().enumerate().flat_map(encode).collect()
}
