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
    smooth: bool,
}

impl EpsilonSchedule {
    /// Reaches `target`, which must be finite and not negative, at step `ramp_steps`.
    pub fn new(target: f64, ramp_steps: usize) -> Result<Self> {
        if !(target.is_finite() && target >= 0.) {
            refuse!("epsilon schedule: target is {target}, expected a finite number of at least 0");
        }
        Ok(Self { target, warm_up_steps: 0, ramp_steps, smooth: false })
    }

    /// Holds ε at 0 for `steps` steps before the ramp, so that the network first learns the clean
    /// task. The ramp then ends at step `steps + ramp_steps`.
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

    /// Starts the ramp as a fourth power, as is usual for deep networks, whose first bounds are
    /// thousands of times as wide as their inputs.
    ///
    /// At the share `s` of the ramp, `ε = target · (4s)⁴ / 13` up to `s = ¼`, and from there the
    /// tangent `target · (16s − 3) / 13`.
    ///
    /// ```
    /// # use candle_logsumexp_bound::nn::EpsilonSchedule;
    /// let schedule = EpsilonSchedule::new(13.0, 400)?.smooth();
    /// assert_eq!([50, 100, 200, 400].map(|step| schedule.at(step)), [0.0625, 1., 5., 13.]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn smooth(self) -> Self {
        Self { smooth: true, ..self }
    }

    /// The radius for `step`, counted from 0.
    pub fn at(&self, step: usize) -> f64 {
        let Some(step) = step.checked_sub(self.warm_up_steps) else { return 0. };
        if step >= self.ramp_steps {
            return self.target;
        }
        let share = step as f64 / self.ramp_steps as f64;
        match self.smooth {
            false => self.target * share,
            true if share < 0.25 => self.target / 13. * (4. * share).powi(4),
            true => self.target / 13. * (16. * share - 3.),
        }
    }
}
