//! Gets the facts: reads files, compiles, disassembles, and runs programs on a GPU.

pub mod benchmark;
pub mod binary;
pub mod build;
pub mod compile;
pub mod cubin;
pub mod files;
pub mod flags;
pub mod hint;
pub mod measured;
pub mod name;
pub mod profile;
mod progress;
pub mod run;
pub mod sass;

pub use name::Selection;
