//! Queues the kernels on a tensor's stream. Nothing here copies to or from the host, or waits.

mod arguments;
mod backward;
mod forward;
mod kernels;
mod operands;
pub(crate) mod patches;
mod plan;

pub(crate) use backward::backward;
pub(crate) use forward::forward;
