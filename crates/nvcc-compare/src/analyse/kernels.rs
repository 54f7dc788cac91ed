//! Compares each kernel's machine code across the builds.

use std::collections::BTreeSet;

use rayon::prelude::*;

use super::explain::explain;
use super::figures::{Figures, Kernel};
use super::matching::{display_name, match_kernels};
use super::model::Machine;
use super::parts::{Studied, study_parts};
use super::study::{ASSUMED_THREADS, Overrides, Study, Subject};
use crate::read::build::{Build, Compiled};
use crate::text::{figure, list};

/// One kernel, in each build that has it.
struct Matched<'a> {
    name: String,
    arch: Option<u32>,
    versions: Vec<(&'a Build, &'a Compiled)>,
}

pub fn compare(builds: &[Build], overrides: &Overrides) -> Vec<Kernel> {
    // Builds of one architecture each are compared with each other, whatever those are.
    let archs: BTreeSet<_> = if builds.iter().all(|build| build.archs().len() <= 1) {
        [None].into()
    } else {
        builds.iter().flat_map(Build::archs).map(Some).collect()
    };
    let mut matched: Vec<_> = archs.into_iter().flat_map(|arch| find(builds, arch)).collect();
    matched.sort_by(|a, b| a.name.cmp(&b.name));
    matched.into_par_iter().map(|matched| compare_versions(matched, builds, overrides)).collect()
}

fn find(builds: &[Build], arch: Option<u32>) -> Vec<Matched<'_>> {
    let for_arch = |kernel: &&Compiled| arch.is_none_or(|arch| kernel.arch == arch);
    let lists: Vec<Vec<_>> =
        builds.iter().map(|build| build.kernels.iter().filter(for_arch).collect()).collect();
    let names: Vec<Vec<_>> =
        lists.iter().map(|list| list.iter().map(|kernel| &kernel.entry.name).collect()).collect();
    let versions = |row: Vec<Option<usize>>| -> Vec<_> {
        let found = row.into_iter().enumerate();
        found.filter_map(|(column, index)| Some((&builds[column], lists[column][index?]))).collect()
    };
    let rows: Vec<_> = match_kernels(&names).into_iter().map(versions).collect();
    let firsts: Vec<_> = rows.iter().map(|versions| &versions[0].1.entry.name).collect();
    let name = |kernel: &Compiled| {
        let name = &kernel.entry.name;
        // Two source files can each have a kernel of one signature.
        match firsts.iter().filter(|other| other.signature == name.signature).count() {
            1 => display_name(name, &firsts).into(),
            _ => format!("{} in {}", name.signature, kernel.file),
        }
    };
    rows.iter()
        .map(|versions| Matched { name: name(versions[0].1), arch, versions: versions.clone() })
        .collect()
}

fn compare_versions(matched: Matched, builds: &[Build], overrides: &Overrides) -> Kernel {
    let Matched { name, arch, versions } = matched;
    // A cubin that was built without hints borrows another's.
    let any_hint = versions.iter().find_map(|(_, kernel)| kernel.hint.as_ref());
    let subjects: Vec<_> = versions
        .par_iter()
        .map(|(build, kernel)| {
            Subject::new(&build.name, kernel, kernel.hint.as_ref().or(any_hint), overrides)
        })
        .collect();
    let parts = study_parts(&subjects);
    let hot = parts.iter().find(|studied| studied.part.is_hot).expect("a part is the hottest");

    let results = hot.studies.iter().map(|study| {
        let same = subjects.iter().find(|other| other.is_same(study.subject));
        Figures { same_code_as: same.map(|same| same.name.into()), ..study.figures.clone() }
    });
    let explanations = versions.iter().filter_map(|(build, _)| {
        let reference = build.reference.and_then(|index| hot.under(&builds[index].name));
        // Where the reference lacks the kernel, the first build that has it stands in.
        let stand_in = || Some(&hot.studies[0]).filter(|first| first.name() != build.name);
        let reference = build.reference.and(reference.or_else(stand_in))?;
        Some(explain(reference, hot.under(&build.name)?, &parts))
    });
    let signature = &versions[0].1.entry.name.signature;
    let mut notes = caveats(hot, &parts);
    let mut seen = BTreeSet::from([signature]);
    for (build, kernel) in
        versions.iter().filter(|(_, kernel)| seen.insert(&kernel.entry.name.signature))
    {
        notes.push(format!("Under {} it is {}.", build.name, kernel.entry.name.signature));
    }
    let (unit, results, explanations) =
        (hot.part.unit.clone(), results.collect(), explanations.collect());
    let parts = parts.into_iter().map(|studied| studied.part).collect();
    Kernel { name, signature: signature.clone(), unit, results, explanations, notes, arch, parts }
}

fn caveats(hot: &Studied, parts: &[Studied]) -> Vec<String> {
    let mut notes = Vec::new();
    let first = &hot.studies[0];
    if let Some(work) = first.subject.work.filter(|work| work.unit != hot.part.unit) {
        let (opcode, unit) = (&work.opcode, &work.unit);
        notes.push(format!(
            "A hot loop has no {opcode} to count each {unit} by, so figures are per pass."
        ));
    } else if hot.part.unit == "pass"
        && hot.studies.iter().any(|study| study.figures.hot_loop.units != 1.0)
    {
        notes.push(
            "The loops do different amounts of work, so a pass is the work of the first one's."
                .into(),
        );
    }
    if let Some(model) = first.figures.model.as_ref().filter(|_| first.figures.waits_on_memory()) {
        notes.push(format!(
            "Its loads and stores would take {} cycles per {} from DRAM. Unless a cache holds the \
             data, it waits on memory, and the model does not apply: time it with --run.",
            figure(model.dram_cycles),
            hot.part.unit,
        ));
    }
    for note in hot.studies.iter().flat_map(study_caveats) {
        if !notes.contains(&note) {
            notes.push(note);
        }
    }
    let timings =
        parts.iter().flat_map(|studied| &studied.studies).filter_map(|study| study.timing.as_ref());
    let unknown: BTreeSet<_> = timings.flat_map(|timing| &timing.unknown).collect();
    if !unknown.is_empty() {
        notes.push(format!(
            "The model has no rate for {}, and charges only an issue slot.",
            list(unknown)
        ));
    }
    notes
}

fn study_caveats(study: &Study) -> Vec<String> {
    let (subject, mut notes) = (study.subject, Vec::new());
    if Machine::for_arch(subject.kernel.arch).is_none() {
        let (arch, modelled) = (subject.kernel.arch, Machine::MODELLED);
        notes
            .push(format!("sm_{arch} is not modelled ({modelled} are), so these are counts only."));
    }
    if subject.threads.is_none() {
        notes.push(format!(
            "No __launch_bounds__: {ASSUMED_THREADS} threads a block are assumed (see --threads)."
        ));
    }
    if let Some(occupancy) = subject.occupancy.as_ref().filter(|occupancy| occupancy.blocks == 0) {
        notes.push(format!(
            "A block does not fit on an SM, for lack of {}.",
            list(&occupancy.limited_by)
        ));
    }
    if study.region.depth == 0 {
        notes.push(match subject.flow.regions.len() {
            1 => "No loop depends on the input: a pass is the whole kernel.".into(),
            _ => "A pass is the code outside the loops that depend on the input.".into(),
        });
    }
    if subject
        .kernel
        .code
        .iter()
        .any(|instruction| instruction.is_call() && instruction.callee.is_none())
    {
        notes.push("It calls a function whose code is not here, and is not counted.".into());
    }
    notes
}
