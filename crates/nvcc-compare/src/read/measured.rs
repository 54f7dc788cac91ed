//! The file of `--measured`: times that a benchmark took on a GPU.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::files::{parse_versioned, read_limited};
use crate::text;

const VERSION: u32 = 1;

#[derive(Debug, Deserialize, Serialize)]
pub struct Measured {
    pub version: u32,
    pub gpu: String,
    pub arch: String,
    pub sms: u32,
    pub clock_khz: u64,
    pub shape: String,
    /// Units of work in one run.
    pub terms: u64,
    pub times: Vec<Time>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Time {
    pub toolchain: String,
    pub phase: String,
    /// The name or symbol of the kernel that does the work.
    pub kernel: Option<String>,
    pub median_ms: f64,
    pub p10_ms: f64,
    pub p90_ms: f64,
    pub runs: u32,
}

pub fn read(path: &Path) -> Result<Measured> {
    let parse = || {
        let measured: Measured = parse_versioned(&text::decode(&read_limited(path)?), VERSION)?;
        let Measured { sms, clock_khz, terms, .. } = measured;
        ensure!(
            measured.times.is_empty() || (sms > 0 && clock_khz > 0 && terms > 0),
            "sms, clock_khz and terms are {sms}, {clock_khz} and {terms}; all must be positive"
        );
        for Time { phase, toolchain, p10_ms, median_ms, p90_ms, .. } in &measured.times {
            ensure!(
                0.0 < *p10_ms && p10_ms <= median_ms && median_ms <= p90_ms,
                "{phase} under {toolchain} has p10_ms, median_ms and p90_ms of {p10_ms}, \
                 {median_ms} and {p90_ms}; they must be positive and in order"
            );
        }
        Ok(measured)
    };
    parse().with_context(|| format!("--measured {}", path.display()))
}
