//! Brings a saved report's figures into a comparison with later code.
//!
//! Its machine code is modelled again, so that a change in the model is not taken for one in the
//! code. Only what cannot be worked out again is copied.

use anyhow::{Result, ensure};

use super::Report;
use crate::analyse::figures::{Figures, Kernel};
use crate::analyse::matching::match_kernels;
use crate::analyse::timings::{Timed, Timings};
use crate::read::build::Build;
use crate::read::name::Name;

impl Report {
    /// Takes the builds out, or empty ones if the report holds no machine code.
    pub fn take_builds(&mut self) -> Vec<Build> {
        let empty = |toolchain: &super::Toolchain| Build {
            name: toolchain.name.clone(),
            toolchain: toolchain.name.clone(),
            compiler: toolchain.compiler.clone(),
            ..Build::default()
        };
        if let Some(name) = self.builds.first().and_then(|build| build.split_from.clone()) {
            let mut whole = Build { name, split_from: None, ..self.builds.remove(0) };
            self.builds.drain(..).for_each(|part| whole.absorb(part));
            self.builds.push(whole);
            self.toolchains.truncate(1);
        }
        match self.builds.len() == self.toolchains.len() {
            true => std::mem::take(&mut self.builds),
            false => self.toolchains.iter().map(empty).collect(),
        }
    }

    /// `first` is the column of the saved report's first toolchain.
    pub fn include(&mut self, saved: Self, first: usize) -> Result<()> {
        let columns = self.toolchains[first..].iter().map(|toolchain| toolchain.name.clone());
        let names: Vec<_> =
            saved.toolchains.iter().map(|old| old.name.clone()).zip(columns).collect();
        let rename = |name: &mut String| {
            let new = names.iter().find(|(old, _)| old == name).map(|(_, new)| new.clone());
            new.map(|new| *name = new).is_some()
        };
        let has_code =
            self.builds[first..first + names.len()].iter().any(|build| !build.kernels.is_empty());
        if !has_code && !saved.kernels.is_empty() {
            self.notes.push(format!(
                "{} comes from a report with no machine code. Its cycles are an earlier model's, \
                 of the hot loop alone.",
                crate::text::list(names.iter().map(|(_, new)| new))
            ));
            self.include_figures(saved.kernels, &rename);
        }
        self.notes
            .extend(saved.notes.into_iter().map(|note| format!("In the saved report: {note}")));
        if let Some(mut timings) = saved.timings {
            timings
                .kernels
                .iter_mut()
                .for_each(|timed| timed.results.retain_mut(|time| rename(&mut time.toolchain)));
            self.include_timings(timings)?;
        }
        Ok(())
    }

    fn include_figures(&mut self, saved: Vec<Kernel>, rename: &impl Fn(&mut String) -> bool) {
        let names = |kernels: &[Kernel]| {
            Vec::from_iter(kernels.iter().map(|kernel| Name::printed(&kernel.signature)))
        };
        let (own, old) = (names(&self.kernels), names(&saved));
        let rows = match_kernels(&[own.iter().collect(), old.iter().collect()]);
        for (index, mut kernel) in saved.into_iter().enumerate() {
            kernel.results.retain_mut(|figures| rename(&mut figures.toolchain));
            let Some(at) = rows.iter().find(|row| row[1] == Some(index)).and_then(|row| row[0])
            else {
                kernel.notes.push("This kernel is only in the saved report.".into());
                self.kernels.push(Kernel { explanations: Vec::new(), ..kernel });
                continue;
            };
            let column = |figures: &Figures| {
                self.toolchains.iter().position(|own| own.name == figures.toolchain)
            };
            let own = &mut self.kernels[at];
            own.results.extend(kernel.results);
            own.results.sort_by_key(column);
        }
    }

    fn include_timings(&mut self, saved: Timings) -> Result<()> {
        let Some(own) = &mut self.timings else {
            self.timings = Some(saved);
            return Ok(());
        };
        ensure!(
            (&own.gpu.name, &own.arguments) == (&saved.gpu.name, &saved.arguments),
            "its times are from {} with the arguments {:?}, and cannot be compared with those \
             from {} with {:?}",
            saved.gpu.name,
            saved.arguments,
            own.gpu.name,
            own.arguments,
        );
        for timed in saved.kernels {
            match own
                .kernels
                .iter_mut()
                .find(|Timed { name, launch, .. }| (name, launch) == (&timed.name, &timed.launch))
            {
                Some(same) => drop(same.results.splice(..0, timed.results)),
                None => own.kernels.push(timed),
            }
        }
        own.kernels.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(())
    }
}
