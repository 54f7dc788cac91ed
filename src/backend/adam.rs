//! One step of Adam: a fused kernel on CUDA, and candle's own ops elsewhere.

use candle_core::{Device, Result, Tensor};

use crate::problem::adam::{Rule, Slot};

/// Each slot comes with its contiguous gradient. None is empty, and all are on one device.
pub(crate) fn update(
    rule: &Rule,
    scale: Option<&Tensor>,
    updates: &[(&Slot, Tensor)],
) -> Result<()> {
    match updates.first().map(|(_, gradient)| gradient.device()) {
        None => Ok(()),
        #[cfg(feature = "cuda")]
        Some(Device::Cuda(_)) => crate::cuda::adam::update(rule, scale, updates),
        Some::<&Device>(_) => crate::cpu::adam::update(rule, scale, updates),
    }
}
