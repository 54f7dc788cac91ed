//! The shapes and data that are timed.

use candle_core::{DType, Device, Result, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

use crate::shapes::{self, Shape, Window};

#[derive(Clone, Copy, PartialEq)]
pub enum Data {
    /// Centres, weights and biases from [−1, 1], and a radius of 0.1.
    Uniform,
    /// Normal centres, weights and biases with a deviation of 4, wider than training leaves them.
    Trained,
    /// Half the biases are −∞.
    Masked,
    /// Every bias of every row is −1e9.
    MaskedRows,
    /// Biases from [−300, 0], so that powers pass through the subnormal range and beyond.
    Underflowing,
    /// Centres from 0 to 255, and normal weights.
    Pixels,
    /// One input of each sample, at a random place, has no upper end.
    Unbounded,
    /// The same for the last input, where the single pass finds it latest.
    UnboundedLast,
    /// One input of each sample is NaN.
    Nan,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Op {
    Bounds,
    Point,
    /// The bounds from candle's own ops.
    Composed,
}

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub shape: Shape,
    pub op: Op,
    pub dtype: DType,
    pub data: Data,
    pub temperature: f64,
}

/// Every other case's time for a term is divided by this one's.
pub const YARDSTICK: &str = "small";

pub fn all() -> Vec<Case> {
    let small = |name: &str| Case::new(&format!("small-{name}"), shapes::SMALL);
    let few = |batch| Case::new(&format!("samples-{batch}"), Shape { batch, ..shapes::SINGLE });
    let Shape { batch, inputs, outputs, .. } = shapes::SMALL;
    let strided = Window { stride: 2, ..Window::same(32, 3) };
    vec![
        Case::new(YARDSTICK, shapes::SMALL),
        Case { op: Op::Point, ..small("point") },
        Case { data: Data::Trained, ..small("trained") },
        Case { temperature: 0.01, ..small("cold") },
        Case { data: Data::Masked, ..small("masked") },
        Case { data: Data::Underflowing, ..small("underflowing") },
        Case { temperature: 1e-5, data: Data::Trained, ..small("t-1e-5") },
        Case { temperature: 1e-3, data: Data::Pixels, ..small("pixels") },
        Case { data: Data::MaskedRows, ..small("masked-rows") },
        Case { data: Data::Unbounded, ..small("infinity") },
        Case { data: Data::UnboundedLast, ..small("infinity-last") },
        Case { data: Data::Nan, ..small("nan") },
        Case { dtype: DType::F16, ..small("f16") },
        Case { dtype: DType::BF16, ..small("bf16") },
        Case { dtype: DType::F64, ..small("f64") },
        Case { shape: Shape::dense(10 * batch, inputs, outputs), ..small("10x-B") },
        Case { shape: Shape::dense(batch, 10 * inputs, outputs), ..small("10x-CI") },
        Case { shape: Shape::dense(batch, inputs, 10 * outputs), ..small("10x-CO") },
        Case::new("single", shapes::SINGLE),
        Case { data: Data::Unbounded, ..Case::new("single-infinity", shapes::SINGLE) },
        few(4),
        few(16),
        few(17),
        Case::new("classifier", shapes::CLASSIFIER),
        Case::new("tiny", shapes::TINY),
        Case { op: Op::Composed, ..Case::new("tiny-composed", shapes::TINY) },
        Case::new("conv-layer", Shape::dense(256, 32, 32).window(Window::same(28, 3))),
        Case::new("stem", shapes::STEM),
        Case::new("depthwise", shapes::DEPTHWISE),
        Case::new("depthwise-stride-2", shapes::DEPTHWISE.window(strided)),
        Case::new("wide", shapes::WIDE),
        Case::new("head", shapes::HEAD),
        Case::new("conv", shapes::CONV),
        Case { op: Op::Composed, ..small("composed") },
    ]
}

impl Case {
    pub fn new(name: &str, shape: Shape) -> Self {
        let (op, dtype, data) = (Op::Bounds, DType::F32, Data::Uniform);
        Self { name: name.into(), shape, op, dtype, data, temperature: 1.0 }
    }

    /// `lower`, `upper`, `weight` and `bias`.
    pub fn arguments(&self) -> Result<[Tensor; 4]> {
        let (x_dims, weight_dims) = (self.shape.x_dims(), self.shape.weight_dims());
        let mut rng = StdRng::seed_from_u64(0);
        let [centre, weight, bias] = [0, 1, 2].map(|argument| {
            let draw = |_| match (self.data, argument) {
                (Data::Trained, _) => 4.0 * rng.sample::<f32, _>(StandardNormal),
                (Data::Pixels, 0) => f32::from(rng.random::<u8>()),
                (Data::Pixels, 1) => rng.sample(StandardNormal),
                (Data::Masked, 2) if rng.random_bool(0.5) => f32::NEG_INFINITY,
                (Data::MaskedRows, 2) => -1e9,
                (Data::Underflowing, 2) => rng.random_range(-300.0..0.0),
                _ => rng.random_range(-1.0..1.0),
            };
            let dims = if argument == 0 { &x_dims } else { &weight_dims };
            (0..dims.iter().product()).map(draw).collect::<Vec<f32>>()
        });
        let [lower, mut upper] =
            [-0.1, 0.1].map(|radius| centre.iter().map(|x| x + radius).collect::<Vec<_>>());
        for sample in upper.chunks_mut(centre.len() / self.shape.batch) {
            let anywhere = rng.random_range(0..sample.len());
            match self.data {
                Data::Unbounded => sample[anywhere] = f32::INFINITY,
                Data::UnboundedLast => sample[sample.len() - 1] = f32::INFINITY,
                Data::Nan => sample[anywhere] = f32::NAN,
                _ => {}
            }
        }
        let tensor = |values, dims: &[usize]| {
            Tensor::from_vec(values, dims, &Device::Cpu)?.to_dtype(self.dtype)
        };
        Ok([
            tensor(lower, &x_dims)?,
            tensor(upper, &x_dims)?,
            tensor(weight, &weight_dims)?,
            tensor(bias, &weight_dims)?,
        ])
    }
}
