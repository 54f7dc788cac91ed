//! A large case whose samples and outputs repeat those of a small one.
//!
//! The reference then runs on the small case alone, and still gives every entry of the large one's
//! results, with its tolerance. The periods are odd, so no tile's size is a multiple of one.

use crate::support::*;

pub struct Periodic {
    pub small: Case,
    pub batch: usize,
    /// In each group.
    pub outputs: usize,
}

/// `source`, as rows of equal length, in the order of `rows`.
fn pick_rows(source: &[f64], count: usize, rows: impl Iterator<Item = usize>) -> Vec<f64> {
    let len = source.len() / count;
    rows.flat_map(|row| &source[row * len..][..len]).copied().collect()
}

impl Periodic {
    pub fn large(&self) -> Case {
        let small = &self.small;
        Case {
            x_shape: [&[self.batch], &small.x_shape[1..]].concat(),
            channels_out: small.groups * self.outputs,
            lower: self.like_x(&small.lower),
            upper: self.like_x(&small.upper),
            weight: self.like_weight(&small.weight),
            bias: self.like_weight(&small.bias),
            incoming: small.incoming.each_ref().map(|incoming| self.like_output(incoming)),
            ..small.clone()
        }
    }

    /// The gradient of `x` counts each of the small case's outputs as often as it is repeated, and
    /// that of the weights each sample.
    pub fn expected(&self) -> Expected {
        let (samples, channels) = (self.small.x_shape[0], self.small.channels_out);
        let repeats = |index: usize, period: usize, len: usize| (len - index).div_ceil(period);
        let period = channels / self.small.groups;
        let for_x = self.weighted(|_, channel| repeats(channel % period, period, self.outputs));
        let for_weights = self.weighted(|sample, _| repeats(sample, samples, self.batch));
        let Expected { bounds, gradients: [lower, upper, ..] } = for_x;
        let Expected { gradients: [.., weight, bias], .. } = for_weights;

        let expand = |like: fn(&Self, &[f64]) -> Vec<f64>| {
            move |small: Bounded| Bounded {
                values: like(self, &small.values),
                limits: like(self, &small.limits),
            }
        };
        let [lower, upper] = [lower, upper].map(|of| of.map(expand(Self::like_x)));
        let [weight, bias] = [weight, bias].map(|of| of.map(expand(Self::like_weight)));
        let bounds = bounds.map(expand(Self::like_output));
        Expected { bounds, gradients: [lower, upper, weight, bias] }
    }

    /// The small case's results, with each incoming gradient times `count(sample, channel)`.
    fn weighted(&self, count: impl Fn(usize, usize) -> usize) -> Expected {
        let mut case = self.small.clone();
        let (channels, positions) = (case.channels_out, case.positions());
        for incoming in &mut case.incoming {
            for (row, values) in incoming.chunks_mut(positions).enumerate() {
                let count = count(row / channels, row % channels) as f64;
                values.iter_mut().for_each(|value| *value *= count);
            }
        }
        Expected::of(&case)
    }

    fn samples(&self) -> impl Iterator<Item = usize> {
        (0..self.batch).map(|sample| sample % self.small.x_shape[0])
    }

    fn channels(&self) -> impl Iterator<Item = usize> {
        let period = self.small.channels_out / self.small.groups;
        let channels = 0..self.small.groups * self.outputs;
        channels
            .map(move |channel| channel / self.outputs * period + channel % self.outputs % period)
    }

    fn like_x(&self, small: &[f64]) -> Vec<f64> {
        pick_rows(small, self.small.x_shape[0], self.samples())
    }

    fn like_weight(&self, small: &[f64]) -> Vec<f64> {
        pick_rows(small, self.small.channels_out, self.channels())
    }

    fn like_output(&self, small: &[f64]) -> Vec<f64> {
        let channels = self.small.channels_out;
        let of_sample = |sample| self.channels().map(move |channel| sample * channels + channel);
        pick_rows(small, self.small.x_shape[0] * channels, self.samples().flat_map(of_sample))
    }
}
