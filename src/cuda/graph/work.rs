//! What a graph does, in a form that is equal for two recordings of the same work.

use std::collections::HashSet;
use std::fmt;
use std::sync::LazyLock;

use candle_core::Result;

use crate::cuda::{Variant, variants};
use crate::error::refuse;

static OUR_KERNELS: LazyLock<HashSet<&str>> = LazyLock::new(|| {
    let kernels = |&variant: &Variant| variant.units().flat_map(move |unit| variant.kernels(unit));
    variants().iter().flat_map(kernels).collect()
});

pub(super) enum Node {
    Allocate {
        address: u64,
        bytes: u64,
    },
    Free(u64),
    /// The driver records the host's address, and would use it long after it was lent.
    HostCopy,
    Operation {
        name: String,
        grid: [u32; 3],
        arguments: Vec<Vec<u8>>,
    },
}

impl Node {
    pub fn operation(name: &str, arguments: &[u64]) -> Self {
        let arguments = arguments.iter().map(|number| number.to_le_bytes().to_vec()).collect();
        Self::Operation { name: name.into(), grid: [1; 3], arguments }
    }

    pub fn kernel(name: &str, grid: [u32; 3], mut arguments: Vec<Vec<u8>>) -> Self {
        // Our structs have no padding. A library's may, and it holds whatever was on the stack.
        if !OUR_KERNELS.contains(name) {
            arguments.iter_mut().filter(|argument| argument.len() > 8).for_each(Vec::clear);
        }
        Self::Operation { name: format!("the kernel `{name}`"), grid, arguments }
    }
}

/// Up to eight bytes of an argument.
#[derive(Clone, Copy, PartialEq)]
enum Word {
    Value {
        bits: u64,
        bytes: usize,
    },
    /// An address in the graph's own memory, which lies elsewhere in each recording.
    Inside {
        allocation: usize,
        offset: u64,
    },
}

impl fmt::Display for Word {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Value { bits, bytes: 4 } if f32::from_bits(bits as u32).is_normal() => {
                write!(f, "{bits:#x} ({:?} as an f32)", f32::from_bits(bits as u32))
            }
            Self::Value { bits, bytes: 8 } if f64::from_bits(bits).is_normal() => {
                write!(f, "{bits:#x} ({:?} as an f64)", f64::from_bits(bits))
            }
            Self::Value { bits, .. } => write!(f, "{bits:#x}"),
            Self::Inside { allocation, offset } => {
                write!(f, "byte {offset} of buffer {allocation}")
            }
        }
    }
}

struct Operation {
    name: String,
    grid: [u32; 3],
    arguments: Vec<Vec<Word>>,
}

#[derive(Default)]
pub(super) struct Work(Vec<Operation>);

struct Allocation {
    number: usize,
    address: u64,
    bytes: u64,
}

fn word(bytes: &[u8], live: &[Allocation]) -> Word {
    let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    match live.iter().find(|memory| bits.wrapping_sub(memory.address) < memory.bytes) {
        Some(memory) => Word::Inside { allocation: memory.number, offset: bits - memory.address },
        None => Word::Value { bits, bytes: bytes.len() },
    }
}

impl Work {
    /// Fails if the graph uses host memory, or does not free all that it allocates.
    pub fn of(nodes: Vec<Node>) -> Result<Self> {
        let (mut live, mut operations) = (Vec::<Allocation>::new(), Vec::new());
        for (number, node) in nodes.into_iter().enumerate() {
            match node {
                Node::Allocate { address, bytes } => {
                    live.push(Allocation { number, address, bytes })
                }
                Node::Free(address) => live.retain(|memory| memory.address != address),
                Node::HostCopy => refuse!(
                    "the step cannot be captured, because it copies to or from host memory: pass \
                     that data to the step as a tensor"
                ),
                Node::Operation { name, grid, arguments } => {
                    let words = |bytes: Vec<u8>| bytes.chunks(8).map(|b| word(b, &live)).collect();
                    let arguments = arguments.into_iter().map(words).collect();
                    operations.push(Operation { name, grid, arguments });
                }
            }
        }
        if let Some(kept) = live.first() {
            refuse!(
                "the step cannot be captured, because it keeps a tensor of {} bytes that it made: \
                 return it, or `set` a `Var` that was made beforehand",
                kept.bytes
            );
        }
        Ok(Self(operations))
    }

    pub fn difference_from(&self, later: &Self) -> Option<String> {
        for (first, second) in self.0.iter().zip(&later.0) {
            let name = &first.name;
            if *name != second.name {
                return Some(format!("it queued {name}, and later {} in its place", second.name));
            }
            if first.grid != second.grid {
                return Some(format!(
                    "{name} had the grid {:?}, then {:?}",
                    first.grid, second.grid
                ));
            }
            for (index, (was, is)) in first.arguments.iter().zip(&second.arguments).enumerate() {
                if let Some((was, is)) = was.iter().zip(is).find(|(was, is)| was != is) {
                    return Some(format!("argument {index} of {name} was {was}, then {is}"));
                }
            }
        }
        let (was, is) = (self.0.len(), later.0.len());
        (was != is).then(|| format!("it queued {was} operations, then {is}"))
    }
}
