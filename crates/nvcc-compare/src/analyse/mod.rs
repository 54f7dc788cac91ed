//! Works out what was read: models machine code, lines up launches, and explains differences.

mod explain;
pub mod figures;
mod flow;
mod kernels;
mod launches;
mod loops;
pub mod matching;
pub mod metric;
pub mod model;
mod outputs;
mod parts;
pub mod profiles;
mod spills;
mod study;
#[cfg(test)]
pub mod tests;
pub mod timings;

pub use kernels::compare;
pub use outputs::compare_outputs;
pub use study::Overrides;
