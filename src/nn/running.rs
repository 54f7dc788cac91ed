//! A running statistic, updated in place so that a captured CUDA graph keeps updating it.

use candle_core::{DType, Result, Tensor, Var};

use super::precision::accumulator;

#[derive(Clone, Debug)]
pub(super) struct Running {
    stored: Var,
    /// For a half-precision statistic, what its last rounding lost. Without it, updates of under
    /// half a unit in the last place would never add up.
    remainder: Option<Var>,
}

impl Running {
    /// Shares the storage of `initial` if that is a variable.
    pub fn new(initial: &Tensor) -> Result<Self> {
        let is_half = accumulator(initial.dtype()) != initial.dtype();
        let remainder = is_half.then(|| Var::zeros(initial.shape(), DType::F32, initial.device()));
        Ok(Self { stored: Var::from_tensor(initial)?, remainder: remainder.transpose()? })
    }

    pub fn stored(&self) -> &Tensor {
        &self.stored
    }

    /// Evaluation sees the stored value alone, as a saved model does.
    pub fn read(&self, to_update: bool) -> Result<Tensor> {
        let stored = self.stored.as_detached_tensor();
        match &self.remainder {
            Some(remainder) if to_update => {
                stored.to_dtype(DType::F32)? + remainder.as_detached_tensor()
            }
            _ => Ok(stored),
        }
    }

    pub fn write(&self, value: &Tensor) -> Result<()> {
        let value = value.to_device(self.stored.device())?;
        let rounded = value.to_dtype(self.stored.dtype())?;
        self.stored.set(&rounded)?;
        match &self.remainder {
            Some(remainder) => remainder.set(&(value - rounded.to_dtype(DType::F32)?)?),
            None => Ok(()),
        }
    }
}
