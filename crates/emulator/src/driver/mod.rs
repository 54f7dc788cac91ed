//! The driver API. Work runs at once, on the thread that submits it, and a fault comes back from
//! the call that caused it. Names and arguments are those of `cuda.h`.

pub mod call;
pub mod device;
pub mod event;
pub mod graph;
pub mod handles;
pub mod launch;
pub mod memory;
pub mod module;
pub mod node;
pub mod occupancy;
pub mod pool;
pub mod stream;
mod unsupported;
