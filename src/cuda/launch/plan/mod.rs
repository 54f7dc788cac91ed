//! Chooses a kernel and a grid for a shape, by estimating the time of each candidate.
//!
//! The estimates only rank candidates. `docs/gpu-kernels.md` gives the reasoning.

mod backward;
mod cost;
mod device;
mod forward;
mod lane_groups;
#[cfg(test)]
mod tests;

pub(super) use backward::{BackwardKernel, Parts, backward};
pub(super) use device::Device;
pub(super) use forward::{ForwardPlan, forward};
pub(super) use lane_groups::LaneGroups;
