//! Compiles the allowlists to the BPF program that bubblewrap loads.

use std::fs::File;
use std::io::{Read, Seek};

use anyhow::{Context, Result, ensure};
use libseccomp::{ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::manifest::SeccompProfile;
pub use crate::syscalls::Arch;
use crate::syscalls::{DENIED, Entry, NAMESPACE_FLAGS, SyscallLists};

mod answers;
mod bpf;
#[cfg(test)]
mod tests;

const BINARY_TREE: u32 = 2;
const INSTRUCTION_BYTES: usize = 8;
const MAX_INSTRUCTIONS: usize = 4096;
const UNLISTED: i32 = libc::ENOSYS;
const DENY: ScmpAction = ScmpAction::Errno(libc::EPERM);

/// All that differs between two filters of one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub profile: SeccompProfile,
    /// Whether `memfd_create` works.
    pub memfd: bool,
    /// Whether changes of owner and of user succeed with no effect.
    pub fakes_owners: bool,
}

/// The same lists and the same libseccomp give the same bytes.
pub fn compile(lists: &SyscallLists, Variant { profile, memfd, fakes_owners }: Variant, arch: Arch) -> Result<Vec<u8>> {
    let mut filter = Filter::new(arch)?;
    for entry in lists.entries(profile).filter(|entry| entry.architectures.contains(&arch)) {
        for call in entry.calls.iter().filter(|call| memfd || *call != "memfd_create") {
            combinations(entry).iter().try_for_each(|tests| filter.add(ScmpAction::Allow, call, tests))?;
        }
    }
    for call in DENIED {
        filter.add(DENY, call, &[])?;
    }
    // Programs that try for a namespace expect EPERM, and some abort on ENOSYS.
    for flag in (0..u32::BITS).map(|bit| 1 << bit).filter(|flag| NAMESPACE_FLAGS & flag != 0) {
        filter.add(DENY, "clone", &[masked(0, flag, flag)])?;
    }
    with_answers(&filter.export()?, if fakes_owners { answers::FAKED_IDS } else { answers::OTHER_IDS }, arch)
}

/// Puts our own rules around libseccomp's program, which goes on to the later ones wherever it has no rule.
fn with_answers(listed: &[u8], ids: &[bpf::Rule], arch: Arch) -> Result<Vec<u8>> {
    let (listed, unlisted) = (listed.as_chunks::<INSTRUCTION_BYTES>().0, bpf::answer(UNLISTED));
    let mut program = bpf::assemble(&[answers::BEFORE_THE_LISTS, ids].concat(), arch);
    for (instruction, later) in listed.iter().zip((0..listed.len()).rev()) {
        program.push(if *instruction == unlisted { bpf::skip(later) } else { *instruction });
    }
    program.extend(bpf::assemble(answers::LEFT_OUT, arch));
    program.push(unlisted);
    let length = program.len();
    ensure!(length <= MAX_INSTRUCTIONS, "the lists make {length} instructions, over the kernel's {MAX_INSTRUCTIONS}");
    Ok(program.into_flattened())
}

/// Every way to pick one value for each of an entry's argument rules.
fn combinations(entry: &Entry) -> Vec<Vec<ScmpArgCompare>> {
    entry.arguments.iter().fold(vec![vec![]], |so_far, rule| {
        let tests = || rule.one_of.values().map(|value| masked(rule.index, rule.mask.0, value.0));
        so_far.iter().flat_map(|earlier| tests().map(|test| [earlier.as_slice(), &[test]].concat())).collect()
    })
}

/// Ignores the high half of the argument. The kernel does too, so a test of all 64 bits could be dodged.
fn masked(index: u32, mask: u32, value: u32) -> ScmpArgCompare {
    ScmpArgCompare::new(index, ScmpCompareOp::MaskedEqual(mask.into()), value.into())
}

struct Filter {
    context: ScmpFilterContext,
    arch: Arch,
}

impl Filter {
    fn new(arch: Arch) -> Result<Self> {
        let mut context = ScmpFilterContext::new(ScmpAction::Errno(UNLISTED))?;
        context.set_act_badarch(ScmpAction::KillProcess)?.set_ctl_optimize(BINARY_TREE)?;
        if Arch::native() != Some(arch) {
            context.add_arch(arch.token())?.remove_arch(ScmpArch::Native)?;
        }
        Ok(Self { context, arch })
    }

    fn add(&mut self, action: ScmpAction, call: &str, tests: &[ScmpArgCompare]) -> Result<()> {
        let number = self.arch.number(call).with_context(|| format!("libseccomp does not know `{call}`"))?;
        let syscall = match ScmpSyscall::from_name(call) {
            _ if Arch::native() == Some(self.arch) => ScmpSyscall::from(number),
            Ok(named) => named,
            // libseccomp reaches another architecture only by name. Such a filter is never loaded here.
            Err(_) => return Ok(()),
        };
        self.context.add_rule_conditional(action, syscall, tests).with_context(|| format!("the rule for `{call}`"))?;
        Ok(())
    }

    /// libseccomp 2.5 exports only to a descriptor.
    fn export(self) -> Result<Vec<u8>> {
        let mut file = File::from(memfd_create(c"seccomp", MFdFlags::MFD_CLOEXEC)?);
        self.context.export_bpf(&file)?;
        file.rewind()?;
        let mut program = Vec::new();
        file.read_to_end(&mut program)?;
        Ok(program)
    }
}
