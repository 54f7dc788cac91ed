//! Times the kernels that the library never runs: our obvious one, and the published one.

use std::path::Path;

use anyhow::Result;
use candle_core::Device;

use crate::agreement;
use crate::baseline::Baseline;
use crate::case::{Arguments, Case, step};
use crate::contender::Contender;
use crate::published::Published;
use crate::results::{PASSES, Yardstick};
use crate::timer::{Timer, Work};

pub const BASELINE: &str = "baseline";

/// The arguments, and the op's results for the sum of its outputs.
pub struct Expected {
    arguments: Arguments,
    results: Vec<candle_core::Tensor>,
}

impl Expected {
    pub fn new(case: &Case, device: &Device) -> Result<Self> {
        let arguments = case.track(case.arguments(device)?)?;
        let results = step(case.shape.call(&arguments, false, &case.options)?, &arguments)?;
        Ok(Self { arguments, results })
    }
}

pub fn baseline(
    expected: &Expected,
    contenders: &[Contender],
    timer: Option<&Timer>,
) -> Result<Vec<Yardstick>> {
    let mut yardsticks = Vec::new();
    for Contender { variant, code, .. } in contenders {
        let baseline = Baseline::new(*variant, &expected.arguments)?;
        let passes: [&Work; 2] = [&|| baseline.forward(), &|| baseline.backward()];
        passes.iter().try_for_each(|pass| pass())?;
        let who = format!("the baseline of {variant}");
        agreement::check(&who, &baseline.results()?, &expected.results)?;
        let Some(timer) = timer else { continue };
        for (pass, timing) in PASSES.into_iter().zip(timer.launches(&passes)?) {
            let (compiler, code) = (variant.to_string(), code.to_string());
            let (name, pass) = (BASELINE.into(), pass.into());
            yardsticks.push(Yardstick { name, pass, compiler, code, timing });
        }
    }
    Ok(yardsticks)
}

/// `folder` holds what [`crate::published::compile`] wrote.
pub fn published(
    expected: &Expected,
    folder: &Path,
    timer: Option<&Timer>,
) -> Result<Vec<Yardstick>> {
    let builds = Published::load_all(folder, &expected.arguments, &expected.results[..2])?;
    let mut passes: Vec<Box<Work>> = Vec::new();
    for published in &builds {
        published.backward()?;
        let who = format!("{} of {}", published.build.name, published.build.compiler);
        agreement::check(&who, published.gradients(), &expected.results[2..])?;
        passes.push(Box::new(|| published.backward()));
    }
    let Some(timer) = timer else { return Ok(Vec::new()) };
    let timings = timer.launches(&passes.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
    let yardsticks =
        builds.iter().zip(timings).map(|(Published { build, .. }, timing)| Yardstick {
            name: build.name.clone(),
            pass: PASSES[1].into(),
            compiler: build.compiler.clone(),
            code: format!("{} cubin", build.arch),
            timing,
        });
    Ok(yardsticks.collect())
}
