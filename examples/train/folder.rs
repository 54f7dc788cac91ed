//! The folder that a run writes to.

use std::fs::{self, OpenOptions};
use std::path::PathBuf;

use anyhow::{Context, Result};

pub const ACCURACY_CHART: &str = "accuracy.svg";
pub const TRAINING_CHART: &str = "training.svg";
pub const PREDICTIONS: &str = "predictions.safetensors";

pub struct Folder(PathBuf);

impl Folder {
    /// Makes the folder and tries writing to it, so that a fault shows before the work is done.
    pub fn open(path: PathBuf, with_predictions: bool) -> Result<Self> {
        let writable = fs::create_dir_all(&path).and_then(|()| tempfile::tempfile_in(&path));
        writable.with_context(|| format!("cannot write to --out {}", path.display()))?;
        let predictions = with_predictions.then_some(PREDICTIONS);
        for name in [ACCURACY_CHART, TRAINING_CHART].into_iter().chain(predictions) {
            let file = path.join(name);
            if file.exists() {
                let writable = OpenOptions::new().append(true).open(&file);
                writable.with_context(|| format!("cannot write to {} in --out", file.display()))?;
            }
        }
        Ok(Self(path))
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn checkpoint(&self) -> PathBuf {
        self.file("checkpoint.safetensors")
    }
}
