//! Dropout's masks.

use candle_core::{DType, Device, Result, Tensor};
use candle_logsumexp_bound::Interval;
use candle_logsumexp_bound::nn::{self, IntervalModule, Mode};
use candle_nn::{ModuleT, VarBuilder, VarMap};

use super::{builder, ends};
use crate::errors::assert_refused;
use crate::support::*;

const LEN: usize = 4000;

fn mask(layer: &nn::Dropout, device: &Device) -> Result<Vec<f64>> {
    Ok(values(&layer.forward_t(&Tensor::ones(LEN, DType::F32, device)?, true)?))
}

#[test]
fn masks_drop_their_share_and_follow_the_seed_the_name_and_the_counter() -> Result<()> {
    let masks = |device: &Device| -> Result<Vec<Vec<f64>>> {
        let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, device);
        let fresh = |seed, name| nn::dropout(0.75, seed, vb.pp(name));
        let first = fresh(0, "a")?;
        [&first, &first, &fresh(0, "b")?, &fresh(1, "c")?]
            .map(|of| mask(of, device))
            .into_iter()
            .collect()
    };
    let expected = masks(&Device::Cpu)?;
    for (at, mask) in expected.iter().enumerate() {
        assert!(mask.iter().all(|factor| [0.0, 4.0].contains(factor)));
        assert!((mask.iter().sum::<f64>() / LEN as f64 - 1.0).abs() < 0.1);
        // Independent masks keep an element together a sixteenth of the time.
        for other in &expected[..at] {
            let overlap: f64 = mask.iter().zip(other).map(|(a, b)| a * b).sum();
            assert!((overlap / LEN as f64 - 1.0).abs() < 0.25, "{overlap}");
        }
    }
    devices().iter().try_for_each(|device| masks(device).map(|found| assert_eq!(found, expected)))
}

#[test]
fn a_saved_counter_resumes_and_a_missing_one_starts_at_zero() -> Result<()> {
    let (folder, device) = (tempfile::tempdir()?, &Device::Cpu);
    let [trained, mut loaded] = [VarMap::new(), VarMap::new()];
    let layer = |vars| nn::dropout(0.5, 3, VarBuilder::from_varmap(vars, DType::F32, device));
    let (original, resumed) = (layer(&trained)?, layer(&loaded)?);
    let first = mask(&original, device)?;
    trained.save(folder.path().join("model"))?;
    loaded.load(folder.path().join("model"))?;
    assert_eq!(mask(&resumed, device)?, mask(&original, device)?);

    let other_file = builder(&[("weight", &Tensor::new(1f32, device)?)]);
    assert_eq!(mask(&nn::dropout(0.5, 3, other_file.clone())?, device)?, first);
    assert_refused(nn::dropout(1.0, 0, other_file), "p is 1");
    Ok(())
}

#[test]
fn both_ends_share_a_mask_and_evaluation_has_none() -> Result<()> {
    for device in devices() {
        let layer = nn::dropout(0.5, 0, VarBuilder::zeros(DType::F32, &device))?;
        let x = Interval::around(&Tensor::full(2f32, (4, 8), &device)?, 1.0)?;
        let y = layer.forward_interval(&x, Mode::Train)?;
        assert!(ends(&y).contains(&0.0) && ends(&y).contains(&6.0));
        assert_eq!(values(&(y.lower() * 3.0)?), values(y.upper()));
        assert_eq!(ends(&layer.forward_interval(&x, Mode::Outward)?), ends(&x));
    }
    Ok(())
}
