//! Says where one build of a kernel is slower or faster than another, and why.

mod causes;
mod excerpt;
mod stalls;

use super::figures::{Cause, Explanation, LEVEL};
use super::parts::Studied;
use super::study::Study;
use crate::text::{change, figure};
use causes::Loss;

/// `reference` and `other` are the hot part under the two builds.
pub fn explain(reference: &Study, other: &Study, parts: &[Studied]) -> Explanation {
    let (name, reference_name) = (other.name(), reference.name());
    let is_modelled = reference.timing.is_some() && other.timing.is_some();
    let explanation = |summary, causes, ratio: f64| Explanation {
        toolchain: name.into(),
        summary,
        causes,
        ratio: is_modelled.then_some(ratio),
    };
    if reference.subject.is_same(other.subject) {
        let summary =
            format!("{name} is level with {reference_name}: the machine code is the same.");
        return explanation(summary, Vec::new(), 1.0);
    }

    let slowdown = |studied: &Studied| studied.part.slowdown(reference_name, name).unwrap_or(1.0);
    let differs = |studied: &&Studied| !(1.0 / LEVEL..LEVEL).contains(&slowdown(studied));
    let hot = parts.iter().find(|studied| studied.part.is_hot).expect("a part is the hottest");
    let others = || parts.iter().filter(|studied| !studied.studies.is_empty()).filter(differs);
    // Of equals, the first is the plainest: a loop comes before the same with its branches.
    let worst = others().rev().max_by(|a, b| slowdown(a).total_cmp(&slowdown(b)));
    let best = others().min_by(|a, b| slowdown(a).total_cmp(&slowdown(b)));
    let loses_more = |studied: &&Studied| slowdown(studied) >= LEVEL * slowdown(hot).max(1.0);
    let mut changed: Vec<_> =
        Some(hot).filter(differs).into_iter().chain(worst.filter(loses_more)).collect();
    if changed.is_empty() {
        changed.extend(best.filter(|studied| slowdown(studied) < 1.0));
    }
    changed.sort_by(|a, b| f64::total_cmp(&slowdown(b).ln().abs(), &slowdown(a).ln().abs()));

    let mut sentences = Vec::new();
    if is_modelled {
        sentences.extend(
            changed
                .iter()
                .filter_map(|studied| verdict(studied, reference_name, name, parts.len() > 1)),
        );
    } else {
        let unit = &hot.part.unit;
        sentences.push(format!(
            "Per {unit}, {name} has {}; {reference_name} has {}.",
            counts(other),
            counts(reference)
        ));
    }
    sentences.extend(unmatched(parts, reference_name, name));
    // The memory traffic, or the sum of small changes, may show what no single part's cycles do.
    let loss = changed.iter().map(|studied| slowdown(studied)).fold(1.0, f64::max);
    let derived =
        parts.iter().filter(|studied| is_modelled && studied.studies.is_empty()).filter(differs);
    let derived = derived.max_by(|a, b| slowdown(a).total_cmp(&slowdown(b)));
    let derived = derived.filter(|studied| changed.is_empty() || slowdown(studied) >= LEVEL * loss);
    sentences.extend(derived.and_then(|studied| verdict(studied, reference_name, name, true)));
    if sentences.is_empty() {
        let (before, after, unit) = (reference.cost(), other.cost(), &hot.part.unit);
        sentences.push(format!("{name} is level with {reference_name} ({after:.1} against {before:.1} cycles per {unit})."));
    }

    let mut causes: Vec<Cause> = Vec::new();
    for studied in &changed {
        let Some((before, after)) = studied.under(reference_name).zip(studied.under(name)) else {
            continue;
        };
        let (slow, fast) = if slowdown(studied) > 1.0 { (after, before) } else { (before, after) };
        let mut found = Loss { slow, fast, unit: &studied.part.unit }.causes();
        found.retain(|new| causes.iter().all(|old| old.kind != new.kind));
        causes.extend(found);
    }
    if changed.is_empty() {
        causes = Loss { slow: other, fast: reference, unit: &hot.part.unit }.resources();
    }
    explanation(
        sentences.join(" "),
        causes,
        changed.first().copied().or(derived).map_or(slowdown(hot), slowdown),
    )
}

fn verdict(studied: &Studied, reference: &str, name: &str, has_others: bool) -> Option<String> {
    let part = &studied.part;
    let (before, after) = (part.under(reference)?.cycles, part.under(name)?.cycles);
    let direction = if after > before { "slower" } else { "faster" };
    let place = match part.is_hot {
        true if !has_others || !studied.studies[0].figures.hot_loop.is_loop => String::new(),
        true => " in the hot loop".into(),
        false => format!(" in {}", part.name),
    };
    let mut detail = format!("{after:.1} against {before:.1} cycles per {}", part.unit);
    if before < part.floor && !part.is_hot {
        detail += &format!(", which counts as {}", change(part.slowdown(reference, name)?));
    }
    let factor = f64::max(after / before, before / after);
    let factor = if factor.is_finite() { format!("{factor:.2}× ") } else { String::new() };
    Some(format!("{name} is {factor}{direction} than {reference}{place} ({detail})."))
}

/// A sentence for each side that has a loop of some weight with no counterpart in the other.
fn unmatched(parts: &[Studied], reference: &str, name: &str) -> Vec<String> {
    let sentence = |(has, lacks): (&str, &str)| {
        let lone = parts
            .iter()
            .map(|studied| &studied.part)
            .find(|part| part.addition(lacks, has).is_some_and(|added| added >= LEVEL))?;
        let start = lone.under(has)?.first_address;
        Some(format!(
            "{has} has a loop at {start:04x} that matches none in {lacks}, so it is not compared."
        ))
    };
    [(name, reference), (reference, name)].into_iter().filter_map(sentence).collect()
}

fn counts(study: &Study) -> String {
    let stalls = study
        .figures
        .hot_loop
        .stall_cycles
        .map(|_| format!(" and {} stall cycles", figure(study.stall_cycles())));
    format!("{} instructions{}", figure(study.instructions()), stalls.unwrap_or_default())
}
