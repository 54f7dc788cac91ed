//! What one run of the benchmark measured, as its `results.json` holds it.

use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;
pub const PASSES: [&str; 2] = ["forward", "backward"];

/// A scheduler issues one warp's hardware exponential in 8 cycles, and an SM has four of them.
const EXPONENTIALS_PER_SM_CYCLE: f64 = 16.0;

#[derive(Deserialize, Serialize)]
pub struct Results {
    pub version: u32,
    pub card: Card,
    pub measurements: Vec<Measurement>,
    pub peers: Vec<Peer>,
    pub yardsticks: Vec<Yardstick>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Card {
    pub name: String,
    pub arch: String,
    pub sms: u32,
    /// Measured, like the next.
    pub clock_mhz: f64,
    /// Counts both the bytes read and those written.
    pub copy_bytes_per_second: f64,
}

/// One case under one variant. Pairs are forward's and backward's.
#[derive(Deserialize, Serialize)]
pub struct Measurement {
    pub set: String,
    pub case: String,
    pub shape: String,
    /// The case that this one is compared with.
    pub against: Option<String>,
    pub compiler: String,
    /// Whether a cubin ran, or the driver's translation of PTX.
    pub code: String,
    /// The row of the kernel table, if one was forced.
    pub row: Option<String>,
    pub terms: u64,
    pub exponentials: u64,
    pub least_bytes: [u64; 2],
    /// Each pass's own launches.
    pub passes: [Timing; 2],
    /// Forward and backward through candle, on the host's clock.
    pub step_ms: f64,
    /// The most memory held at once, arguments included, by the two passes and by that step.
    pub peak_bytes: [u64; 2],
    pub kernels: [Vec<Kernel>; 2],
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Timing {
    pub median_ms: f64,
    pub p10_ms: f64,
    pub p90_ms: f64,
    pub runs: usize,
    /// The clock was low in every run.
    pub throttled: bool,
}

/// All the launches of one kernel in one pass. The sizes are those of the first.
#[derive(Default, Deserialize, Serialize)]
pub struct Kernel {
    pub name: String,
    pub launches: u32,
    pub milliseconds: f64,
    pub blocks: u32,
    pub threads: u32,
    pub registers: u16,
}

/// One implementation on one case. Pairs are for forward alone, and for forward with backward.
#[derive(Deserialize, Serialize)]
pub struct Peer {
    pub case: String,
    pub name: String,
    /// Its release, or our compiler and code.
    pub version: String,
    pub milliseconds: [f64; 2],
    pub peak_bytes: [u64; 2],
}

/// One pass of a kernel that the library never runs, on the `wide` shape.
#[derive(Deserialize, Serialize)]
pub struct Yardstick {
    pub name: String,
    pub pass: String,
    pub compiler: String,
    pub code: String,
    pub timing: Timing,
}

impl Card {
    /// The larger of the time for the hardware's exponentials and the time to move the bytes.
    pub fn floor_ms(&self, measurement: &Measurement, pass: usize) -> f64 {
        let rate = EXPONENTIALS_PER_SM_CYCLE * f64::from(self.sms) * self.clock_mhz * 1e6;
        let moving = measurement.least_bytes[pass] as f64 / self.copy_bytes_per_second;
        1e3 * moving.max(measurement.exponentials as f64 / rate)
    }

    pub fn multiple_of_floor(&self, measurement: &Measurement, pass: usize) -> f64 {
        measurement.passes[pass].median_ms / self.floor_ms(measurement, pass)
    }
}

impl std::fmt::Display for Card {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, arch, sms, clock_mhz, copy_bytes_per_second } = self;
        let terabytes = copy_bytes_per_second / 1e12;
        write!(f, "{name} ({arch}, {sms} SMs) at {clock_mhz:.0} MHz, copying {terabytes:.2} TB/s")
    }
}

impl Results {
    /// The measurement that `measurement` is compared with, under the same compiler.
    pub fn base_of(&self, measurement: &Measurement) -> Option<&Measurement> {
        self.measurements.iter().find(|base| {
            Some(&base.case) == measurement.against.as_ref()
                && (&base.compiler, &base.row) == (&measurement.compiler, &measurement.row)
        })
    }
}
