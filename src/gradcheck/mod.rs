//! Checks the gradients of any candle function. `docs/operator.md` describes the method.

mod consistency;
mod devices;
mod directions;
mod jacobian;
mod report;
mod subject;

use candle_core::{DType, Device, Result, Tensor};

use crate::error::refuse;
pub use devices::DeviceCheck;
pub use report::GradCheck;
use report::Worst;
use subject::Subject;

/// Checks the whole Jacobian of `function` at `arguments`, in f64, and returns the worst finding.
///
/// Each derivative from autograd is compared with `(f(x + h) − f(x − h)) / 2h`. Backward then runs
/// with dense incoming gradients of both signs and several sizes, and the function runs on offset,
/// transposed and strided copies of each argument. [`GradChecker`] has the options.
///
/// The arguments are copied to f64 on their own device, and the function must return f64. It runs
/// twice for each input element, and backward once for each output element, so keep both small.
/// A gradient that autograd leaves out counts as 0. Keep clear of kinks, where the two methods
/// rightly differ.
///
/// # Errors
/// If the function fails, an argument is not a float, the result is not f64 or changes shape, or
/// the Jacobian is empty or has over 2²⁸ entries.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_logsumexp_bound::gradcheck;
///
/// let x = Tensor::new(&[0.1, 3.0], &Device::Cpu)?;
/// assert!(gradcheck(|x| x[0].sqr(), &[x.clone()])?.passes(1e-6));
///
/// // Half of this gradient is cut off, which shows at any scale.
/// let worst = gradcheck(|x| (&x[0] * x[0].detach())? * 1e-12, &[x])?;
/// assert!(!worst.passes(1e-6));
/// assert!((worst.autograd / worst.numerical - 0.5).abs() < 1e-6);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn gradcheck(
    function: impl Fn(&[Tensor]) -> Result<Tensor>,
    arguments: &[Tensor],
) -> Result<GradCheck> {
    GradChecker::default().check(function, arguments)
}

/// [`gradcheck`] with options.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_logsumexp_bound::GradChecker;
///
/// let logits = Tensor::arange(0f32, 3000., &Device::Cpu)?.sin()?.reshape((300, 10))?;
/// let labels = Tensor::zeros(300, DType::U32, &Device::Cpu)?;
/// let checker = GradChecker::default().dtype(DType::F32).integers(true).directions(4).seed(7);
/// let worst = checker.check(|x| candle_nn::loss::cross_entropy(&x[0], &x[1]), &[logits, labels])?;
/// assert!(worst.passes(checker.tolerance()), "{worst}");
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct GradChecker {
    dtype: DType,
    step: Option<f64>,
    integers: bool,
    directions: Option<usize>,
    seed: u64,
}

impl Default for GradChecker {
    fn default() -> Self {
        Self { dtype: DType::F64, step: None, integers: false, directions: None, seed: 0 }
    }
}

impl GradChecker {
    /// The dtype that float arguments are copied to, and that the function returns: f64, the
    /// default, or f32 for an op that has no f64. The step and the tolerance follow it.
    #[must_use]
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Moves an element `x` by `step · max(1, |x|)`. The default is 2⁻¹⁸, or 2⁻⁷ in f32: near the cube
    /// root of the dtype's epsilon, where truncation and rounding errors balance.
    #[must_use]
    pub fn step(self, step: f64) -> Self {
        Self { step: Some(step), ..self }
    }

    /// With `true`, integer arguments, such as labels, reach the function as they are. By default
    /// they are refused, since they have no gradient to check.
    #[must_use]
    pub fn integers(self, integers: bool) -> Self {
        Self { integers, ..self }
    }

    /// Checks `vᵀ·J·u` for `count` random pairs of vectors for each argument, in place of the whole
    /// Jacobian `J`. The number of calls then does not depend on the function's size.
    #[must_use]
    pub fn directions(self, count: usize) -> Self {
        Self { directions: Some(count), ..self }
    }

    /// Seeds the random directions and incoming gradients. The default is 0.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// What to give [`GradCheck::passes`] for a smooth function: 1e-6, or 2e-3 in f32.
    pub fn tolerance(&self) -> f64 {
        if self.dtype == DType::F32 { 2e-3 } else { 1e-6 }
    }

    /// Runs [`gradcheck`] with these options.
    ///
    /// # Errors
    /// As for [`gradcheck`], and if an option is out of range.
    pub fn check(
        &self,
        function: impl Fn(&[Tensor]) -> Result<Tensor>,
        arguments: &[Tensor],
    ) -> Result<GradCheck> {
        if self.directions == Some(0) {
            refuse!("directions is 0, expected at least 1");
        }
        let subject = Subject::new(self, &function, arguments)?;
        let (noise, mut worst) = (subject.noise(1.0)?, Worst::default());
        let incoming = subject.random_signs(subject.values.len());
        match self.directions {
            None => jacobian::check(&subject, &noise, &incoming, &mut worst)?,
            Some(count) => directions::check(&subject, &noise, count, &mut worst)?,
        }
        let refused_layouts = consistency::check(&subject, &noise, &incoming, &mut worst)?;
        Ok(GradCheck { refused_layouts, ..worst.into_report()? })
    }

    /// Runs `function` on both devices, and returns the worst difference in its values or in its
    /// gradients for a random incoming gradient. The first device gives the expected numbers.
    ///
    /// The arguments keep their dtypes, and integers pass through. Only the seed applies.
    ///
    /// # Errors
    /// If the function fails, or its result is empty or differs in shape or dtype between devices.
    ///
    /// ```
    /// use candle_core::{Device, Tensor};
    /// use candle_logsumexp_bound::GradChecker;
    ///
    /// let x = Tensor::new(&[0.1f32, 3.0], &Device::Cpu)?;
    /// let devices = [&Device::Cpu, &Device::cuda_if_available(0)?];
    /// let worst = GradChecker::default().compare_devices(|x| x[0].sqr(), &[x], devices)?;
    /// assert!(worst.passes(1e-5), "{worst}");
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn compare_devices(
        &self,
        function: impl Fn(&[Tensor]) -> Result<Tensor>,
        arguments: &[Tensor],
        devices: [&Device; 2],
    ) -> Result<DeviceCheck> {
        devices::compare(&function, arguments, devices, self.seed)
    }

    fn relative_step(&self) -> Result<f64> {
        let (default, epsilon) = match self.dtype {
            DType::F64 => (2f64.powi(-18), f64::EPSILON),
            DType::F32 => (2f64.powi(-7), f32::EPSILON.into()),
            other => refuse!("dtype is {}, expected f32 or f64", other.as_str()),
        };
        let step = self.step.unwrap_or(default);
        if !(epsilon..=1.0).contains(&step) {
            refuse!("step is {step:?}, expected {epsilon:.1e} to 1 for {}", self.dtype.as_str());
        }
        Ok(step)
    }
}
