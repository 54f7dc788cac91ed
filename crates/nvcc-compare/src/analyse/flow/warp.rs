//! Runs a kernel's integer instructions for the first warp of a block, to see which addresses its
//! lanes use and how its loops count.
//!
//! The kernel's parameters and data are unknown, so it runs on two samples of made-up ones. What
//! comes out the same in both does not depend on them.

use std::array::from_fn;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use crate::read::sass::Instruction;

const LANES: usize = 32;
const SAMPLES: usize = 2;
/// Made-up parameters are large multiples of this, which every usual unrolling factor divides.
const PARAMETER_STEP: u32 = 15 * 1024;

/// Each lane's address, in an instruction whose pattern does not depend on parameters or data.
pub type Access = [u32; LANES];

/// A register or a predicate, in each lane of each sample.
pub struct Value {
    lanes: [u32; LANES * SAMPLES],
    /// It comes from memory or from an instruction that is not followed. Such a value is a hash of
    /// its inputs, so lanes that must agree still do.
    pub is_opaque: bool,
    /// The comparison that set this predicate.
    pub comparison: Option<Comparison>,
}

#[derive(Clone, Copy)]
pub struct Comparison {
    /// The first lane's left operand minus its right, in each sample.
    pub differences: [i64; SAMPLES],
    pub holds: fn(i64) -> bool,
}

#[derive(Clone)]
pub struct Warp<'a> {
    registers: HashMap<&'a str, Rc<Value>>,
    block: [u32; 3],
    /// Where the block's shape and the parameters are in constant bank 0.
    shape_at: u32,
    parameters_at: u32,
}

impl Value {
    fn new(is_opaque: bool, lane: impl FnMut(usize) -> u32) -> Rc<Self> {
        Rc::new(Self { lanes: from_fn(lane), is_opaque, comparison: None })
    }

    fn by_sample(is_opaque: bool, value: impl Fn(u32) -> u32) -> Rc<Self> {
        let values: [u32; SAMPLES] = from_fn(|sample| value(sample as u32));
        Self::new(is_opaque, |lane| values[lane / LANES])
    }

    fn constant(value: u32) -> Rc<Self> {
        Self::new(false, |_| value)
    }

    fn map(&self, change: impl Fn(u32) -> u32) -> Rc<Self> {
        Rc::new(Self { lanes: self.lanes.map(change), ..*self })
    }

    pub fn first_lanes(&self) -> [u32; SAMPLES] {
        from_fn(|sample| self.lanes[sample * LANES])
    }
}

impl<'a> Warp<'a> {
    pub fn new(arch: u32, block: [u32; 3]) -> Self {
        let (shape_at, parameters_at) = match arch {
            ..70 => (0x8, 0x140),
            70..90 => (0, 0x160),
            90..100 => (0, 0x210),
            _ => (0x360, 0x380),
        };
        Self {
            registers: HashMap::new(),
            block: block.map(|side| side.max(1)),
            shape_at,
            parameters_at,
        }
    }

    /// The addresses of a load or store. A copy to shared memory gives its source's.
    pub fn access(&self, instruction: &Instruction) -> Option<Access> {
        let operand = instruction.operands.split(", ").filter(|text| text.ends_with(']')).last()?;
        let lanes = self.address(operand).lanes;
        let offset = |lane: usize| lanes[lane].wrapping_sub(lanes[lane / LANES * LANES]);
        let is_fixed = (0..LANES).all(|lane| offset(lane) == offset(LANES + lane));
        // The base is taken to be aligned, as allocations and tiles are.
        is_fixed.then(|| from_fn(|lane| offset(lane).wrapping_add(1 << 30)))
    }

    pub fn execute(&mut self, instruction: &'a Instruction) {
        let operands: Vec<_> = instruction.operands.split(',').map(str::trim).collect();
        let (results, sources) = operands.split_at(instruction.results());
        let Some(&result) = results.iter().find(|name| !is_predicate(name)).or(results.first())
        else {
            return;
        };
        let sources: Vec<_> = sources.iter().map(|text| self.read(text)).collect();
        let value =
            compute(instruction, &sources).unwrap_or_else(|| scramble(instruction, &sources));
        let is_pair = ["64", "WIDE"].iter().any(|modifier| instruction.has_modifier(modifier));
        if let Some(next) =
            next_register(result).filter(|_| is_pair && instruction.mnemonic().contains("LDC"))
        {
            let high = self.constant_at(operands[1], 4);
            self.registers.insert(next, high);
        } else {
            let rest = std::iter::successors(next_register(result), |name| next_register(name));
            let count = if is_pair { 1 } else { instruction.words() as usize - 1 };
            for name in rest.take(count) {
                self.registers.insert(name, scramble(instruction, &sources));
            }
        }
        for &other in results.iter().filter(|&&name| name != result && name != "PT") {
            self.registers.insert(other, scramble(instruction, &sources));
        }
        let value = match (&instruction.guard, self.registers.get(result)) {
            (Some(guard), Some(old)) => {
                let guard = self.read(guard);
                let is_opaque = value.is_opaque || old.is_opaque || guard.is_opaque;
                Value::new(
                    is_opaque,
                    |lane| if guard.lanes[lane] != 0 { &value } else { old }.lanes[lane],
                )
            }
            _ => value,
        };
        self.registers.insert(result, value);
    }

    pub fn read(&self, operand: &str) -> Rc<Value> {
        let operand = operand.trim_end_matches(".reuse");
        let (prefix, rest) = operand.split_at_checked(1).unwrap_or_default();
        match operand {
            "RZ" | "URZ" | "SRZ" | "SR_CgaCtaId" => Value::constant(0),
            "PT" | "UPT" => Value::constant(1),
            _ if prefix == "-" => self.read(rest).map(u32::wrapping_neg),
            _ if prefix == "~" => self.read(rest).map(|value| !value),
            _ if prefix == "!" => self.read(rest).map(|value| u32::from(value == 0)),
            _ if operand.starts_with("c[") => self.constant_at(operand, 0),
            _ if operand.ends_with(']') => self.address(operand),
            _ if operand.starts_with("SR_") => self.special(operand),
            _ => {
                let name = operand.trim_matches('|').split('.').next().unwrap_or_default();
                if let Some(number) = hexadecimal(name) {
                    return Value::constant(number);
                }
                self.registers.get(name).cloned().unwrap_or_else(|| {
                    // A function's arguments may differ by lane. Uniform registers and numbers cannot.
                    let (base, varies) = (hash(operand), name.starts_with(['R', 'P']));
                    Value::new(true, |lane| {
                        mix(base, (if varies { lane } else { lane / LANES }) as u32)
                    })
                })
            }
        }
    }

    /// The sum in the last brackets, as in `desc[UR4][R2.64+0x10]` or `[R3.X4+UR5]`.
    fn address(&self, operand: &str) -> Rc<Value> {
        let inside = operand.rsplit('[').next().unwrap_or_default().trim_end_matches(']');
        inside.split('+').fold(Value::constant(0), |sum, text| {
            let scale =
                text.split_once(".X").and_then(|(_, scale)| scale.parse().ok()).unwrap_or(1);
            let term = self.read(text);
            let add =
                |lane: usize| sum.lanes[lane].wrapping_add(term.lanes[lane].wrapping_mul(scale));
            Value::new(sum.is_opaque || term.is_opaque, add)
        })
    }

    fn constant_at(&self, operand: &str, extra: u32) -> Rc<Value> {
        let offset = operand.strip_prefix("c[0x0][").map(|rest| rest.trim_end_matches(']'));
        let offset =
            offset.and_then(|text| if text.ends_with("RZ") { Some(0) } else { hexadecimal(text) });
        match offset.map(|offset| offset.saturating_add(extra)) {
            Some(offset) if offset >= self.parameters_at => Value::by_sample(false, |sample| {
                PARAMETER_STEP * (64 + 64 * sample + mix(offset - self.parameters_at, 0) % 64)
            }),
            Some(offset) if (self.shape_at..self.shape_at + 24).contains(&offset) => {
                // The grid's shape follows the block's.
                let side = self.block.get((offset - self.shape_at) as usize / 4).copied();
                Value::by_sample(false, |sample| side.unwrap_or(3 + 2 * sample))
            }
            _ => Value::by_sample(true, |sample| mix(hash(operand), sample + 2 * extra)),
        }
    }

    fn special(&self, name: &str) -> Rc<Value> {
        let [x, y, _] = self.block;
        let by_lane =
            |index: &dyn Fn(u32) -> u32| Value::new(false, |lane| index((lane % LANES) as u32));
        match name {
            "SR_LANEID" => by_lane(&|lane| lane),
            "SR_TID.X" => by_lane(&|lane| lane % x),
            "SR_TID.Y" => by_lane(&|lane| lane / x % y),
            "SR_TID.Z" => by_lane(&|lane| lane / x / y),
            _ if name.starts_with("SR_CTAID") => Value::by_sample(false, |sample| sample),
            _ => Value::by_sample(true, |sample| mix(hash(name), sample)),
        }
    }
}

/// `None` for an instruction that is not followed. Carries and high words are left out, since
/// addresses and counts differ in their low words.
fn compute(instruction: &Instruction, sources: &[Rc<Value>]) -> Option<Rc<Value>> {
    let has = |modifier| instruction.has_modifier(modifier);
    let is_opaque = sources.iter().any(|source| source.is_opaque);
    let apply = |operation: &dyn Fn([u32; 4]) -> u32| {
        let operands =
            |lane: usize| from_fn(|i| sources.get(i).map_or(0, |source| source.lanes[lane]));
        Some(Value::new(is_opaque, |lane| operation(operands(lane))))
    };
    let widen = |value: u32| if has("U32") { i64::from(value) } else { i64::from(value as i32) };
    let pick = |a, b, smaller: u32| if (widen(a) < widen(b)) == (smaller != 0) { a } else { b };
    let join = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
    let mnemonic = instruction.mnemonic();
    match mnemonic.strip_prefix('U').unwrap_or(mnemonic) {
        "MOV" | "S2R" | "S2UR" | "CS2R" | "LDC" | "LDCU" => sources.first().cloned(),
        "R2UR" => sources
            .first()
            .map(|from| Value::by_sample(is_opaque, |sample| from.first_lanes()[sample as usize])),
        "IADD3" | "IADD" | "VIADD" => apply(&|[a, b, c, _]| a.wrapping_add(b).wrapping_add(c)),
        "IMAD" if !has("HI") => apply(&|[a, b, c, _]| a.wrapping_mul(b).wrapping_add(c)),
        "IMAD" => apply(&|[a, b, ..]| (widen(a).wrapping_mul(widen(b)) >> 32) as u32)
            .filter(|_| instruction.operands.ends_with("RZ")),
        "LEA" if !has("HI") => apply(&|[a, b, shift, _]| a.wrapping_shl(shift).wrapping_add(b)),
        "LEA" if has("SX32") => apply(&|[a, b, shift, _]| {
            ((i64::from(a as i32) << (shift & 31) >> 32) as u32).wrapping_add(b)
        }),
        "LEA" => apply(&|[a, b, high, shift]| {
            ((join(a, high) << (shift & 31) >> 32) as u32).wrapping_add(b)
        }),
        "SHF" => apply(&|[low, shift, high, _]| {
            let (pair, shift) =
                (join(low, high), if has("W") { shift & 31 } else { shift.min(32) });
            let shifted = match has("L") {
                true => pair << shift,
                false if has("S32") || has("S64") => (pair as i64 >> shift) as u64,
                false => pair >> shift,
            };
            (if has("HI") { shifted >> 32 } else { shifted }) as u32
        }),
        "LOP3" => apply(&|[a, b, c, table]| look_up(a, b, c, table)),
        "IABS" => apply(&|[a, ..]| (a as i32).unsigned_abs()),
        "IMNMX" | "VIMNMX" => apply(&|[a, b, smaller, _]| pick(a, b, smaller)),
        "VIADDMNMX" => apply(&|[a, b, c, smaller]| pick(a.wrapping_add(b), c, smaller)),
        "SEL" => apply(&|[a, b, first, _]| if first != 0 { a } else { b }),
        "ISETP" if has("EX") => sources.last().cloned(),
        "ISETP" => {
            let holds = relation(instruction)?;
            let differences = from_fn(|sample| {
                let side =
                    |index: usize| sources.get(index).map_or(0, |v| widen(v.first_lanes()[sample]));
                side(0) - side(1)
            });
            let value = apply(&|[a, b, other, _]| {
                let own = u32::from(holds(widen(a) - widen(b)));
                if has("AND") {
                    own & other
                } else if has("OR") {
                    own | other
                } else {
                    own ^ other
                }
            })?;
            Some(Rc::new(Value { comparison: Some(Comparison { differences, holds }), ..*value }))
        }
        "PLOP3" => {
            let value = apply(&|[a, b, c, table]| look_up(a, b, c, table) & 1)?;
            Some(Rc::new(Value {
                comparison: sources.iter().find_map(|source| source.comparison),
                ..*value
            }))
        }
        _ => None,
    }
}

fn relation(instruction: &Instruction) -> Option<fn(i64) -> bool> {
    Some(match instruction.opcode.split('.').nth(1)? {
        "LT" => |difference| difference < 0,
        "LE" => |difference| difference <= 0,
        "GT" => |difference| difference > 0,
        "GE" => |difference| difference >= 0,
        "EQ" => |difference| difference == 0,
        "NE" => |difference| difference != 0,
        _ => return None,
    })
}

/// Applies a truth table of three inputs to each bit.
fn look_up(a: u32, b: u32, c: u32, table: u32) -> u32 {
    let row = |row: u32| {
        let input = |value: u32, bit: u32| if row & bit != 0 { value } else { !value };
        input(a, 4) & input(b, 2) & input(c, 1)
    };
    (0..8).filter(|row| table >> row & 1 == 1).map(row).fold(0, |all, bits| all | bits)
}

fn scramble(instruction: &Instruction, sources: &[Rc<Value>]) -> Rc<Value> {
    let mask = if instruction.mnemonic().ends_with("SETP") { 1 } else { u32::MAX };
    Value::new(true, |lane| {
        let seed = mix(instruction.address, (lane / LANES) as u32);
        sources.iter().fold(seed, |all, source| mix(all, source.lanes[lane])) & mask
    })
}

fn mix(a: u32, b: u32) -> u32 {
    let product = (a.rotate_left(13) ^ b ^ 0x5bd1_e995).wrapping_mul(0x9e37_79b1);
    product ^ product >> 15
}

fn hash(text: &str) -> u32 {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    hasher.finish() as u32
}

fn hexadecimal(text: &str) -> Option<u32> {
    u32::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

fn is_predicate(name: &str) -> bool {
    name.trim_start_matches('U').starts_with('P')
}

fn next_register(name: &str) -> Option<&'static str> {
    static NAMES: std::sync::LazyLock<Vec<String>> =
        std::sync::LazyLock::new(|| (0..256).map(|number| format!("UR{number}")).collect());
    let (prefix, number) = name.split_once('R')?;
    let next = NAMES.get(number.parse::<usize>().ok()?.checked_add(1)?)?;
    Some(if prefix.is_empty() { &next[1..] } else { next })
}
