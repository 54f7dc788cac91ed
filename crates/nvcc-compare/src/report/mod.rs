//! Everything that a run finds, in the form that `--json` stores, and the limits on it.
//!
//! Within a version, fields may be added (with a default) but never changed or removed.

mod earlier;
pub mod gate;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::analyse::figures::Kernel;
use crate::analyse::profiles::ProfiledKernel;
use crate::analyse::timings::{Time, Timings};
use crate::read::Selection;
use crate::read::build::Build;
use crate::read::files::parse_versioned;
use crate::read::measured::Measured;

const VERSION: u32 = 1;

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Report {
    pub version: u32,
    /// A column for each build.
    pub toolchains: Vec<Toolchain>,
    pub kernels: Vec<Kernel>,
    pub profiles: Vec<ProfiledKernel>,
    /// From `--measured`.
    pub measured: Option<Measured>,
    pub notes: Vec<String>,
    /// From `--run`.
    #[serde(default)]
    pub timings: Option<Timings>,
    /// Runs that failed, and profiles that hold an error. No limit on times can pass with one.
    #[serde(default)]
    pub faults: Vec<String>,
    /// The machine code, in the order of `toolchains`. The first release did not save it.
    #[serde(default)]
    pub builds: Vec<Build>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Toolchain {
    pub name: String,
    pub compiler: String,
    /// The toolchain that it is judged against.
    #[serde(default)]
    pub reference: Option<String>,
    /// It comes from an earlier report, to be compared with. Limits on resources leave it out.
    #[serde(default)]
    pub is_saved: bool,
}

impl Report {
    pub fn new() -> Self {
        Self { version: VERSION, ..Self::default() }
    }

    pub fn from_json(text: &str) -> Result<Self> {
        let parse = || {
            let mut report: Self = parse_versioned(text, VERSION)?;
            report.builds.iter().try_for_each(Build::check)?;
            // In the first release, the first toolchain was every other's reference.
            if let Some((first, others)) = report.toolchains.split_first_mut() {
                for toolchain in others.iter_mut().filter(|_| report.builds.is_empty()) {
                    toolchain.reference.get_or_insert_with(|| first.name.clone());
                }
            }
            anyhow::Ok(report)
        };
        parse().context("not a report saved by --json")
    }

    pub fn set_builds(&mut self, builds: Vec<Build>) {
        let column = |build: &Build| Toolchain {
            name: build.name.clone(),
            compiler: build.compiler.clone(),
            reference: build.reference.map(|index| builds[index].name.clone()),
            is_saved: build.is_saved,
        };
        self.toolchains = builds.iter().map(column).collect();
        self.builds = builds;
    }

    /// Applies `--kernel` to a saved report.
    pub fn select(&mut self, selection: &Selection) -> Result<()> {
        let timed =
            self.timings.iter().flat_map(|timings| &timings.kernels).map(|timed| &timed.name);
        let profiled = self.profiles.iter().map(|kernel| &kernel.name);
        let names = self.kernels.iter().map(|kernel| &kernel.name).chain(timed).chain(profiled);
        if !selection.0.is_empty() && !names.clone().any(|name| selection.includes(name)) {
            return Err(selection.matches_none(names.map(String::as_str)));
        }
        self.kernels.retain(|kernel| selection.includes(&kernel.name));
        self.profiles.retain(|kernel| selection.includes(&kernel.name));
        if let Some(timings) = &mut self.timings {
            timings.kernels.retain(|timed| selection.includes(&timed.name));
        }
        for build in &mut self.builds {
            build.kernels.retain(|kernel| selection.includes(&kernel.entry.name.short));
        }
        Ok(())
    }

    /// The analysis of the machine code that a time is of.
    pub fn code_of(&self, time: &Time) -> Option<&Kernel> {
        let arch = self.timings.as_ref()?.gpu.arch;
        let has_it = |kernel: &&Kernel| {
            kernel.under(&time.toolchain).is_some_and(|figures| figures.symbol == time.symbol)
        };
        // A GPU runs the newest code that is not newer than itself.
        let candidates = self
            .kernels
            .iter()
            .filter(has_it)
            .filter(|kernel| kernel.arch.is_none_or(|own| own <= arch));
        candidates.max_by_key(|kernel| kernel.arch)
    }
}
