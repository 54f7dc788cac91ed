//! One safetensors file that holds a run: its tensors, and its settings and history as JSON.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_logsumexp_bound::nn;
use candle_nn::VarBuilder;
use safetensors::SafeTensors;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::model::Model;
use crate::settings::Settings;

/// Means over an epoch's batches, at the radius of each.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Epoch {
    pub loss: f64,
    pub certified: f64,
    /// The last batch's radius.
    pub epsilon: f64,
    pub seconds: f64,
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { loss, certified, epsilon, .. } = self;
        write!(f, "loss {loss:.3}, {:.1}% certified at ε = {epsilon:.3}", 100.0 * certified)
    }
}

pub struct Checkpoint {
    pub settings: Settings,
    pub history: Vec<Epoch>,
    /// The model's, and the optimiser's.
    pub tensors: HashMap<String, Tensor>,
}

impl Checkpoint {
    /// The network, with weights that take no gradient.
    pub fn model(&self, device: &Device) -> Result<nn::Classifier> {
        let weights = VarBuilder::from_tensors(self.tensors.clone(), DType::F32, device);
        Ok(Model::build(&self.settings, &weights)?.classifier)
    }

    /// Whenever the process or the machine stops, `path` holds the old file or the new one, whole.
    pub fn write(&self, path: &Path) -> Result<()> {
        let write = || -> Result<()> {
            let version = if self.settings.fits_version_1() { "1" } else { "2" };
            let metadata = HashMap::from([
                ("version".into(), version.into()),
                ("settings".into(), json!(self.settings).to_string()),
                ("history".into(), json!(self.history).to_string()),
            ]);
            let partial = path.with_extension(format!("{}.partial", std::process::id()));
            let mut file = fs::File::create(&partial)?;
            let partial = tempfile::TempPath::try_from_path(partial)?;
            file.write_all(&safetensors::serialize(&self.tensors, Some(metadata))?)?;
            file.sync_all()?;
            Ok(partial.persist(path)?)
        };
        write().with_context(|| format!("cannot save {}", path.display()))
    }

    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            ensure!(fs::metadata(path)?.is_file(), "it is not a file");
            let bytes = fs::read(path)?;
            let (_, header) =
                SafeTensors::read_metadata(&bytes).context("it is not a whole safetensors file")?;
            let field = |name: &str| {
                let value = header.metadata().as_ref().and_then(|fields| fields.get(name));
                value.with_context(|| format!("it has no {name}, so this example did not write it"))
            };
            let version = field("version")?;
            ensure!(
                version == "1" || version == "2",
                "its version is {version:?}, expected 1 or 2: upgrade"
            );
            let checkpoint = Self {
                settings: serde_json::from_str(field("settings")?).context("its settings")?,
                history: serde_json::from_str(field("history")?).context("its history")?,
                tensors: candle_core::safetensors::load_buffer(&bytes, &Device::Cpu)?,
            };
            checkpoint.check().map(|()| checkpoint)
        };
        read().with_context(|| format!("cannot read the checkpoint {}", path.display()))
    }

    /// Refuses values that no run writes, which would give a wrong report or an endless chart.
    fn check(&self) -> Result<()> {
        self.settings.check().context("its settings")?;
        let (done, epochs) = (self.history.len(), self.settings.epochs);
        ensure!(done <= epochs, "its history has {done} epochs, expected at most {epochs}");
        for (number, epoch) in (1..).zip(&self.history) {
            let figures = [epoch.loss, epoch.certified, epoch.epsilon, epoch.seconds];
            ensure!(
                figures.iter().all(|&figure| (figure as f32).is_finite()),
                "epoch {number} of its history is {epoch:?}, expected figures that fit an f32"
            );
        }
        for (name, tensor) in self.tensors.iter().filter(|(_, tensor)| tensor.dtype().is_float()) {
            let is_square = name.starts_with("adam.2.") || name.ends_with("running_var");
            // A bias of −∞ masks its term.
            let is_bias = name.ends_with("bias") && !name.starts_with("adam.");
            let least = if is_square {
                0.0
            } else if is_bias {
                f32::NEG_INFINITY
            } else {
                f32::MIN
            };
            let values = tensor.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>()?;
            if let Some(at) = values.iter().position(|value| !(least..=f32::MAX).contains(value)) {
                let expected =
                    if is_square { "a finite number of at least 0" } else { "a finite number" };
                bail!("its tensor {name} holds {} at index {at}, expected {expected}", values[at]);
            }
        }
        Ok(())
    }
}
