//! Labelled images, grey or in colour.

mod cifar;
mod digits;
mod idx;
mod mnist;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::Path;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use serde::{Deserialize, Serialize};

/// Of one file, unpacked.
const MOST_BYTES: usize = 1 << 30;
const MOST_CHANNELS: usize = 4;

pub struct Dataset {
    source: String,
    pub train: Images,
    pub held_out: Images,
    pub classes: usize,
}

impl Dataset {
    /// The files at `path`, or else the digits. With `validation` above 0, that many training
    /// images take the place of the test images.
    pub fn load(path: Option<&Path>, validation: usize) -> Result<Self> {
        let source = path.map_or(digits::CREDIT.into(), |path| path.display().to_string());
        let [mut train, mut held_out] = match path {
            Some(path) if mnist::is_at(path) => mnist::load(path)?,
            // Where there is neither kind, the message comes from the MNIST family.
            Some(path) => cifar::load(path).unwrap_or_else(|| mnist::load(path))?,
            None => digits::load(),
        };
        let classes = train.classes().max(held_out.classes());
        ensure!(classes >= 2, "every label in {source} is 0, expected at least two classes");
        let all = train.len();
        ensure!(
            validation < all,
            "--validation is {validation}, expected under the {all} training images"
        );
        if validation > 0 {
            held_out = train.split_off(all - validation);
        }
        Ok(Self { source, train, held_out, classes })
    }
}

impl fmt::Display for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([channels, height, width], count) = (self.train.shape, self.train.len());
        write!(f, "{}: {count} training images of {height}×{width}", self.source)?;
        if channels > 1 { write!(f, " in {channels} channels") } else { Ok(()) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Images {
    /// Channels, height and width, which is also the order of an image's bytes.
    pub shape: [usize; 3],
    /// The pixel value that stands for 1.
    pub white: u8,
    pixels: Vec<u8>,
    pub labels: Vec<u8>,
}

/// What a model and its checkpoint need to know of the training images.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Summary {
    sides: [usize; 2],
    pub classes: usize,
    mean: f64,
    deviation: f64,
    /// Each channel's mean and deviation, or none for grey images.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    channels: Vec<(f64, f64)>,
    pub checksum: u32,
}

impl Summary {
    pub fn shape(&self) -> [usize; 3] {
        [self.channels.len().max(1), self.sides[0], self.sides[1]]
    }

    /// Each channel's mean and deviation.
    pub fn moments(&self) -> Vec<(f64, f64)> {
        if self.channels.is_empty() {
            vec![(self.mean, self.deviation)]
        } else {
            self.channels.clone()
        }
    }

    pub fn check(&self) -> Result<()> {
        for (mean, deviation) in self.moments() {
            ensure!(
                (0.0..=1.0).contains(&mean) && (1e-6..=1.0).contains(&deviation),
                "the pixels' mean is {mean:?} and their deviation {deviation:?}, expected 0 to 1 \
                 and 1e-6 to 1"
            );
        }
        Ok(())
    }
}

impl Images {
    pub fn len(&self) -> usize {
        self.labels.len()
    }

    pub fn classes(&self) -> usize {
        self.labels.iter().max().map_or(0, |&label| usize::from(label) + 1)
    }

    fn image_bytes(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn split_off(&mut self, at: usize) -> Self {
        let pixels = self.pixels.split_off(at * self.image_bytes());
        Self { pixels, labels: self.labels.split_off(at), ..*self }
    }

    /// The mean and deviation of every `step`th plane of pixels, from the `first`.
    fn moments(&self, first: usize, step: usize) -> (f64, f64) {
        let planes = self.pixels.chunks(self.shape[1] * self.shape[2]).skip(first).step_by(step);
        let (mut sum, mut squares) = (0, 0);
        for pixel in planes.flatten().map(|&pixel| u64::from(pixel)) {
            (sum, squares) = (sum + pixel, squares + pixel * pixel);
        }
        let (count, white) = ((self.pixels.len() / step) as f64, f64::from(self.white));
        let mean = sum as f64 / count / white;
        (mean, (squares as f64 / count / (white * white) - mean * mean).max(1e-6).sqrt())
    }

    pub fn summary(&self, classes: usize) -> Summary {
        let ([channels, height, width], (mean, deviation)) = (self.shape, self.moments(0, 1));
        let channels = (0..channels).filter(|_| channels > 1).map(|c| self.moments(c, channels));
        let mut crc = flate2::Crc::new();
        crc.update(&self.pixels);
        crc.update(&self.labels);
        let (sides, channels, checksum) = ([height, width], channels.collect(), crc.sum());
        Summary { sides, classes, mean, deviation, channels, checksum }
    }

    /// `[N, C·H·W]` of u8.
    pub fn bytes(&self, device: &Device) -> Result<Tensor> {
        Ok(Tensor::from_slice(&self.pixels, (self.len(), self.image_bytes()), device)?)
    }

    /// Pixels `[B, C, H, W]` in [0, 1], and labels `[B]`.
    pub fn batches(&self, size: usize, device: &Device) -> Result<Vec<(Tensor, Tensor)>> {
        let [channels, height, width] = self.shape;
        let batch = |(pixels, labels): (&[u8], &[u8])| {
            let pixels =
                Tensor::from_slice(pixels, (labels.len(), channels, height, width), device)?;
            let labels = Tensor::from_iter(labels.iter().copied().map(u32::from), device)?;
            Ok(((pixels.to_dtype(DType::F32)? / f64::from(self.white))?, labels))
        };
        self.pixels
            .chunks(size * self.image_bytes())
            .zip(self.labels.chunks(size))
            .map(batch)
            .collect()
    }
}
