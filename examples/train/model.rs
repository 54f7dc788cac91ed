//! Builds the network that the settings describe, and says how fast each layer learns.

use anyhow::{Context, Result, bail, ensure};
use candle_core::Tensor;
use candle_logsumexp_bound::nn::{self, IntervalModule};
use candle_logsumexp_bound::{Interval, Options};
use candle_nn::{Activation, Conv1dConfig, Conv2dConfig, Init, Module, VarBuilder};

use crate::architecture::{Layer, Window};
use crate::settings::Settings;

/// At this example's high learning rate, weights smaller than the default train a little better.
const LOGSUMEXP_WEIGHTS: Init = Init::Randn { mean: 0.0, stdev: 0.3 };
const FIRST_LOGSUMEXP_RATE: f64 = 0.2;
const LATER_LOGSUMEXP_RATE: f64 = 0.06;
const ORDINARY_RATE: f64 = 0.003;
/// candle aborts when it cannot allocate, so a mistyped layer must not get that far.
const MOST_WEIGHTS: usize = 1 << 27;
const MOST_FEATURES: usize = 1 << 18;
const MOST_FEATURES_IN_A_BATCH: usize = 1 << 28;

pub struct Model {
    pub classifier: nn::Classifier,
    /// How the names of each log-sum-exp layer's variables begin, in the network's order.
    logsumexp_layers: Vec<String>,
}

impl Model {
    /// Standardised pixels, the layers, and a linear head.
    pub fn build(settings: &Settings, vb: &VarBuilder) -> Result<Self> {
        let build = || {
            let data = &settings.data;
            let (means, deviations): (Vec<_>, Vec<_>) = data.moments().into_iter().unzip();
            let [means, deviations] = [means, deviations]
                .map(|values| Tensor::from_iter(values.iter().map(|&v| v as f32), vb.device()));
            let body = nn::seq().push(nn::Standardise::new(&means?, &deviations?)?);

            let shape = data.shape().to_vec();
            let mut builder = Builder { settings, shape, weights: 0, logsumexp_layers: Vec::new() };
            let body = builder.push_all(body, settings.layers.layers(), vb)?;
            let (body, features) = builder.dense(body, data.classes)?;
            let stdev = (3.0 * features as f64).sqrt().recip();
            let (head, init) = (vb.pp("head"), Init::Randn { mean: 0.0, stdev });
            let weight = head.get_with_hints((data.classes, features), "weight", init)?;
            // The first features barely vary, so a random bias would decide a short run's answers.
            let bias = head.get_with_hints(data.classes, "bias", candle_nn::init::ZERO)?;
            let classifier = nn::Classifier::new(body, candle_nn::Linear::new(weight, Some(bias)))?;
            anyhow::Ok(Self { classifier, logsumexp_layers: builder.logsumexp_layers })
        };
        build().with_context(|| format!("--layers {}", settings.layers))
    }

    /// The peak learning rate of the variable with this name.
    pub fn rate(&self, name: &str) -> f64 {
        match self.logsumexp_layers.iter().position(|prefix| name.starts_with(prefix)) {
            Some(0) => FIRST_LOGSUMEXP_RATE,
            Some(_) => LATER_LOGSUMEXP_RATE,
            None => ORDINARY_RATE,
        }
    }
}

struct Builder<'a> {
    settings: &'a Settings,
    /// That of one sample, after the layers so far: channels, then any spatial axes.
    shape: Vec<usize>,
    weights: usize,
    logsumexp_layers: Vec<String>,
}

fn product(sizes: &[usize]) -> usize {
    sizes.iter().fold(1, |all, &size| size.saturating_mul(all))
}

impl Builder<'_> {
    fn push_all(
        &mut self,
        mut body: nn::Sequential,
        layers: &[Layer],
        vb: &VarBuilder,
    ) -> Result<nn::Sequential> {
        for (number, layer) in layers.iter().enumerate() {
            // Normalisation would take a bias straight off again.
            let bias = !matches!(layers.get(number + 1), Some(Layer::BatchNorm { .. }));
            body =
                self.push(body, layer, bias, vb.pp(number)).with_context(|| layer.to_string())?;
        }
        Ok(body)
    }

    fn push(
        &mut self,
        body: nn::Sequential,
        layer: &Layer,
        bias: bool,
        vb: VarBuilder,
    ) -> Result<nn::Sequential> {
        // Resuming must repeat the run exactly, on a GPU too.
        let options = Options::default().deterministic(true);
        let inputs = self.shape[0];
        Ok(match *layer {
            Layer::LogSumExp { width } => {
                let (body, inputs) = self.dense(body, width)?;
                let layer = nn::logsumexp_dense(inputs, width, options, self.logsumexp(&vb))?;
                body.push(layer).push(nn::centring(width, vb)?)
            }
            Layer::LogSumExpConv { channels, window } => {
                let (config, own) = (self.convolution(channels, window, 2)?, self.logsumexp(&vb));
                let layer =
                    nn::logsumexp_conv2d(inputs, channels, window.kernel, config, options, own);
                body.push(layer?).push(nn::centring(channels, vb)?)
            }
            Layer::Linear { width } => {
                let (body, inputs) = self.dense(body, width)?;
                body.push(candle_nn::linear_b(inputs, width, bias, nn::ibp_init(vb))?)
            }
            Layer::Conv { channels, window } => {
                let config = self.convolution(channels, window, 2)?;
                let make = if bias { candle_nn::conv2d } else { candle_nn::conv2d_no_bias };
                body.push(make(inputs, channels, window.kernel, config, nn::ibp_init(vb))?)
            }
            Layer::Conv1d { channels, window } => {
                if self.shape.len() == 3 {
                    self.shape = vec![inputs, product(&self.shape[1..])];
                }
                let Conv2dConfig { stride, padding, .. } = self.convolution(channels, window, 1)?;
                let config = Conv1dConfig { stride, padding, ..Default::default() };
                let make = if bias { candle_nn::conv1d } else { candle_nn::conv1d_no_bias };
                body.push(JoinRows).push(make(
                    inputs,
                    channels,
                    window.kernel,
                    config,
                    nn::ibp_init(vb),
                )?)
            }
            Layer::BatchNorm { scale } => {
                body.push(nn::batch_norm(inputs, nn::BatchNormConfig::default().scale(scale), vb)?)
            }
            Layer::Relu => body.push(Activation::Relu),
            Layer::PRelu => body.push(candle_nn::prelu(Some(inputs), vb)?),
            Layer::MaxPool(window) => {
                self.slide(window, 0, 2)?;
                body.push(nn::MaxPool2d::new(window.kernel, window.stride)?)
            }
            Layer::AvgPool(window) => {
                self.slide(window, 0, 2)?;
                body.push(nn::AvgPool2d::new(window.kernel, window.stride)?)
            }
            Layer::Dropout(share) => {
                let mut place = flate2::Crc::new();
                place.update(vb.prefix().as_bytes());
                body.push(nn::dropout(share, self.settings.seed ^ u64::from(place.sum()), vb)?)
            }
            Layer::Residual(ref layers) => {
                let input = self.shape.clone();
                let block = self.push_all(nn::seq(), layers.layers(), &vb)?;
                ensure!(
                    self.shape == input,
                    "its output is {:?}, expected {input:?} like its input",
                    self.shape
                );
                body.push(nn::Residual::new(block))
            }
        })
    }

    fn logsumexp<'a>(&mut self, vb: &VarBuilder<'a>) -> VarBuilder<'a> {
        self.logsumexp_layers.push(format!("{}.", vb.prefix()));
        nn::weight_init(vb.clone(), LOGSUMEXP_WEIGHTS)
    }

    /// Readies `body` for a dense layer, and returns that layer's number of inputs.
    fn dense(&mut self, body: nn::Sequential, width: usize) -> Result<(nn::Sequential, usize)> {
        let input = std::mem::replace(&mut self.shape, vec![width]);
        self.check_size(product(&input))?;
        Ok((if input.len() > 1 { body.push(nn::Flatten) } else { body }, product(&input)))
    }

    fn convolution(
        &mut self,
        channels: usize,
        window: Window,
        axes: usize,
    ) -> Result<Conv2dConfig> {
        let padding = (window.kernel - 1) / 2;
        self.slide(window, padding, axes)?;
        let inputs = std::mem::replace(&mut self.shape[0], channels);
        self.check_size(product(&[inputs, window.kernel.pow(axes as u32)]))?;
        Ok(Conv2dConfig { stride: window.stride, padding, ..Default::default() })
    }

    fn slide(
        &mut self,
        Window { kernel, stride }: Window,
        padding: usize,
        axes: usize,
    ) -> Result<()> {
        let sides = &mut self.shape[1..];
        if sides.len() != axes {
            bail!("its input has {} spatial axes, expected {axes}", sides.len());
        }
        ensure!(
            sides.iter().all(|&side| side + 2 * padding >= kernel),
            "it has a kernel of {kernel}, expected one that fits its input of {sides:?}"
        );
        sides.iter_mut().for_each(|side| *side = (*side + 2 * padding - kernel) / stride + 1);
        Ok(())
    }

    /// Counts the weights of a layer whose output is `self.shape`.
    fn check_size(&mut self, fan_in: usize) -> Result<()> {
        self.weights = self.weights.saturating_add(product(&[self.shape[0], fan_in]));
        let (weights, features, batch) =
            (self.weights, product(&self.shape), self.settings.recipe.batch);
        ensure!(
            weights <= MOST_WEIGHTS && features <= MOST_FEATURES,
            "it reaches {weights} weights and {features} features in a layer, expected at most \
             {MOST_WEIGHTS} and {MOST_FEATURES}"
        );
        ensure!(
            product(&[features, batch]) <= MOST_FEATURES_IN_A_BATCH,
            "it has {features} features for each of --batch {batch}, expected at most \
             {MOST_FEATURES_IN_A_BATCH} in all"
        );
        Ok(())
    }
}

/// `[B, C, H, W]` to `[B, C, H·W]`. It does no arithmetic, so it is sound in every mode.
struct JoinRows;

impl Module for JoinRows {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        x.flatten_from(2)
    }
}

impl IntervalModule for JoinRows {
    fn forward_interval(&self, x: &Interval, _: nn::Mode) -> candle_core::Result<Interval> {
        Interval::new(self.forward(x.lower())?, self.forward(x.upper())?)
    }
}
