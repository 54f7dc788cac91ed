//! Machine code as nvdisasm prints it: instructions and their control codes.

mod code;
mod instruction;
mod listing;
#[cfg(test)]
pub mod tests;

pub use code::Code;
pub use instruction::{Control, Instruction, SCOREBOARDS};
pub use listing::condense;
