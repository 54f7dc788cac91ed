//! The benchmark's command line.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, value_parser};
use cuda_toolchains::Arch;

use crate::sets::{self, Entry};
use crate::{case, shapes};

fn notation() -> String {
    format!(
        "Sets: {}.\n\nA case is a shape, then settings, as in `wide,t=0.01` or `64x8x8,image=9,bf16`.\n\
         Shapes: {}.\nNames: {}.\nSettings: {}.",
        sets::NAMES.join(", "),
        shapes::NOTATION,
        shapes::NAMED.map(|(name, _)| name).join(", "),
        case::SETTINGS,
    )
}

/// Checks the op against the CPU, and then times it on the GPU.
#[derive(Parser)]
#[command(name = "gpu", after_help = notation())]
pub struct Cli {
    /// What to time [default: every set]
    #[arg(value_name = "SET_OR_CASE")]
    cases: Vec<String>,
    /// Keep the cases whose names contain this
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// Releases to time in turns, such as 12.4,13.0 or all [default: the newest that loads]
    #[arg(long, value_name = "RELEASES", value_delimiter = ',')]
    pub variant: Vec<String>,
    /// Time the older variants only on these cases
    #[arg(long, value_name = "CASE", num_args = 1..)]
    pub compare: Vec<String>,
    /// Also force these rows or families of the kernel table, or `direct`; or `all` that fit each case
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub row: Vec<String>,
    /// Have the driver assemble the kernels from PTX
    #[arg(long)]
    pub via_ptx: bool,
    /// Also list each pass's kernels with their times, through CUPTI
    #[arg(long)]
    pub kernels: bool,
    /// How long to go on repeating each pass
    #[arg(long, value_name = "MS", default_value_t = 15, value_parser = value_parser!(u64).range(1..=60_000))]
    pub budget_ms: u64,
    /// Also time kernels/baseline.cu on `wide`
    #[arg(long)]
    pub baseline: bool,
    /// Also time the published kernel on `wide`: its source, or the folder of --compile-for
    #[arg(long, value_name = "PATH")]
    pub published: Option<PathBuf>,
    /// Only compile the published kernel for this architecture, into --out
    #[arg(long, value_name = "ARCH", requires = "published")]
    pub compile_for: Option<Arch>,
    /// Also time the peers, with this Python, which has PyTorch, Triton and JAX
    #[arg(long, value_name = "PYTHON")]
    pub peers: Option<PathBuf>,
    /// Time the peers and no case, and add them to the results.json that --out may hold
    #[arg(long, requires = "peers", conflicts_with_all = ["cases", "filter", "baseline", "published"])]
    pub only_peers: bool,
    /// Let the peers compile, but time nothing until standard input ends
    #[arg(long)]
    pub wait: bool,
    /// The folder for results.json, and for the measured.json that nvcc-compare reads
    #[arg(long, value_name = "FOLDER", default_value = env!("CARGO_TARGET_TMPDIR"))]
    pub out: PathBuf,
    /// Time the real cases, not a few tiny ones. `cargo bench` passes this
    #[arg(long)]
    pub bench: bool,
}

impl Cli {
    pub fn entries(&self, is_trial: bool) -> Result<Vec<Entry>> {
        let mut entries = match (&self.cases[..], is_trial) {
            _ if self.only_peers => Vec::new(),
            ([], true) => sets::select(&sets::TRIAL)?,
            ([], false) => sets::select(&sets::NAMES)?,
            (cases, _) => sets::select(cases)?,
        };
        if let Some(text) = &self.filter {
            entries.retain(|entry| entry.case.name.contains(text));
            ensure!(!entries.is_empty(), "--filter is '{text}', which no case's name contains");
        }
        Ok(entries)
    }
}
