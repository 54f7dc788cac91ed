//! Lets a benchmark run the op's backward pass by itself, with none of autograd's additions.
//!
//! This is for the crate's own benchmarks, and may change in any release.

use std::cell::RefCell;

use candle_core::{Result, Shape, Tensor};

use super::Attached;
use crate::backend;
use crate::error::refuse;
use crate::problem::{Needs, Operands, Problem};

thread_local! {
    /// `Some` while [`record_backward`] runs.
    static RECORDED: RefCell<Option<Vec<BackwardPass>>> = const { RefCell::new(None) };
}

/// The backward pass of one call.
pub struct BackwardPass {
    problem: Problem,
    operands: Operands,
    saved: Tensor,
    needs: Needs,
}

/// Runs `forward`, which must call the op once, with a tracked argument.
pub fn record_backward<T>(forward: impl FnOnce() -> Result<T>) -> Result<(T, BackwardPass)> {
    RECORDED.set(Some(Vec::new()));
    let result = forward();
    let passes = RECORDED.take().unwrap_or_default();
    match (result?, <[_; 1]>::try_from(passes)) {
        (result, Ok([pass])) => Ok((result, pass)),
        (_, Err(passes)) => refuse!("forward made {} tracked calls, expected 1", passes.len()),
    }
}

pub(super) fn offer(op: &Attached) {
    let Attached { problem, operands, saved, needs, .. } = op;
    RECORDED.with_borrow_mut(|recorded| {
        if let Some(passes) = recorded {
            let (operands, saved) = (operands.clone(), saved.clone());
            passes.push(BackwardPass { problem: *problem, operands, saved, needs: *needs });
        }
    });
}

impl BackwardPass {
    /// The output's shape, with the upper bounds after the lower along the first axis.
    pub fn grad_shape(&self) -> Shape {
        self.problem.output_shape(&self.operands)
    }

    /// Computes the gradients for `grad`, and drops them.
    pub fn run(&self, grad: &Tensor) -> Result<()> {
        let x = &self.operands.lower;
        let is_alike = grad.dtype() == x.dtype() && grad.device().same_device(x.device());
        if *grad.shape() != self.grad_shape() || !is_alike {
            refuse!("grad is {grad:?}, expected {:?} and otherwise like {x:?}", self.grad_shape());
        }
        let grad = grad.contiguous()?;
        backend::backward(&self.problem, &self.operands, &self.saved, &grad, self.needs).map(drop)
    }
}
