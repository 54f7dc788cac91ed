//! What a kernel's author can tell the tool: its unit of work, and how it is launched.
//!
//! A hint is a `__device__` constant, so the compiler computes it from the kernel's own constants
//! and it travels in the cubin:
//!
//! ```cuda
//! struct CompareHint { char kernels[64], unit[16], opcode[16]; float per_unit; unsigned threads, dynamic_shared; };
//! ```

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use crate::text::regex;

/// Defined in every compilation, so that hints can stay out of other builds.
pub const MACRO: &str = "NVCC_COMPARE";
/// How the name of every hint starts.
pub const SYMBOL_PREFIX: &str = "nvcc_compare_";

const SIZE: usize = 108;

/// A unit of work, counted by an opcode that every unit executes `per_unit` times on average.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Work {
    pub unit: String,
    pub opcode: String,
    pub per_unit: f64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Hint {
    pub work: Option<Work>,
    pub threads: Option<u32>,
    pub dynamic_shared: u32,
}

/// The hint for a kernel. Where several match, the longest pattern is the most specific.
pub fn find<'a>(hints: &'a [(Regex, Hint)], kernel: &str) -> Option<&'a Hint> {
    let matching = hints.iter().filter(|(kernels, _)| kernels.is_match(kernel));
    let longest = matching.max_by_key(|(kernels, _)| (kernels.as_str().len(), kernels.as_str()));
    longest.map(|(_, hint)| hint)
}

impl Hint {
    /// Returns the pattern of the kernels that it is for, and the hint.
    pub fn from_bytes(bytes: &[u8]) -> Result<(Regex, Self)> {
        ensure!(
            bytes.len() == SIZE,
            "it has {} bytes, where a CompareHint has {SIZE}",
            bytes.len()
        );
        let string = |field: &[u8]| {
            String::from_utf8_lossy(field.split(|&byte| byte == 0).next().unwrap_or(field))
                .into_owned()
        };
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        let (kernels, unit, opcode) =
            (string(&bytes[..64]), string(&bytes[64..80]), string(&bytes[80..96]));
        let (per_unit, threads, dynamic_shared) = (f32::from_bits(word(96)), word(100), word(104));
        let work = (!opcode.is_empty()).then(|| Work::new(&unit, &opcode, per_unit.into()));
        let hint = Self {
            work: work.transpose()?,
            threads: (threads > 0).then_some(threads),
            dynamic_shared,
        };
        hint.check()?;
        Ok((Regex::new(&kernels).with_context(|| format!("`kernels` is {kernels:?}"))?, hint))
    }

    pub fn check(&self) -> Result<()> {
        let threads = self.threads.unwrap_or(1);
        ensure!((1..=1024).contains(&threads), "`threads` is {threads}, but a block has 1 to 1024");
        self.work
            .iter()
            .try_for_each(|work| Work::new(&work.unit, &work.opcode, work.per_unit).map(drop))
    }
}

impl Work {
    fn new(unit: &str, opcode: &str, per_unit: f64) -> Result<Self> {
        ensure!(!unit.is_empty(), "the unit needs a name, such as term");
        ensure!(
            regex!(r"^[A-Za-z][\w.]*$").is_match(opcode),
            "the opcode is {opcode:?}; expected one such as FFMA or MUFU.EX2"
        );
        ensure!(
            (1e-6..=1e6).contains(&per_unit),
            "the count of {opcode} in a unit is {per_unit}; expected 0.000001 to 1000000"
        );
        Ok(Self { unit: unit.into(), opcode: opcode.to_uppercase(), per_unit })
    }
}

impl FromStr for Work {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        const FORM: &str = "expected UNIT=[N*]OPCODE, such as term=2*MUFU.EX2";
        let (unit, cost) = text.split_once('=').context(FORM)?;
        let (count, opcode) = cost.split_once('*').unwrap_or(("1", cost));
        Self::new(unit.trim(), opcode.trim(), count.trim().parse().ok().context(FORM)?)
    }
}
