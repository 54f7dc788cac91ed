//! What a forward or backward pass takes and returns.

use candle_core::op::BackpropOp;
use candle_core::{Shape, Storage, Tensor};

/// The op's tensors, in any layout.
#[derive(Clone, Debug)]
pub(crate) struct Operands {
    /// The lower end of `x`, or `x` itself for the point op.
    pub lower: Tensor,
    /// `None` for the point op.
    pub upper: Option<Tensor>,
    pub weight: Tensor,
    pub bias: Tensor,
}

impl Operands {
    pub fn new(lower: &Tensor, upper: Option<&Tensor>, weight: &Tensor, bias: &Tensor) -> Self {
        Self {
            lower: lower.clone(),
            upper: upper.cloned(),
            weight: weight.clone(),
            bias: bias.clone(),
        }
    }
}

pub(crate) struct Forward {
    /// Contiguous, of [`Problem::output_shape`](super::Problem::output_shape).
    pub output: Storage,
    /// What backward needs, in a form of the back end's own; `Some` when it was asked for.
    pub saved: Option<Tensor>,
}

/// Which gradients to compute. At least one is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Needs {
    /// Those of every end of `x`.
    pub input: bool,
    /// Those of `weight` and `bias`.
    pub weights: bool,
}

/// Contiguous gradients, each shaped like its operand, and `None` where not needed.
#[derive(Default)]
pub(crate) struct Gradients {
    pub lower: Option<Storage>,
    pub upper: Option<Storage>,
    pub weight: Option<Storage>,
    pub bias: Option<Storage>,
}

/// A contiguous tensor outside the graph.
pub(crate) fn untracked(storage: Storage, shape: impl Into<Shape>) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), false)
}
