//! Puts a back end's result into candle's graph, as a custom op of four tensors.
//!
//! A custom op takes three. Packing `lower` and `upper` into one would copy the input going
//! forward and its gradient going back, so the op takes a [`relay`] in their place.

pub mod probe;
mod ready;
mod relay;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp3, Layout, Result, Shape, Storage, Tensor,
};

use crate::backend;
use crate::error::refuse;
use crate::problem::{Forward, Needs, Operands, Problem, untracked};
use ready::{Ready, forward_from_ready};
use relay::Relay;

/// Which gradients autograd can ask of these operands; `None` if none is tracked.
fn needs(operands: &Operands) -> Option<Needs> {
    let input = operands.lower.track_op() || operands.upper.as_ref().is_some_and(Tensor::track_op);
    let weights = operands.weight.track_op() || operands.bias.track_op();
    (input || weights).then_some(Needs { input, weights })
}

/// Runs the op. If an operand is tracked, so is the result.
pub(crate) fn apply(problem: Problem, operands: &Operands) -> Result<Tensor> {
    let needs = needs(operands);
    let Forward { output, saved } = backend::forward(&problem, operands, needs.is_some())?;
    let shape = problem.output_shape(operands);
    let (Some(needs), Some(saved)) = (needs, saved) else {
        return Ok(untracked(output, shape));
    };
    let (x, relay) = match &operands.upper {
        Some(upper) if needs.input => {
            let relay = Relay::default();
            (relay.stand_in(&operands.lower, upper)?, Some(relay))
        }
        _ => (operands.lower.clone(), None),
    };
    let op = Attached {
        output: Ready::new(output, shape),
        operands: Operands {
            lower: operands.lower.detach(),
            upper: operands.upper.as_ref().map(Tensor::detach),
            weight: operands.weight.detach(),
            bias: operands.bias.detach(),
        },
        needs,
        relay,
        problem,
        saved,
    };
    probe::offer(&op);
    x.apply_op3(&operands.weight, &operands.bias, op)
}

struct Attached {
    output: Ready,
    operands: Operands,
    needs: Needs,
    relay: Option<Relay>,
    problem: Problem,
    saved: Tensor,
}

impl CustomOp3 for Attached {
    fn name(&self) -> &'static str {
        "logsumexp"
    }

    forward_from_ready!(output; x, weight, bias);

    fn bwd(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: &Tensor,
        output: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let grad = grad.detach().contiguous()?;
        let gradients =
            backend::backward(&self.problem, &self.operands, &self.saved, &grad, self.needs)?;
        let tensor = |storage: Option<Storage>, like: &Tensor| {
            let ready = storage.map(|storage| Ready::new(storage, like.shape().clone()));
            ready.map(|gradient| output.apply_op1(FirstOrderOnly { gradient })).transpose()
        };
        let lower = tensor(gradients.lower, &self.operands.lower)?;
        let grad_x = match &self.relay {
            Some(relay) => {
                relay.send(lower, tensor(gradients.upper, &self.operands.lower)?);
                Some(x.zeros_like()?)
            }
            None => lower,
        };
        Ok((
            grad_x,
            tensor(gradients.weight.filter(|_| weight.track_op()), weight)?,
            tensor(gradients.bias.filter(|_| bias.track_op()), bias)?,
        ))
    }
}

/// Ties a gradient to the graph, so that differentiating it fails instead of giving zero.
struct FirstOrderOnly {
    gradient: Ready,
}

impl CustomOp1 for FirstOrderOnly {
    fn name(&self) -> &'static str {
        "logsumexp-gradient"
    }

    forward_from_ready!(gradient; output);

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        refuse!(
            "second derivatives are not supported: `detach()` a gradient before using it in \
             another loss"
        )
    }
}
