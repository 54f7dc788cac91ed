//! Everything that decides a run.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::architecture::Architecture;
use crate::data::Summary;

pub const MOST_EPOCHS: usize = 1_000_000;
pub const MOST_BATCH: usize = 1 << 16;
pub const MOST_CROP: usize = 8;
pub const MOST_EXCESS: f64 = 10.0;

/// The first release had none of these flags, and its checkpoints stand for their defaults.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Recipe {
    pub batch: usize,
    pub crop: usize,
    pub flip: f64,
    pub excess: f64,
    pub warm_up: f64,
}

impl Default for Recipe {
    fn default() -> Self {
        Self { batch: 256, crop: 0, flip: 0.0, excess: 1.05, warm_up: 0.0 }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Settings {
    pub layers: Architecture,
    pub epsilon: f64,
    pub epochs: usize,
    pub shift: f64,
    pub seed: u64,
    pub validation: usize,
    pub data: Summary,
    #[serde(flatten)]
    pub recipe: Recipe,
}

type Choice = (&'static str, String);

/// JSON may not bring back the last digit of an f64.
fn rounded(value: f64) -> String {
    (value as f32).to_string()
}

impl Recipe {
    fn choices(&self) -> [Choice; 5] {
        [
            ("--batch", self.batch.to_string()),
            ("--crop", self.crop.to_string()),
            ("--flip", rounded(self.flip)),
            ("--excess", rounded(self.excess)),
            ("--warm-up", rounded(self.warm_up)),
        ]
    }
}

impl Settings {
    /// What the user chose, by flag, apart from the recipe.
    fn choices(&self) -> [Choice; 7] {
        [
            ("--layers", self.layers.to_string()),
            ("--epsilon", rounded(self.epsilon)),
            ("--shift", rounded(self.shift)),
            ("--epochs", self.epochs.to_string()),
            ("--seed", self.seed.to_string()),
            ("--validation", self.validation.to_string()),
            ("--data of checksum", format!("{:08x}", self.data.checksum)),
        ]
    }

    /// Names the run's folder. A default recipe is left out, so older runs keep their folders.
    pub fn fingerprint(&self) -> u32 {
        let recipe = self.recipe.choices().into_iter().filter(|_| self.recipe != Recipe::default());
        let values: Vec<_> = self.choices().into_iter().chain(recipe).map(|(_, v)| v).collect();
        let mut crc = flate2::Crc::new();
        crc.update(values.join(" ").as_bytes());
        crc.sum()
    }

    pub fn difference_from(&self, other: &Self) -> Option<String> {
        let all = |of: &Self| of.choices().into_iter().chain(of.recipe.choices());
        let ((flag, ours), (_, theirs)) = all(self).zip(all(other)).find(|(a, b)| a != b)?;
        Some(format!("{flag} {ours}, not {theirs}"))
    }

    /// Whether the first release could have made this run.
    pub fn fits_version_1(&self) -> bool {
        let is_grey = self.data.shape()[0] == 1;
        is_grey && self.layers.is_all_logsumexp() && self.recipe == Recipe::default()
    }

    /// The limits of the flags, which settings from a file must meet too.
    pub fn check(&self) -> Result<()> {
        let Recipe { batch, crop, flip, excess, warm_up } = self.recipe;
        for (name, value, least, most) in [
            ("epsilon", self.epsilon, 0.0, 1.0),
            ("shift", self.shift, 0.0, 1.0),
            ("flip", flip, 0.0, 1.0),
            ("warm-up", warm_up, 0.0, 1.0),
            ("excess", excess, 0.0, MOST_EXCESS),
            ("epochs", self.epochs as f64, 1.0, MOST_EPOCHS as f64),
            ("batch", batch as f64, 1.0, MOST_BATCH as f64),
            ("crop", crop as f64, 0.0, MOST_CROP as f64),
        ] {
            ensure!(
                (least..=most).contains(&value),
                "--{name} is {value:?}, expected {least} to {most}"
            );
        }
        self.data.check()
    }
}
