//! The register file's two banks, each of which gives one operand a cycle, and the cache that
//! `.reuse` fills. The structure is the one that Huerta et al. found (arXiv 2503.20481).

use crate::read::sass::Instruction;

/// An instruction has this many cycles in which to read its operands.
const READ_WINDOW: u64 = 3;

#[derive(Clone, Copy, Debug, Default)]
pub struct Operands {
    /// For each position: its register, and whether it is kept for the next instruction.
    sources: [Option<(u8, bool)>; 3],
    /// Each is a pair of registers, one in either bank.
    is_double: bool,
}

#[derive(Default)]
pub struct RegisterFile {
    free_at: [u64; 2],
    /// For each bank and position: the warp and the register that are kept.
    kept: [[Option<(usize, u8)>; 3]; 2],
}

impl Operands {
    pub fn new(instruction: &Instruction) -> Self {
        let mut sources = instruction.operands.split(',').skip(instruction.results());
        let sources = std::array::from_fn(|_| {
            let operand = sources.next()?.trim_start_matches([' ', '-', '|', '~']);
            let number = operand.strip_prefix('R')?.split(['.', '|']).next()?.parse().ok()?;
            Some((number, operand.contains(".reuse")))
        });
        Self { sources, is_double: instruction.opcode.starts_with('D') }
    }
}

impl RegisterFile {
    /// Returns the cycle, `now` or later, in which the instruction can go ahead.
    pub fn read(&mut self, warp: usize, operands: &Operands, now: u64) -> u64 {
        let reads = self.reads(warp, operands);
        let banks = std::iter::zip(self.free_at, reads).filter(|&(_, reads)| reads > 0);
        let start = banks
            .map(|(free_at, reads)| (free_at + reads).saturating_sub(READ_WINDOW))
            .fold(now, u64::max);
        for (free_at, reads) in self.free_at.iter_mut().zip(reads) {
            *free_at = start.max(*free_at) + reads;
        }
        start
    }

    /// The cycles that the busier bank needs for a pass, if no other warp disturbs the cache.
    pub fn cycles<'a>(pass: impl Iterator<Item = &'a Operands> + Clone) -> f64 {
        let mut file = Self::default();
        // The pass before leaves its operands in the cache.
        pass.clone().for_each(|operands| _ = file.reads(0, operands));
        let add = |[even, odd]: [u64; 2], [a, b]: [u64; 2]| [even + a, odd + b];
        let [even, odd] = pass.map(|operands| file.reads(0, operands)).fold([0; 2], add);
        even.max(odd) as f64
    }

    /// How many operands each bank must give.
    fn reads(&mut self, warp: usize, operands: &Operands) -> [u64; 2] {
        let (mut reads, mut fetched) = ([0; 2], [None; 3]);
        for (position, &operand) in operands.sources.iter().enumerate() {
            let Some((register, is_kept)) = operand else { continue };
            let bank = usize::from(register % 2);
            let kept = &mut self.kept[bank][position];
            if *kept != Some((warp, register)) && !fetched.contains(&Some(register)) {
                fetched[position] = Some(register);
                reads[bank] += 1;
                reads[1 - bank] += u64::from(operands.is_double);
            }
            *kept = is_kept.then_some((warp, register));
        }
        reads
    }
}
