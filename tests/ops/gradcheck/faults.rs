//! A table of deliberately wrong ops. Each is `x³`, or the sum of it, with one fault.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Result, Shape, Tensor, bail};
use candle_logsumexp_bound::{GradCheck, GradChecker};

use crate::support::values;

/// Where forward looks for each element.
type Reads = fn(&Layout) -> Result<Vec<usize>>;
/// From `x` and the incoming gradient, broadcast to its shape, to the gradient.
type Backward = fn(&Tensor, &Tensor) -> Result<Tensor>;

#[derive(Clone, Copy)]
struct Cube {
    reads: Reads,
    backward: Backward,
    sums: bool,
}

impl CustomOp1 for Cube {
    fn name(&self) -> &'static str {
        "cube"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let read = |at: usize| match storage {
            CpuStorage::F32(all) => f64::from(all[at]),
            _ => storage.as_slice::<f64>().unwrap()[at],
        };
        let cubes = (self.reads)(layout)?.into_iter().map(|at| read(at).powi(3));
        let (result, shape): (Vec<f64>, Shape) = match self.sums {
            true => (vec![cubes.sum()], ().into()),
            false => (cubes.collect(), layout.shape().clone()),
        };
        let result =
            CpuStorage::F64(result).to_dtype(&Layout::contiguous(&shape), storage.dtype())?;
        Ok((result, shape))
    }

    fn bwd(&self, x: &Tensor, _: &Tensor, grad: &Tensor) -> Result<Option<Tensor>> {
        (self.backward)(&x.detach(), &grad.broadcast_as(x.shape())?).map(Some)
    }
}

fn by_strides(layout: &Layout) -> Result<Vec<usize>> {
    let (&[rows, columns], &[down, across]) = (layout.dims(), layout.stride()) else {
        bail!("rank")
    };
    let at = |k| layout.start_offset() + k / columns * down + k % columns * across;
    Ok((0..rows * columns).map(at).collect())
}

fn right(x: &Tensor, grad: &Tensor) -> Result<Tensor> {
    (x.sqr()? * 3.0)? * grad
}

/// `x` as a backward that assumes a contiguous tensor would see it.
fn as_if_contiguous(x: &Tensor) -> Result<Tensor> {
    if x.stride()[0] < x.stride()[1] { x.t()?.reshape(x.shape()) } else { Ok(x.clone()) }
}

const WRONG_BACKWARDS: [(&str, Backward); 16] = [
    ("ignores the incoming gradient", |x, _| x.sqr()? * 3.0),
    ("only tests it for zero", |x, g| right(x, &g.ne(0.0)?.to_dtype(x.dtype())?)),
    ("loses its sign", |x, g| right(x, &g.abs()?)),
    ("drops its negative part", |x, g| right(x, &g.relu()?)),
    ("applies it twice", |x, g| right(x, &g.sqr()?)),
    ("clips it", |x, g| right(x, &g.clamp(-100.0, 100.0)?)),
    ("drops it when small", |x, g| right(x, &(g * g.abs()?.gt(1e-5)?.to_dtype(x.dtype())?)?)),
    ("divides by it", |x, g| right(x, &g.sqr()?)? / g),
    ("adds a little to it", |x, g| right(x, &(g + 1e-7)?)),
    ("is 1% off", |x, g| right(x, g)? * 1.01),
    ("has the wrong sign", |x, g| right(x, g)?.neg()),
    ("is zero", |x, _| x.zeros_like()),
    ("has the wrong power", |x, g| (x * 3.0)? * g),
    ("is transposed", |x, g| right(x, g)?.t()?.reshape(x.shape())),
    ("is wrong for negative inputs", |x, g| right(x, g)? * x.sign()?),
    ("ignores strides", |x, g| right(&as_if_contiguous(x)?, g)),
];

const WRONG_READS: [(&str, Reads); 3] = [
    ("ignores strides", |layout| {
        Ok((layout.start_offset()..).take(layout.shape().elem_count()).collect())
    }),
    ("ignores the offset", |layout| {
        Ok(by_strides(layout)?.iter().map(|at| at - layout.start_offset()).collect())
    }),
    ("assumes no gaps", |layout| match layout.is_fortran_contiguous() {
        true => by_strides(layout),
        false => Ok((layout.start_offset()..).take(layout.shape().elem_count()).collect()),
    }),
];

/// Checks the op, alone and as a loss, in both dtypes and modes, and with its result scaled.
fn for_each_check(reads: Reads, backward: Backward, visit: impl Fn(bool, &GradCheck, String)) {
    let x = Tensor::new(&[[0.3, -1.2, 0.7], [1.5, -0.4, 0.9]], &Device::Cpu).unwrap();
    for dtype in [DType::F64, DType::F32] {
        let whole = GradChecker::default().dtype(dtype);
        for checker in [whole, whole.directions(4)] {
            for (sums, scale) in
                [(false, 1.0), (true, 1.0), (false, 1e-12), (true, 1e-12), (true, 1e9)]
            {
                // The scale is outside the graph's gradient, so the op meets the checker's own.
                let op = Scaled(Cube { reads, backward, sums }, scale);
                let worst =
                    checker.check(|x| x[0].apply_op1(op), std::slice::from_ref(&x)).unwrap();
                let what = format!("{checker:?}, sums: {sums}, scale {scale:e}: {worst}");
                visit(worst.passes(checker.tolerance()), &worst, what);
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Scaled(Cube, f64);

impl CustomOp1 for Scaled {
    fn name(&self) -> &'static str {
        "scaled-cube"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let (result, shape) = self.0.cpu_fwd(storage, layout)?;
        Ok((result.affine(&Layout::contiguous(&shape), self.1, 0.0)?, shape))
    }

    fn bwd(&self, x: &Tensor, y: &Tensor, grad: &Tensor) -> Result<Option<Tensor>> {
        self.0.bwd(x, y, grad)?.map(|gradient| gradient * self.1).transpose()
    }
}

#[test]
fn the_right_op_passes() {
    for_each_check(by_strides, right, |passes, worst, what| {
        assert!(passes && worst.refused_layouts == 0, "{what}");
    });
}

#[test]
fn every_wrong_backward_fails() {
    for (fault, backward) in WRONG_BACKWARDS {
        for_each_check(by_strides, backward, |passes, _, what| assert!(!passes, "{fault}: {what}"));
    }
}

#[test]
fn every_forward_that_misreads_a_layout_fails() {
    for (fault, reads) in WRONG_READS {
        for_each_check(reads, right, |passes, worst, what| {
            assert!(!passes && worst.probe.is_some(), "{fault}: {what}");
        });
    }
}

#[test]
fn refusing_a_layout_is_no_fault() {
    let refuses: Reads =
        |layout| if layout.is_contiguous() { by_strides(layout) } else { bail!("strided") };
    let panics: Reads =
        |layout| Ok(layout.contiguous_offsets().map(|(a, b)| a..b).unwrap().collect());
    for reads in [refuses, panics] {
        for_each_check(reads, right, |passes, worst, what| {
            assert!(passes && worst.refused_layouts == 2, "{what}");
        });
    }
}

/// Right for every one-hot gradient, of any sign and size.
#[test]
fn a_backward_that_keeps_only_the_largest_incoming_gradient_fails() -> Result<()> {
    let backward: Backward = |x, g| {
        let most = values(g).into_iter().map(f64::abs).fold(0.0, f64::max);
        right(x, &(g * g.abs()?.ge(most)?.to_dtype(x.dtype())?)?)
    };
    let op = Cube { reads: by_strides, backward, sums: false };
    let x = Tensor::new(&[[0.3, -1.2]], &Device::Cpu)?;
    let worst = GradChecker::default().check(|x| x[0].apply_op1(op), &[x])?;
    assert!(
        !worst.passes(0.01) && worst.to_string().contains("dense incoming gradient"),
        "{worst}"
    );
    Ok(())
}
