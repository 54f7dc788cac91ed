//! Finds spills in the code itself, since a ready cubin comes with no compiler's log.

use std::collections::BTreeSet;

use super::figures::Spills;
use crate::read::sass::Instruction;
use crate::text::regex;

/// The loads from fixed places on the stack, and the stores to those places. A local array differs
/// in being read at computed addresses.
pub fn find(code: &[Instruction]) -> Vec<&Instruction> {
    let reloaded: BTreeSet<_> = code.iter().filter(|i| i.is("LDL")).flat_map(stack_words).collect();
    let is_spill = |instruction: &&Instruction| {
        (instruction.is("LDL") || instruction.is("STL"))
            && stack_words(instruction).any(|word| reloaded.contains(&word))
    };
    code.iter().filter(is_spill).collect()
}

pub fn total(spills: &[&Instruction]) -> Spills {
    let bytes = |opcode| spills.iter().filter(|i| i.is(opcode)).map(|i| 4 * i.words()).sum();
    Spills { store_bytes: bytes("STL"), load_bytes: bytes("LDL") }
}

/// The words that an access touches, if it is at a constant offset from the stack pointer, R1.
fn stack_words(instruction: &Instruction) -> std::ops::Range<u32> {
    let Some(address) = regex!(r"\[R1(?:\+0x([0-9a-f]{1,6}))?\]").captures(&instruction.operands)
    else {
        return 0..0;
    };
    let offset = address.get(1).and_then(|hex| u32::from_str_radix(hex.as_str(), 16).ok());
    let first = offset.unwrap_or(0) / 4;
    first..first + instruction.words()
}
