//! Answers from the model, over every part of a kernel.

use super::question::{Outcome, Question, worst};
use crate::analyse::figures::{Kernel, Part};
use crate::analyse::model::Machine;

pub fn modelled(kernel: &Kernel, question: Question) -> Outcome {
    let Question { reference, name, allowed } = question;
    let (before, after) = match (kernel.under(reference), kernel.under(name)) {
        (None, None) => return Outcome::Within,
        (Some(before), Some(after)) => (before, after),
        (before, _) => return question.missing(before.is_some()),
    };
    if before.has_same_code(after) {
        return Outcome::Within;
    }
    let Some((old, new)) = before.cycles().zip(after.cycles()) else {
        let (arch, modelled) =
            (if before.model.is_none() { before } else { after }.arch, Machine::MODELLED);
        return Outcome::Unchecked(format!(
            "it has no cycles on sm_{arch}, since the model covers blocks that fit on \
             {modelled}; time it with --run"
        ));
    };
    if before.same_code_as.is_some() != after.same_code_as.is_some() {
        return Outcome::Unchecked(
            "the saved report has no machine code to model; save it again with this release".into(),
        );
    }
    if before.same_code_as.is_none() {
        // A report from the first release, which has the hot loop alone.
        return question.judge(new / old, String::new);
    }
    worst(kernel.parts.iter().map(|part: &Part| {
        if part.addition(reference, name).is_some_and(|added| added > allowed) {
            return Outcome::Unchecked(format!(
                "{name} has a loop that matches none in {reference}; time it with --run"
            ));
        }
        let place = || if part.is_hot { String::new() } else { format!(" in {}", part.name) };
        let unrated = part.more_unrated(reference, name).map(|opcode| {
            let reason = format!("{name} has more {opcode} than {reference}");
            Outcome::Unchecked(reason + ", whose cost is not modelled; time it with --run")
        });
        let cycles = part.slowdown(reference, name).map(|ratio| question.judge(ratio, place));
        worst(cycles.into_iter().chain(unrated))
    }))
}
