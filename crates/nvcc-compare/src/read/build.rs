//! One side of a comparison: kernels' machine code, and where it came from.
//!
//! A saved report holds its builds, so that it can be compared with later code.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::cubin::Entry;
use super::hint::Hint;
use super::sass::Code;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Build {
    /// The heading of its column. See [`arrange`].
    pub name: String,
    /// The toolchain's release. Empty for ready machine code.
    pub toolchain: String,
    /// The set of flags that tells it from other builds, if there are several sets.
    pub flags: Option<String>,
    /// What made it, in words.
    pub compiler: String,
    pub kernels: Vec<Compiled>,
    /// The executable, if it can be run. In a saved report, relative to the report's folder.
    pub program: Option<PathBuf>,
    /// The index of the build that it is judged against.
    #[serde(skip)]
    pub reference: Option<usize>,
    /// It comes from a saved report, and is only there to be compared with.
    #[serde(skip)]
    pub is_saved: bool,
    /// The build that this is one architecture of. See [`split_by_arch`].
    pub split_from: Option<String>,
    /// The names that `--kernel` left out.
    #[serde(skip)]
    pub skipped: Vec<String>,
}

/// A kernel's machine code, and what is known about how it is launched.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Compiled {
    pub file: String,
    pub arch: u32,
    pub entry: Entry,
    pub hint: Option<Hint>,
    /// As seen on a GPU, in the launch that took longest.
    pub launch: Option<Block>,
    pub code: Code,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Block {
    pub shape: [u32; 3],
    pub dynamic_shared: u32,
}

/// The builds of one input: a ready binary, a saved report, or a source under each setting.
pub struct Version {
    pub label: String,
    pub builds: Vec<Build>,
}

impl Block {
    pub fn threads(&self) -> u32 {
        self.shape.iter().fold(1, |product, &side| side.saturating_mul(product))
    }
}

impl Build {
    pub fn absorb(&mut self, other: Self) {
        self.kernels.extend(other.kernels);
        self.skipped.extend(other.skipped);
    }

    pub fn archs(&self) -> BTreeSet<u32> {
        self.kernels.iter().map(|kernel| kernel.arch).collect()
    }

    /// Refuses a stored build with figures that no compiler gives.
    pub fn check(&self) -> Result<()> {
        for Compiled { entry, hint, launch, .. } in &self.kernels {
            entry.check()?;
            hint.iter().try_for_each(Hint::check)?;
            let threads = launch.map_or(1, |block| block.threads());
            ensure!((1..=1024).contains(&threads), "{threads} threads; expected 1 to 1024");
        }
        Ok(())
    }
}

/// Names the builds, and gives each the reference that differs from it in one way only: the same
/// setting in the first version, else the same toolchain with the first flags, else the first
/// build.
pub fn arrange(versions: Vec<Version>) -> Vec<Build> {
    let (is_alone, baseline) =
        (versions.len() == 1, versions.first().map_or(0, |v| v.builds.len()));
    let mut builds: Vec<Build> = Vec::new();
    for Version { label, builds: own } in versions {
        let has_settings = own.len() > 1;
        for mut build in own {
            let is_first_version = builds.len() < baseline;
            let earlier = || builds.iter().take(baseline).enumerate();
            let same_toolchain = || earlier().filter(|(_, e)| e.toolchain == build.toolchain);
            let twin = same_toolchain().find(|(_, earlier)| earlier.flags == build.flags);
            build.reference = twin.or(same_toolchain().next()).map(|(index, _)| index).or(Some(0));
            if builds.is_empty() || is_first_version && !is_alone {
                build.reference = None;
            }
            if build.name.is_empty() || !(is_alone || has_settings || label.is_empty()) {
                build.name.clone_from(&label);
            } else if !is_alone {
                build.name = format!("{label} {}", build.name).trim_start().into();
            }
            if builds.iter().any(|earlier| earlier.name == build.name) {
                build.name = format!("{} ({})", build.name, builds.len() + 1);
            }
            builds.push(build);
        }
    }
    builds
}

/// A lone build for several architectures becomes a build for each, to be compared side by side.
pub fn split_by_arch(builds: Vec<Build>) -> Vec<Build> {
    let [only] = &builds[..] else { return builds };
    if only.archs().len() < 2 {
        return builds;
    }
    let part = |(index, arch): (usize, u32)| Build {
        name: format!("{} sm_{arch}", only.name),
        kernels: only.kernels.iter().filter(|kernel| kernel.arch == arch).cloned().collect(),
        reference: (index > 0).then_some(0),
        split_from: Some(only.name.clone()),
        ..only.clone()
    };
    only.archs().into_iter().enumerate().map(part).collect()
}
