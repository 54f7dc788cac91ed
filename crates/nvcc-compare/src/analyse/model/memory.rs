//! What a load or store costs, given its lanes' addresses.

use std::collections::{BTreeSet, HashMap};

use super::WARP_SIZE;
use crate::analyse::flow::Access;
use crate::read::sass::Instruction;

const BANKS: usize = 32;
const WORD_BYTES: u32 = 4;

/// The cycles for which an access holds the SM's data path, whose 32 banks each give one word a
/// cycle. With no known pattern, each lane is taken to touch its own words, with no conflict.
pub fn wavefronts(instruction: &Instruction, access: Option<&Access>) -> u32 {
    let words = instruction.words();
    let is_plain = matches!(instruction.mnemonic(), "LDS" | "STS" | "LDG" | "STG" | "LDGSTS");
    let Some(lanes) = access.filter(|_| is_plain) else { return words };
    // Wide accesses are served a half or a quarter of the warp at a time. A shared load serves
    // twice as many lanes at once if they come in pairs that read one address.
    let in_pairs = |apart: usize| (0..lanes.len()).all(|lane| lanes[lane] == lanes[lane ^ apart]);
    let is_merged = words > 1 && instruction.is("LDS") && (in_pairs(1) || in_pairs(2));
    let served = WARP_SIZE / words * if is_merged { 2 } else { 1 };
    lanes.chunks(served as usize).map(|group| conflicts(group, words)).sum()
}

/// The most distinct words that some lanes ask of one bank.
fn conflicts(lanes: &[u32], words: u32) -> u32 {
    let touched =
        lanes.iter().flat_map(|address| (0..words).map(move |word| address / WORD_BYTES + word));
    let mut banks = [0; BANKS];
    for word in BTreeSet::from_iter(touched) {
        banks[word as usize % BANKS] += 1;
    }
    banks.into_iter().max().unwrap_or(1)
}

/// The bytes that a pass loads from global memory and stores to it. Lanes that share an address
/// count once, and a word that the whole warp reads is taken to be cached.
pub fn global_bytes(path: &[&Instruction], accesses: &HashMap<u32, Access>) -> u32 {
    let is_global = |i: &&&Instruction| {
        matches!(i.mnemonic(), "LDG" | "STG" | "LDGSTS" | "LD" | "ST" | "RED" | "REDG" | "ATOMG")
    };
    let bytes = |instruction: &&Instruction| {
        let distinct =
            accesses.get(&instruction.address).map(|lanes| BTreeSet::from(*lanes).len() as u32);
        let narrow = [("U8", 1), ("S8", 1), ("U16", 2), ("S16", 2)]
            .into_iter()
            .find(|(kind, _)| instruction.has_modifier(kind));
        let width = narrow.map_or(instruction.words() * WORD_BYTES, |(_, bytes)| bytes);
        if distinct == Some(1) { 0 } else { distinct.unwrap_or(WARP_SIZE) * width }
    };
    path.iter().filter(is_global).map(bytes).sum()
}
