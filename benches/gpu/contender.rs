//! The ways to run the op that a benchmark sets side by side.

use anyhow::{Result, ensure};
use candle_core::Device;
use candle_logsumexp_bound::Options;
use candle_logsumexp_bound::cuda::{self, LoadError, Variant};

use crate::case::Case;
use crate::rows;

#[derive(Clone)]
pub struct Contender {
    pub variant: Variant,
    pub code: cuda::Code,
    /// The row of the kernel table, if one is forced.
    pub row: Option<&'static str>,
}

impl Contender {
    /// The variants that `releases` names, newest first, or else the device's default.
    pub fn variants(device: &Device, releases: &[String], via_ptx: bool) -> Result<Vec<Self>> {
        let release =
            |variant: &Variant| format!("{}.{}", variant.version().0, variant.version().1);
        let built: Vec<String> = cuda::variants().iter().map(release).collect();
        let mut variants: Vec<Variant> = cuda::variants().iter().rev().copied().collect();
        if releases.is_empty() {
            variants = vec![cuda::default_variant(device)?];
        } else if releases != ["all"] {
            for wanted in releases {
                let built_list = built.join(", ");
                ensure!(
                    built.contains(wanted),
                    "--variant is {wanted}, expected all or {built_list}"
                );
            }
            variants.retain(|variant| releases.contains(&release(variant)));
        }
        let mut contenders = Vec::new();
        for variant in variants {
            let variant = if via_ptx { variant.via_ptx() } else { variant };
            match variant.code_on(device) {
                Ok(code) => contenders.push(Self { variant, code, row: None }),
                Err(error @ LoadError::DriverTooOld { .. }) => {
                    eprintln!("skipped {variant}: {error}");
                }
                Err(error) => return Err(error.into()),
            }
        }
        ensure!(!contenders.is_empty(), "the driver can load none of these variants");
        Ok(contenders)
    }

    /// This one, then the same with each row forced.
    pub fn with_rows(&self, wanted: &[String], case: &Case) -> Vec<Self> {
        let rows = rows::to_force(wanted, case, self.code.arch).into_iter().map(Some);
        [None].into_iter().chain(rows).map(|row| Self { row, ..self.clone() }).collect()
    }

    pub fn options(&self, options: Options) -> Options {
        let options = options.variant(self.variant);
        self.row.map_or(options, |row| options.kernel(row))
    }
}
