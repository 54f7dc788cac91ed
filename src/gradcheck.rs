//! Compares autograd with finite differences, for any candle function.

use std::fmt;

use candle_core::{DType, Result, Tensor, Var};

use crate::error::refuse;
use crate::problem::{check_float, unravel};

/// Near the cube root of f64's epsilon, where truncation and rounding errors balance.
const RELATIVE_STEP: f64 = 1.0 / (1 << 18) as f64;

/// The entry of a Jacobian on which autograd and finite differences disagree most.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GradCheck {
    /// Which argument, counted from 0.
    pub argument: usize,
    /// Which element of that argument.
    pub index: Vec<usize>,
    /// Which element of the function's result.
    pub output_index: Vec<usize>,
    /// The derivative by autograd.
    pub autograd: f64,
    /// The derivative by central differences.
    pub numerical: f64,
    /// `|autograd − numerical| / max(1, |numerical|)`, or infinity if that is NaN.
    pub error: f64,
}

impl GradCheck {
    /// Whether every entry's error is at most `tolerance`. 1e-6 suits a smooth function.
    pub fn passes(&self, tolerance: f64) -> bool {
        self.error.is_finite() && self.error <= tolerance
    }
}

impl fmt::Display for GradCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { argument, index, output_index, autograd, numerical, error } = self;
        write!(
            f,
            "argument {argument} at {index:?}, output at {output_index:?}: autograd gives \
             {autograd:?}, central differences give {numerical:?} (error {error:.1e})"
        )
    }
}

/// Checks the whole Jacobian of `function` at `arguments`, in f64, and returns its worst entry.
///
/// The arguments are copied to f64 on their own device, and the function must return f64. It runs
/// twice for each input element, and backward once for each output element, so keep both small.
/// A gradient that autograd leaves out counts as 0. Keep clear of kinks, where the two methods
/// rightly differ.
///
/// # Errors
/// If the function fails, an argument is not a float, the result is not f64 or changes shape, or
/// there is no entry to check.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_logsumexp_bound::gradcheck;
///
/// let x = Tensor::new(&[0.1, 3.0], &Device::Cpu)?;
/// assert!(gradcheck(|x| x[0].sqr(), &[x.clone()])?.passes(1e-6));
///
/// // Half of this gradient is cut off.
/// let worst = gradcheck(|x| &x[0] * x[0].detach(), &[x])?;
/// assert!(!worst.passes(1e-6));
/// assert_eq!((worst.index[0], worst.autograd, worst.numerical.round()), (1, 3.0, 6.0));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn gradcheck(
    function: impl Fn(&[Tensor]) -> Result<Tensor>,
    arguments: &[Tensor],
) -> Result<GradCheck> {
    let mut points = Vec::new();
    for (number, argument) in arguments.iter().enumerate() {
        check_float(&format!("argument {number}"), argument)?;
        points.push(argument.detach().to_dtype(DType::F64)?.contiguous()?);
    }
    let variables: Vec<Tensor> = points
        .iter()
        .map(|point| Ok(Var::from_tensor(point)?.into_inner()))
        .collect::<Result<_>>()?;
    let output = function(&variables)?;
    if output.dtype() != DType::F64 {
        refuse!("the function returned {}, expected f64", output.dtype().as_str());
    }
    let jacobian = jacobian(&output, &variables)?;

    let mut worst: Option<GradCheck> = None;
    for (argument, point) in points.iter().enumerate() {
        for element in 0..point.elem_count() {
            let column = differences(&function, &points, argument, element, &output)?;
            for (row, (numerical, gradients)) in column.into_iter().zip(&jacobian).enumerate() {
                let autograd = gradients[argument][element];
                let error = (autograd - numerical).abs() / numerical.abs().max(1.0);
                let error = if error.is_nan() { f64::INFINITY } else { error };
                if worst.as_ref().is_none_or(|worst| error > worst.error) {
                    let index = unravel(element, point.dims());
                    let output_index = unravel(row, output.dims());
                    worst = Some(GradCheck {
                        argument,
                        index,
                        output_index,
                        autograd,
                        numerical,
                        error,
                    });
                }
            }
        }
    }
    match worst {
        Some(worst) => Ok(worst),
        None => refuse!("the arguments or the result are empty, expected a gradient to check"),
    }
}

/// Autograd's derivatives, by output element, argument and input element.
fn jacobian(output: &Tensor, variables: &[Tensor]) -> Result<Vec<Vec<Vec<f64>>>> {
    let output = output.flatten_all()?;
    let row = |row| {
        let gradients = output.get(row)?.backward()?;
        let of = |variable: &Tensor| match gradients.get(variable) {
            Some(gradient) => values(gradient),
            None => Ok(vec![0.0; variable.elem_count()]),
        };
        variables.iter().map(of).collect()
    };
    (0..output.elem_count()).map(row).collect()
}

/// Central differences of every output with respect to one element of one argument.
fn differences(
    function: &impl Fn(&[Tensor]) -> Result<Tensor>,
    points: &[Tensor],
    argument: usize,
    element: usize,
    output: &Tensor,
) -> Result<Vec<f64>> {
    let point = &points[argument];
    let original = values(point)?;
    let at = |value: f64| {
        let (mut moved, mut points) = (original.clone(), points.to_vec());
        moved[element] = value;
        points[argument] = Tensor::from_vec(moved, point.shape(), point.device())?;
        let result = function(&points)?;
        if result.dims() != output.dims() {
            refuse!(
                "the function returned shape {:?}, expected {:?} as before",
                result.dims(),
                output.dims()
            );
        }
        values(&result)
    };
    let step = RELATIVE_STEP * original[element].abs().max(1.0);
    let (above, below) = (original[element] + step, original[element] - step);
    Ok(at(above)?
        .iter()
        .zip(at(below)?)
        .map(|(high, low)| (high - low) / (above - below))
        .collect())
}

fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.flatten_all()?.to_vec1()
}
