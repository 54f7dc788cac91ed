//! One node of candle's graph, for a result that is already computed.

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, Layout, Result, Shape, Storage,
    Tensor,
};

use super::super::ready::{Ready, forward_from_ready};
use crate::problem::untracked;

type Gradient = Option<Tensor>;

/// Makes a tensor of `output` that depends on up to three `inputs`.
///
/// `backward` gets a contiguous gradient, and which inputs need theirs.
pub(super) fn attach<B>(
    inputs: [Option<&Tensor>; 3],
    output: Storage,
    shape: impl Into<Shape>,
    backward: B,
) -> Result<Tensor>
where
    B: Fn(&Tensor, [bool; 3]) -> Result<[Gradient; 3]> + Send + Sync + 'static,
{
    let inputs = inputs.map(|input| input.filter(|input| input.track_op()));
    let needed = inputs.map(|input| input.is_some());
    let node = |output, shape| Node { output: Ready::new(output, shape), needed, backward };
    match inputs.into_iter().flatten().collect::<Vec<_>>()[..] {
        [] => Ok(untracked(output, shape)),
        [a] => a.apply_op1(node(output, shape.into())),
        [a, b] => a.apply_op2(b, node(output, shape.into())),
        [a, b, c, ..] => a.apply_op3(b, c, node(output, shape.into())),
    }
}

struct Node<B> {
    output: Ready,
    needed: [bool; 3],
    backward: B,
}

impl<B: Fn(&Tensor, [bool; 3]) -> Result<[Gradient; 3]>> Node<B> {
    /// The gradients of the tracked inputs, which are the custom op's arguments, in order.
    fn gradients(&self, grad: &Tensor) -> Result<(Gradient, Gradient, Gradient)> {
        let all = (self.backward)(&grad.detach().contiguous()?, self.needed)?;
        let mut tracked = all.into_iter().zip(self.needed).filter(|(_, needed)| *needed);
        Ok([(); 3].map(|()| tracked.next().and_then(|(gradient, _)| gradient)).into())
    }
}

const NAME: &str = "interval-layer";

impl<B: Fn(&Tensor, [bool; 3]) -> Result<[Gradient; 3]>> CustomOp1 for Node<B> {
    fn name(&self) -> &'static str {
        NAME
    }

    forward_from_ready!(output; a);

    fn bwd(&self, _: &Tensor, _: &Tensor, grad: &Tensor) -> Result<Gradient> {
        Ok(self.gradients(grad)?.0)
    }
}

impl<B: Fn(&Tensor, [bool; 3]) -> Result<[Gradient; 3]>> CustomOp2 for Node<B> {
    fn name(&self) -> &'static str {
        NAME
    }

    forward_from_ready!(output; a, b);

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        grad: &Tensor,
    ) -> Result<(Gradient, Gradient)> {
        self.gradients(grad).map(|(a, b, _)| (a, b))
    }
}

impl<B: Fn(&Tensor, [bool; 3]) -> Result<[Gradient; 3]>> CustomOp3 for Node<B> {
    fn name(&self) -> &'static str {
        NAME
    }

    forward_from_ready!(output; a, b, c);

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        grad: &Tensor,
    ) -> Result<(Gradient, Gradient, Gradient)> {
        self.gradients(grad)
    }
}
