//! The CPU back end: one generic source for every instruction set. `docs/cpu.md` has the design.

pub(crate) mod adam;
mod backward;
mod block;
mod call;
mod exp2;
mod extent;
mod forward;
mod halves;
mod im2col;
pub(crate) mod layers;
mod matrix;
mod memory;
mod planes;
mod real;
mod runs;
mod short_row;
mod simd;
mod sink;
mod source;
mod tap;
mod tiling;
mod two_pass;
mod vector;
mod x86;

use candle_core::{DType, Result, Storage, Tensor, WithDType};

use crate::error::refuse;
use crate::problem::{Forward, Gradients, Locks, Needs, Operands, Problem};
use crate::simd::{WithIsa, dispatch};
use call::{Arguments, Call};
use exp2::Exp2;
pub(crate) use sink::allocate;
use source::Source;
use vector::{Doubles, Singles, Vector};

/// A shorter row's tolerance is too tight for the f32 polynomial, so it is computed in f64. The
/// exponential with a table is accurate enough.
const SHORTEST_SINGLE_ROW: usize = 4;

pub(crate) fn forward(problem: &Problem, operands: &Operands, keep: bool) -> Result<Forward> {
    launch(problem, operands, ForwardPass { keep })
}

pub(crate) fn backward(
    problem: &Problem,
    operands: &Operands,
    saved: &Tensor,
    grad: &Tensor,
    needs: Needs,
) -> Result<Gradients> {
    launch(problem, operands, BackwardPass { saved, grad, needs })
}

/// Work that is generic over the vector type.
trait Pass {
    type Output;
    fn run<V: Vector>(self, call: &Call<V>) -> Result<Self::Output>;
}

struct ForwardPass {
    keep: bool,
}

impl Pass for ForwardPass {
    type Output = Forward;

    fn run<V: Vector>(self, call: &Call<V>) -> Result<Forward> {
        let (output, saved) = forward::run(call, self.keep)?;
        Ok(Forward { output: Storage::Cpu(output), saved })
    }
}

struct BackwardPass<'a> {
    saved: &'a Tensor,
    grad: &'a Tensor,
    needs: Needs,
}

impl Pass for BackwardPass<'_> {
    type Output = Gradients;

    fn run<V: Vector>(self, call: &Call<V>) -> Result<Gradients> {
        // Forward and autograd made these two, so no writer can wait on them.
        let [saved, grad] = [self.saved, self.grad].map(|tensor| tensor.storage_and_layout().0);
        let Storage::Cpu(saved) = &*saved else {
            refuse!("internal error: forward did not run on the CPU");
        };
        let saved = V::Real::cpu_storage_as_slice(saved)?;
        let saved = &saved[self.saved.layout().start_offset()..];
        backward::run(call, saved, &Source::new(self.grad, &grad)?, self.needs)
    }
}

/// Runs `pass` in the precision and with the instruction set that the problem calls for.
fn launch<P: Pass>(problem: &Problem, operands: &Operands, pass: P) -> Result<P::Output> {
    with_arguments(operands, |arguments| {
        dispatch(problem.options.simd, Launch { problem, arguments, pass })?
    })
}

fn with_arguments<R>(operands: &Operands, body: impl FnOnce(&Arguments) -> Result<R>) -> Result<R> {
    let Operands { lower, upper, weight, bias } = operands;
    let storages = Locks::read([lower, upper.as_ref().unwrap_or(lower), weight, bias]);
    let lower = Source::new(lower, &storages[0])?;
    let upper = upper.as_ref().map(|upper| Source::new(upper, &storages[1])).transpose()?;
    body(&Arguments {
        x: [&lower, upper.as_ref().unwrap_or(&lower)],
        weight: &Source::new(weight, &storages[2])?,
        bias: &Source::new(bias, &storages[3])?,
    })
}

struct Launch<'a, P> {
    problem: &'a Problem,
    arguments: &'a Arguments<'a>,
    pass: P,
}

impl<P: Pass> WithIsa for Launch<'_, P> {
    type Output = Result<P::Output>;

    fn run<S: pulp::Simd>(self, isa: S) -> Self::Output {
        let Self { problem, arguments, pass } = self;
        let is_short = problem.inputs < SHORTEST_SINGLE_ROW && !Exp2::<Singles<S>>::HAS_TABLE;
        if problem.dtype == DType::F64 || is_short {
            pass.run(&Call::<Doubles<S>>::new(isa, problem, arguments))
        } else {
            pass.run(&Call::<Singles<S>>::new(isa, problem, arguments))
        }
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;
    use candle_nn::Conv2dConfig;

    use super::*;
    use crate::Options;
    use crate::problem::untracked;

    /// The output and the four gradients, flattened, as `isa` computes them.
    fn results<S: pulp::Simd>(isa: S, problem: &Problem, operands: &Operands) -> Result<Vec<f32>> {
        with_arguments(operands, |arguments| {
            let call = Call::<Singles<S>>::new(isa, problem, arguments);
            let Forward { output, saved } = ForwardPass { keep: true }.run(&call)?;
            let output = untracked(output, 2 * problem.output_len());
            let (grad, needs) = (wave(output.dims(), 0.3)?, Needs { input: true, weights: true });
            let all = BackwardPass { saved: &saved.unwrap(), grad: &grad, needs }.run(&call)?;
            let (x, weight) = (operands.lower.elem_count(), operands.weight.elem_count());
            let gradients =
                [(all.lower, x), (all.upper, x), (all.weight, weight), (all.bias, weight)];
            let gradients = gradients.map(|(storage, len)| untracked(storage.unwrap(), len));
            Tensor::cat(&[&[output], &gradients[..]].concat(), 0)?.to_vec1()
        })
    }

    fn wave(shape: &[usize], step: f64) -> Result<Tensor> {
        let count = shape.iter().product::<usize>() as f32;
        Tensor::arange(0.0, count, &Device::Cpu)?.affine(step, 1.0)?.sin()?.reshape(shape)
    }

    fn operands(x: &[usize], weight: &[usize]) -> Result<Operands> {
        let (lower, bias) = (wave(x, 0.7)?, wave(weight, 2.9)?);
        Ok(Operands { upper: Some((&lower + 0.2)?), lower, weight: wave(weight, 1.3)?, bias })
    }

    /// Runs AVX-512's tile sizes and its table of powers on machines that lack it. A result may be
    /// infinite only if an operand is, and never NaN.
    fn assert_sixteen_lanes_agree_with_four(problem: &Problem, operands: &Operands) -> Result<()> {
        let values =
            [&operands.lower, &operands.bias].map(|tensor| tensor.flatten_all()?.to_vec1());
        let values = values.into_iter().collect::<Result<Vec<Vec<f32>>>>()?;
        let has_infinity = values.iter().flatten().any(|value| value.is_infinite());
        let narrow = results(pulp::Scalar128b, problem, operands)?;
        for (&wide, narrow) in results(pulp::Scalar512b, problem, operands)?.iter().zip(narrow) {
            let agrees = match narrow.is_finite() {
                true => (wide - narrow).abs() <= 1e-4 * narrow.abs().max(1.0),
                false => has_infinity && wide == narrow,
            };
            assert!(agrees, "{wide} and {narrow} in {problem:?}");
        }
        Ok(())
    }

    #[test]
    fn sixteen_lanes_agree_with_four() -> Result<()> {
        for x in [[1, 300, 1], [16, 257, 1], [33, 130, 1], [2, 9, 290], [70, 5, 7]] {
            let operands = operands(&x, &[6, x[1]])?;
            let problem = Problem::new(&operands, &Options::default())?;
            assert_sixteen_lanes_agree_with_four(&problem, &operands)?;
        }
        Ok(())
    }

    #[test]
    fn sixteen_lanes_agree_with_four_over_planes() -> Result<()> {
        let plain = operands(&[2, 3, 37, 35], &[6, 1, 3, 3])?;
        let infinite_at = |values: &Tensor, above: f64, sign: f64| {
            let infinity = values.zeros_like()?.affine(0.0, sign * f64::INFINITY)?;
            wave(values.dims(), 0.9)?.gt(above)?.where_cond(&infinity, values)
        };
        let masked = Operands { bias: infinite_at(&plain.bias, 0.5, -1.0)?, ..plain.clone() };
        let unbounded = Operands { lower: infinite_at(&plain.lower, 0.9, -1.0)?, ..masked.clone() };
        for operands in [plain, masked, unbounded] {
            for (stride, temperature) in [(1, 1.0), (2, 0.3), (1, 0.01)] {
                let config = Conv2dConfig { stride, padding: 1, groups: 3, ..Default::default() };
                let options = Options::default().temperature(temperature);
                let problem = Problem::convolution(&operands, &config, &options)?;
                assert!(planes::Planes::new::<Singles<pulp::Scalar512b>>(&problem).is_some());
                assert_sixteen_lanes_agree_with_four(&problem, &operands)?;
            }
        }
        Ok(())
    }
}
