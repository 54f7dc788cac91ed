//! Checks a case against the CPU before it is timed, at a cost that does not grow with its terms.
//!
//! A few samples and output channels make a small problem of their own. If the incoming gradient is
//! zero everywhere else, they have the same gradients in it as in the whole.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_logsumexp_bound::Options;

use crate::agreement;
use crate::case::{Arguments, Case, Data, step};
use crate::shapes::Shape;

/// The indices that are kept along an axis.
type Kept = Vec<u32>;

pub struct Check<'a> {
    case: &'a Case,
    arguments: &'a Arguments,
    samples: Kept,
    inputs: Kept,
    outputs: Kept,
    /// The small problem's outputs, and then its gradients.
    expected: Vec<Tensor>,
    /// The incoming gradient of each output, or 0, shaped to broadcast.
    incoming: Tensor,
}

/// Up to `most` indices under `len`, from the first to the last.
fn spread(len: usize, most: usize) -> Vec<usize> {
    let count = most.min(len);
    (0..count).map(|k| k * (len - 1) / (count - 1).max(1)).collect()
}

fn keep(tensor: &Tensor, axes: &[&Kept]) -> Result<Tensor> {
    let mut tensor = tensor.detach();
    for (axis, kept) in axes.iter().enumerate() {
        let indices = Tensor::new(&kept[..], tensor.device())?;
        tensor = tensor.contiguous()?.index_select(&indices, axis)?;
    }
    Ok(tensor.to_device(&Device::Cpu)?)
}

impl<'a> Check<'a> {
    pub fn new(case: &'a Case, arguments: &'a Arguments) -> Result<Self> {
        let Shape { batch, inputs: all_inputs, outputs: all_outputs, groups, .. } = case.shape;
        let kept_groups = spread(groups, 3);
        let in_groups = |channels: usize, most| -> Kept {
            let size = channels / groups;
            let of = |group| spread(size, most).into_iter().map(move |k| (group * size + k) as u32);
            kept_groups.iter().copied().flat_map(of).collect()
        };
        let samples: Kept = spread(batch, 4).into_iter().map(|sample| sample as u32).collect();
        let (inputs, outputs) = (in_groups(all_inputs, usize::MAX), in_groups(all_outputs, 6));
        let shape = Shape {
            batch: samples.len(),
            inputs: inputs.len(),
            outputs: outputs.len(),
            groups: kept_groups.len(),
            ..case.shape
        };

        let mut incoming = vec![0f32; batch * all_outputs];
        // Rounding decides the shares of a row that is all one huge value.
        let is_masked = |row| case.data == Data::MaskedRow && row == case.masked_row();
        for (k, &sample) in samples.iter().enumerate() {
            for output in outputs.iter().map(|&o| o as usize).filter(|&o| !is_masked(o)) {
                incoming[sample as usize * all_outputs + output] = 1. + ((k + output) % 4) as f32;
            }
        }
        let mut dims = case.shape.output_dims();
        dims[2..].fill(1);
        let incoming = Tensor::from_vec(incoming, dims, &Device::Cpu)?.to_dtype(case.dtype)?;

        let [lower, upper, weight, bias] = arguments;
        let (x_axes, weight_axes) = ([&samples, &inputs], [&outputs]);
        let small = case.track([
            keep(lower, &x_axes)?,
            keep(upper, &x_axes)?,
            keep(weight, &weight_axes)?,
            keep(bias, &weight_axes)?,
        ])?;
        let y = shape.call(&small, case.point, &case.options)?;
        let expected = weighted_step(y, &small, &keep(&incoming, &[&samples, &outputs])?)?;
        let incoming = incoming.to_device(lower.device())?;
        Ok(Self { case, arguments, samples, inputs, outputs, expected, incoming })
    }

    pub fn run(&self, who: &str, options: &Options) -> Result<()> {
        let Self { case, arguments, samples, inputs, outputs, .. } = self;
        let call = || case.shape.call(arguments, case.point, options);
        let ends = case.exponentials_per_term();
        let has_nan = matches!(case.data, Data::NanInX | Data::NanInWeight);
        let x_gradients = ends * usize::from(case.tracked[0]);
        let results = weighted_step(call()?, arguments, &self.incoming)?;
        ensure!(results.len() == self.expected.len(), "{who} gave {} tensors", results.len());
        let [output_tolerance, gradient_tolerance] = match case.dtype {
            DType::F64 => [1e-12, 1e-9],
            DType::F32 => [2e-5, 1e-3],
            _ => [1e-2, 2e-2],
        };
        for (number, (result, expected)) in results.iter().zip(&self.expected).enumerate() {
            let (kept, tolerance) = match number.checked_sub(ends) {
                None => (keep(result, &[samples, outputs])?, output_tolerance),
                Some(k) if k < x_gradients => {
                    (keep(result, &[samples, inputs])?, gradient_tolerance)
                }
                Some(_) => (keep(result, &[outputs])?, gradient_tolerance),
            };
            agreement::within(
                &format!("{who}, result {number}"),
                &kept,
                expected,
                tolerance,
                has_nan,
            )?;
        }
        drop(results);
        if case.tracked[1] && !has_nan {
            // Every output's shares sum to 1, which no missed or repeated tile would leave true.
            let grad_bias = step(call()?, arguments)?.pop().expect("the bias is tracked");
            let sums = grad_bias.to_dtype(DType::F32)?.flatten_from(1)?.sum(1)?;
            let readers =
                ends * case.shape.output_dims().iter().product::<usize>() / sums.dim(0)?;
            let expected = Tensor::full(readers as f32, sums.shape(), &Device::Cpu)?;
            let what = format!("{who}, the bias gradient's row sums");
            agreement::within(&what, &sums, &expected, gradient_tolerance.max(1e-3), false)?;
        }
        Ok(())
    }
}

fn weighted_step(y: Vec<Tensor>, arguments: &Arguments, incoming: &Tensor) -> Result<Vec<Tensor>> {
    // The two bounds get different gradients, so that swapping them would show.
    let weighted = y.iter().zip([1., -0.5]).map(|(y, sign)| y.broadcast_mul(&(incoming * sign)?));
    let mut results = step(weighted.collect::<candle_core::Result<_>>()?, arguments)?;
    results.splice(..y.len(), y.iter().map(Tensor::detach));
    Ok(results)
}
