//! Seeded and IBP initialisation.

use std::f64::consts::TAU;

use candle_core::{DType, Device, Result, Tensor};
use candle_logsumexp_bound::nn;
use candle_nn::init::{DEFAULT_KAIMING_NORMAL, DEFAULT_KAIMING_UNIFORM};
use candle_nn::{Init, VarMap};

use super::assert_near;
use crate::errors::assert_refused;
use crate::support::*;

/// The mean and the deviation.
fn moments(tensor: &Tensor) -> [f64; 2] {
    let values = values(tensor);
    let mean = |power| values.iter().map(|x| x.powi(power)).sum::<f64>() / values.len() as f64;
    [mean(1), (mean(2) - mean(1).powi(2)).sqrt()]
}

#[test]
fn each_distribution_has_its_moments() -> Result<()> {
    let vb = nn::seeded(&VarMap::new(), 0, DType::F64, &Device::Cpu);
    for (name, init, expected) in [
        ("constant", Init::Const(3.0), [3.0, 0.0]),
        ("normal", Init::Randn { mean: 1.0, stdev: 0.5 }, [1.0, 0.5]),
        ("uniform", Init::Uniform { lo: 1.0, up: 2.0 }, [1.5, 12f64.sqrt().recip()]),
        ("Kaiming normal", DEFAULT_KAIMING_NORMAL, [0.0, 0.5]),
        ("Kaiming uniform", DEFAULT_KAIMING_UNIFORM, [0.0, 0.5]),
    ] {
        assert_near(name, &moments(&vb.get_with_hints((2000, 8), name, init)?), &expected, 0.015);
    }
    let nan = Init::Randn { mean: 0.0, stdev: f64::NAN };
    assert_refused(vb.get_with_hints(1, "bad", nan), "bad starts as");
    Ok(())
}

#[test]
fn a_variable_depends_on_its_name_but_not_on_the_order_or_the_device() -> Result<()> {
    let draw = |device: &Device, names: [&str; 2]| {
        let vb = nn::seeded(&VarMap::new(), 5, DType::F32, device);
        names.map(|name| values(&vb.get_with_hints((2, 3), name, DEFAULT_KAIMING_NORMAL).unwrap()))
    };
    let [a, b] = draw(&Device::Cpu, ["a", "b"]);
    assert_ne!(a, b);
    devices()
        .iter()
        .for_each(|device| assert_eq!(draw(device, ["b", "a"]), [b.clone(), a.clone()]));
    Ok(())
}

#[test]
fn ibp_init_changes_only_weights_and_keeps_their_names() -> Result<()> {
    let vars = VarMap::new();
    let vb = nn::ibp_init(nn::seeded(&vars, 0, DType::F32, &Device::Cpu).pp("block"));
    candle_nn::conv2d_no_bias(4, 400, 3, Default::default(), vb.pp("conv"))?;
    nn::batch_norm(2, Default::default(), vb.pp("norm"))?;
    let vars = vars.data().lock().unwrap();
    assert_near("conv", &moments(&vars["block.conv.weight"]), &[0.0, TAU.sqrt() / 36.0], 0.002);
    assert_eq!(values(&vars["block.norm.weight"]), [1.0; 2]);
    Ok(())
}
