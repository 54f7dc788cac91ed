//! The radius to train at, step by step.

use candle_core::Result;

use crate::error::refuse;

/// Raises ε in a straight line from 0 to a target, then holds it. Bounds are too loose to learn
/// from at the full radius until the network has adapted to them.
///
/// ```
/// # use candle_logsumexp_bound::nn::EpsilonSchedule;
/// let schedule = EpsilonSchedule::new(0.1, 400)?;
/// assert_eq!([0, 200, 400, 999].map(|step| schedule.at(step)), [0., 0.05, 0.1, 0.1]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct EpsilonSchedule {
    target: f64,
    warm_up_steps: usize,
    ramp_steps: usize,
}

impl EpsilonSchedule {
    /// Reaches `target`, which must be finite and not negative, at step `ramp_steps`.
    pub fn new(target: f64, ramp_steps: usize) -> Result<Self> {
        if !(target.is_finite() && target >= 0.) {
            refuse!("epsilon schedule: target is {target}, expected a finite number of at least 0");
        }
        Ok(Self { target, warm_up_steps: 0, ramp_steps })
    }

    /// Holds ε at 0 for `steps` steps before the ramp, so that the network first learns the clean
    /// task: `ε = target · clamp((step − steps) / ramp_steps, 0, 1)`.
    ///
    /// ```
    /// # use candle_logsumexp_bound::nn::EpsilonSchedule;
    /// let schedule = EpsilonSchedule::new(0.1, 400)?.warm_up(100);
    /// assert_eq!([99, 100, 300, 500].map(|step| schedule.at(step)), [0., 0., 0.05, 0.1]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn warm_up(self, steps: usize) -> Self {
        Self { warm_up_steps: steps, ..self }
    }

    /// The radius for `step`, counted from 0.
    pub fn at(&self, step: usize) -> f64 {
        let Some(step) = step.checked_sub(self.warm_up_steps) else { return 0. };
        if step >= self.ramp_steps {
            return self.target;
        }
        self.target * (step as f64 / self.ramp_steps as f64)
    }
}
