//! Says why one build of a kernel is slower than another.
//!
//! Each rule looks for one kind of loss. Changes of structure come first, since they also cause
//! the stalls and extra instructions that the later rules would find.

use std::collections::BTreeSet;

use super::excerpt;
use super::stalls::{self, Dependency, Link, Site};
use crate::analyse::figures::{Cause, CauseKind, Excerpt, LEVEL};
use crate::analyse::model::Machine;
use crate::analyse::study::Study;
use crate::read::sass::Instruction;
use crate::text::{figure, list};

const MAX_CAUSES: usize = 2;
/// A build that does at least this share of the other's work does the same work.
const SAME_WORK: f64 = 0.9;

const FUSED: [&str; 3] = ["FFMA", "DFMA", "HFMA2"];
const MULTIPLIES: [&str; 3] = ["FMUL", "DMUL", "HMUL2"];
const ADDS: [&str; 3] = ["FADD", "DADD", "HADD2"];
const DOUBLES: [(&str, &str); 4] =
    [("DMUL", "multiply"), ("DADD", "add"), ("DFMA", "multiply-add"), ("DSETP", "compare")];

/// What the guard of `exp2f`, and that of `log2f`, `rsqrtf` and the reciprocal, compares with.
const DENORMAL_BOUNDS: [&str; 2] = [", -126,", ", 1.175494350822287508e-38,"];
const GUARD_LENGTH: f64 = 3.0;

fn cause(
    kind: CauseKind,
    text: String,
    excerpts: impl IntoIterator<Item = Option<Excerpt>>,
) -> Cause {
    Cause { kind, text, excerpts: excerpts.into_iter().flatten().collect() }
}

/// One part of a kernel, under the build where it is slower and the one where it is faster.
pub struct Loss<'a> {
    pub slow: &'a Study<'a>,
    pub fast: &'a Study<'a>,
    pub unit: &'a str,
}

impl Loss<'_> {
    /// Losses that the model may not show, since they cost more than it charges.
    pub fn resources(&self) -> Vec<Cause> {
        [self.spills(), self.occupancy()].into_iter().flatten().collect()
    }

    pub fn causes(&self) -> Vec<Cause> {
        let mut causes: Vec<_> =
            [self.double_precision(), self.denormal_guard()].into_iter().flatten().collect();
        // These two account for the extra instructions, and have a remedy of their own.
        if !causes.is_empty() {
            causes.extend(self.resources());
            return causes;
        }
        causes.extend(self.resources());
        causes.extend([self.unrolling(), self.fusing()].into_iter().flatten());
        if causes.len() < MAX_CAUSES {
            causes.extend(self.more_work().or_else(|| self.stalls()));
        }
        if causes.is_empty() && self.slow.timing.is_some() && self.fast.timing.is_some() {
            let text = format!(
                "No single dependency or pipe accounts for it: {} orders much the same \
                 instructions so that its warps overlap less well.",
                self.slow.name()
            );
            causes.push(cause(CauseKind::Order, text, []));
        }
        causes
    }

    fn names(&self) -> (&str, &str) {
        (self.slow.name(), self.fast.name())
    }

    /// How many more such instructions the slow build has in a unit of work.
    fn surplus(&self, is_counted: impl Fn(&Instruction) -> bool) -> f64 {
        let rate = |study: &Study| {
            study.figures.per_unit(study.path.iter().filter(|i| is_counted(i)).count() as f64)
        };
        rate(self.slow) - rate(self.fast)
    }

    fn double_precision(&self) -> Option<Cause> {
        let ((slow, fast), unit) = (self.names(), self.unit);
        let is_double = |i: &Instruction| {
            DOUBLES.iter().any(|&(opcode, _)| i.is(opcode)) || i.opcode.contains("F64")
        };
        if self.fast.path.iter().any(|i| is_double(i)) {
            return None;
        }
        let gains =
            DOUBLES.iter().map(|&(opcode, what)| (self.surplus(|i| i.is(opcode)), opcode, what));
        let gains = gains.filter(|&(gain, ..)| gain > 0.0);
        let gains: Vec<_> = gains
            .map(|(gain, opcode, what)| format!("{what} ({} {opcode} per {unit})", figure(gain)))
            .collect();
        let text = format!(
            "Double precision: {slow} has a double-precision {}, where {fast} has none. A \
             constant with no f, as in 0.3 for 0.3f, makes a float expression double.",
            list(&gains),
        );
        let excerpt =
            excerpt::sample(self.slow, self.slow.path.iter().copied().filter(|i| is_double(i)));
        (!gains.is_empty()).then(|| cause(CauseKind::DoublePrecision, text, [excerpt]))
    }

    fn denormal_guard(&self) -> Option<Cause> {
        let ((slow, fast), unit) = (self.names(), self.unit);
        let is_guard = |i: &Instruction| {
            i.is("FSETP")
                && !i.has_modifier("FTZ")
                && DENORMAL_BOUNDS.iter().any(|bound| i.operands.contains(bound))
        };
        let guards = self.surplus(is_guard);
        if GUARD_LENGTH * guards < (LEVEL - 1.0) * self.fast.instructions()
            || self.fast.path.iter().any(|i| is_guard(i))
        {
            return None;
        }
        let text = format!(
            "Denormal guard: under {slow}, {} special functions per {unit} each get a compare and \
             predicated multiplies to handle denormal numbers, which makes {} instructions against \
             {} under {fast}. Where denormals may be flushed to zero, -ftz=true removes the guard.",
            figure(guards),
            figure(self.slow.instructions()),
            figure(self.fast.instructions()),
        );
        let from_guard = self.slow.path.iter().copied().skip_while(|i| !is_guard(i));
        let predicate = from_guard.clone().next()?.registers().0.first().copied();
        let guarded = from_guard.filter(|i| {
            is_guard(i) && i.registers().0.first().copied() == predicate
                || i.guard_register() == predicate
                || i.is("MUFU")
        });
        Some(cause(CauseKind::DenormalGuard, text, [excerpt::sample(self.slow, guarded)]))
    }

    fn spills(&self) -> Option<Cause> {
        let (slow, fast) = self.names();
        let bytes = |study: &Study| study.figures.spills.store_bytes;
        if bytes(self.slow) <= bytes(self.fast) {
            return None;
        }
        let addresses: BTreeSet<_> = self.slow.path.iter().map(|i| i.address).collect();
        let (hot, cold): (Vec<&_>, Vec<&_>) = self
            .slow
            .subject
            .spill_code
            .iter()
            .partition(|spill| addresses.contains(&spill.address));
        let text = format!(
            "{slow} spills {} bytes with {} registers, where {fast} spills {} with {}; {} of its \
             spill loads and stores are in this part.",
            bytes(self.slow),
            self.slow.figures.registers,
            bytes(self.fast),
            self.fast.figures.registers,
            hot.len(),
        );
        Some(cause(
            CauseKind::Spills,
            text,
            [excerpt::sample(self.slow, hot.into_iter().chain(cold))],
        ))
    }

    fn occupancy(&self) -> Option<Cause> {
        let ((slow, fast), (figures, better)) =
            (self.names(), (&self.slow.figures, &self.fast.figures));
        let (fewer, more) = figures.occupancy.as_ref().zip(better.occupancy.as_ref())?;
        if fewer.warps >= more.warps {
            return None;
        }
        let need = |limit: &String| match limit.as_str() {
            "registers" => {
                format!("registers ({} against {})", figures.registers, better.registers)
            }
            "shared memory" => {
                format!(
                    "shared memory ({} against {} bytes)",
                    figures.shared_bytes, better.shared_bytes
                )
            }
            other => other.into(),
        };
        let effect = match figures.cycles().zip(self.slow.cycles_with(more)) {
            Some((now, restored)) if now / restored >= LEVEL => {
                format!("; with {} it would take {restored:.1} cycles", more.warps)
            }
            Some(_) => ", though this part would gain nothing from more".into(),
            None => String::new(),
        };
        let text = format!(
            "{slow} fits {} warps on an SM where {fast} fits {}, limited by {}{effect}.",
            fewer.warps,
            more.warps,
            list(fewer.limited_by.iter().map(need)),
        );
        Some(cause(CauseKind::Occupancy, text, []))
    }

    fn unrolling(&self) -> Option<Cause> {
        let ((slow, fast), unit) = (self.names(), self.unit);
        let work =
            |study: &Study| study.figures.hot_loop.units / study.region.inner_passes.max(1.0);
        let factor = work(self.fast) / work(self.slow);
        // A loop that runs more often with the same body has more to do, and is not unrolled less.
        let in_a_pass = self.slow.region.workload.main_ratio(&self.fast.region.workload);
        let units = self.fast.figures.hot_loop.units / self.slow.figures.hot_loop.units;
        if factor < LEVEL || in_a_pass.is_some_and(|work| work / units < SAME_WORK) {
            return None;
        }
        let text = format!(
            "{slow} unrolls less: a pass of {fast}'s loop does {}× the work, in {} instructions \
             per {unit} against {slow}'s {}.",
            figure(factor),
            figure(self.fast.instructions()),
            figure(self.slow.instructions()),
        );
        let overhead = excerpt::families(self.slow, &["ISETP", "UISETP", "BRA"]);
        Some(cause(CauseKind::Unrolling, text, [overhead]))
    }

    fn fusing(&self) -> Option<Cause> {
        let ((slow, fast), unit) = (self.names(), self.unit);
        let gain = |families: &[&str]| self.slow.rate(families) - self.fast.rate(families);
        let split = (-gain(&FUSED)).min(gain(&MULTIPLIES)).min(gain(&ADDS));
        if split < (LEVEL - 1.0) * self.fast.instructions() {
            return None;
        }
        let text = format!(
            "{slow} fuses less: {} multiply-adds per {unit} that are one instruction under {fast} \
             are a multiply and an add.",
            figure(split),
        );
        let excerpts = [
            excerpt::families(self.slow, &[MULTIPLIES, ADDS].concat()),
            excerpt::families(self.fast, &FUSED),
        ];
        Some(cause(CauseKind::Fusing, text, excerpts))
    }

    /// Applies when added work on the busiest unit accounts for most of the loss.
    fn more_work(&self) -> Option<Cause> {
        let ((slow, fast), unit) = (self.names(), self.unit);
        let (slow_figures, fast_figures) = (&self.slow.figures, &self.fast.figures);
        let (loss, pipe, before, after) =
            match slow_figures.model.as_ref().zip(fast_figures.model.as_ref()) {
                Some((model, better)) => {
                    let (pipe, after) = model.busiest()?;
                    let before = better.busy.get(pipe).copied().unwrap_or(0.0);
                    (model.cycles - better.cycles, pipe, before, after)
                }
                None => {
                    let loss = self.slow.stall_cycles() - self.fast.stall_cycles();
                    (loss, "issue", self.fast.instructions(), self.slow.instructions())
                }
            };
        if after - before < loss / 2.0 {
            return None;
        }
        let gains = self.gained_families(pipe);
        let families: Vec<_> = gains.iter().map(|&(family, _)| family).collect();
        let gains =
            list(gains.iter().map(|(family, gain)| format!("{} more {family}", figure(*gain))));
        let words = |study: &Study| {
            study.figures.per_unit(
                study.path.iter().map(|i| i.words()).sum::<u32>()
                    - study.figures.hot_loop.instructions,
            )
        };
        let gains = match pipe {
            _ if !gains.is_empty() => gains,
            "register file" => "more operands from one register bank".into(),
            "load/store" if words(self.slow) <= words(self.fast) => {
                "bank conflicts or fewer broadcasts".into()
            }
            _ => "wider operands".into(),
        };
        let (before, after) = (figure(before), figure(after));
        let (kind, text) = match pipe {
            "issue" => (
                CauseKind::Instructions,
                format!(
                    "{slow} runs {after} instructions per {unit} against {fast}'s {before}, with \
                     {gains}."
                ),
            ),
            _ => (
                CauseKind::Pipe,
                format!(
                    "{slow} keeps the {pipe} pipe busy for {after} cycles per {unit} against \
                     {fast}'s {before}, with {gains}."
                ),
            ),
        };
        Some(cause(kind, text, [excerpt::families(self.slow, &families)]))
    }

    /// The families on `pipe` that grew most, with their growth per unit of work.
    fn gained_families(&self, pipe: &str) -> Vec<(&str, f64)> {
        let machine = Machine::for_arch(self.slow.figures.arch);
        let on_pipe = self.slow.path.iter().filter(|instruction| {
            ["issue", "register file"].contains(&pipe)
                || machine.and_then(|machine| machine.cost(instruction, None)?.unit()) == Some(pipe)
        });
        let families: BTreeSet<_> = on_pipe.map(|instruction| instruction.family()).collect();
        let gain = |family| (family, self.slow.rate(&[family]) - self.fast.rate(&[family]));
        let mut gains: Vec<_> =
            families.into_iter().map(gain).filter(|&(_, gain)| gain > 0.0).collect();
        gains.sort_by(|a, b| b.1.total_cmp(&a.1));
        gains.truncate(3);
        gains
    }

    /// Names the dependency whose waits grew most.
    fn stalls(&self) -> Option<Cause> {
        let ((slow, fast), unit) = (self.names(), self.unit);
        let (waits, fast_waits) = (stalls::waits(self.slow), stalls::waits(self.fast));
        let total = |sites: &Vec<Site>| sites.iter().map(|site| site.cycles).sum::<f64>();
        let (dependency, sites, before, after) = waits
            .iter()
            .map(|(dependency, sites)| {
                (dependency, sites, fast_waits.get(dependency).map_or(0.0, total), total(sites))
            })
            .max_by(|a, b| f64::total_cmp(&(a.3 - a.2), &(b.3 - b.2)))
            .filter(|&(_, _, before, after)| {
                after - before >= (LEVEL - 1.0) * self.fast.stall_cycles()
            })?;

        let Dependency { waiter, producer, through } = dependency;
        let growth =
            format!("{} cycles per {unit} in each warp, against {}", figure(after), figure(before));
        let registers = |study: &Study| {
            let registers = stalls::guard_registers(&study.path, dependency);
            registers.into_iter().map(String::from).collect::<Vec<_>>()
        };
        let (shared, spread) = (registers(self.slow), registers(self.fast));
        let (kind, text) = if *through == Link::Guard
            && (1..=spread.len() / 2).contains(&shared.len())
        {
            let text = format!(
                "Shared predicate: {slow} sends its {producer} results through {}, where {fast} \
                 spreads them over {}. They cannot overlap, so the {waiter}s that they guard \
                 stall for {growth}.",
                list(&shared),
                list(&spread),
            );
            (CauseKind::SharedPredicate, text)
        } else {
            let what = match through {
                Link::Guard => format!("stalls on the predicate from {producer}"),
                Link::Operand => format!("stalls on the result of {producer}"),
                Link::Scoreboard => format!("waits on the scoreboard of {producer}"),
            };
            (CauseKind::Stalls, format!("Under {slow}, {waiter} {what} for {growth} under {fast}."))
        };
        Some(cause(kind, text, [excerpt::worst_stretch(self.slow, sites)]))
    }
}
