//! The field's standard network, against PyTorch. `tests/fixtures/make_cnn7.py` made the fixture.

use candle_core::{DType, Device, Result};
use candle_logsumexp_bound::{Interval, nn};
use candle_nn::{Activation, Conv2dConfig, ModuleT, VarBuilder, VarMap};

use super::assert_near;
use crate::support::*;

const FIXTURE: &[u8] = include_bytes!("../../fixtures/cnn7.safetensors");
const EPSILON: f64 = 8.0 / 255.0;

fn cnn7(standardise: nn::Standardise, vb: &VarBuilder) -> Result<nn::Classifier> {
    let (mut body, mut inputs) = (nn::seq().push(standardise), 3);
    for (block, (outputs, stride)) in
        [(4, 1), (4, 1), (8, 2), (8, 1), (8, 1)].into_iter().enumerate()
    {
        let config = Conv2dConfig { stride, padding: 1, ..Default::default() };
        body = body
            .push(candle_nn::conv2d(inputs, outputs, 3, config, vb.pp(3 * block))?)
            .push(nn::batch_norm(outputs, Default::default(), vb.pp(3 * block + 1))?)
            .push(Activation::Relu);
        inputs = outputs;
    }
    let body = body
        .push(nn::Flatten)
        .push(candle_nn::linear(8 * 4 * 4, 16, vb.pp(16))?)
        .push(nn::batch_norm(16, Default::default(), vb.pp(17))?)
        .push(Activation::Relu);
    nn::Classifier::new(body, candle_nn::linear(16, 10, vb.pp(19))?)
}

#[test]
fn a_cnn7_from_pytorch_has_pytorchs_logits_bounds_and_certificates() -> Result<()> {
    for device in devices() {
        let file = candle_core::safetensors::load_buffer(FIXTURE, &device)?;
        let vb = VarBuilder::from_slice_safetensors(FIXTURE, DType::F32, &device)?;
        let model = cnn7(nn::Standardise::new(&file["mean"], &file["deviation"])?, &vb)?;
        let logits = model.forward_t(&file["pixels"], false)?;
        assert_near("logits", &values(&logits), &values(&file["logits"]), 1e-4);

        let x = Interval::around_outward(&file["pixels"], EPSILON)?.clamp(0.0, 1.0)?;
        let expected = values(&file["worst"]);
        let worst = values(&model.worst_case_logits(&x, &file["labels"], nn::Mode::Outward)?);
        assert_near("worst-case logits", &worst, &expected, 1e-3);
        assert!(worst.iter().zip(&expected).all(|(ours, exact)| ours >= exact));

        let holds = |row: &[f64]| u8::from(row.iter().all(|&margin| margin <= 0.0));
        let certified: Vec<u8> = expected.chunks(10).map(holds).collect();
        assert!(certified.contains(&0) && certified.contains(&1));
        assert_eq!(model.certified(&x, &file["labels"])?.to_vec1::<u8>()?, certified);
    }
    Ok(())
}

#[test]
fn a_training_step_has_pytorchs_loss_gradient_and_running_variance() -> Result<()> {
    for device in devices() {
        let file = candle_core::safetensors::load_buffer(FIXTURE, &Device::Cpu)?;
        let load = |name: &str| file[name].to_dtype(DType::F64)?.to_device(&device);
        let vars = VarMap::new();
        let standardise = nn::Standardise::new(&load("mean")?, &load("deviation")?)?;
        let model = cnn7(standardise, &nn::seeded(&vars, 0, DType::F64, &device))?;
        let vars = vars.data().lock().unwrap();
        vars.iter().try_for_each(|(name, variable)| variable.set(&load(name)?))?;

        let x = Interval::around(&load("pixels")?, EPSILON)?.clamp(0.0, 1.0)?;
        let loss = model.robust_loss(&x, &file["labels"].to_device(&device)?, nn::Mode::Train)?;
        let gradients = loss.backward()?;
        let gradient = gradients.get(&vars["0.weight"]).unwrap();
        for (name, ours) in
            [("loss", &loss), ("gradient", gradient), ("next_running_var", &vars["4.running_var"])]
        {
            assert_near(name, &values(ours), &values(&file[name]), 1e-10);
        }
    }
    Ok(())
}
