//! Picks and lays out the instructions that an explanation shows.

use super::stalls::Site;
use crate::analyse::figures::Excerpt;
use crate::analyse::study::Study;
use crate::read::sass::Instruction;

const SAMPLE_LINES: usize = 4;
const WINDOW_LINES: usize = 8;

/// The first few of `instructions`, or nothing if there are none.
pub fn sample<'a>(
    study: &Study,
    instructions: impl IntoIterator<Item = &'a Instruction>,
) -> Option<Excerpt> {
    let lines: Vec<_> = instructions.into_iter().take(SAMPLE_LINES).map(|i| line(i, "")).collect();
    (!lines.is_empty()).then(|| Excerpt { toolchain: study.name().into(), lines })
}

/// The first few instructions of these families in the pass.
pub fn families(study: &Study, families: &[&str]) -> Option<Excerpt> {
    let instructions = study.path.iter().copied();
    sample(study, instructions.filter(|instruction| families.contains(&instruction.family())))
}

/// The stretch of the pass that waits longest at `sites`, with each wait marked.
pub fn worst_stretch(study: &Study, sites: &[Site]) -> Option<Excerpt> {
    let path = &study.path;
    // A stretch starts at its first producer, if that is near enough.
    let stretch = |site: &Site| {
        let is_near = (site.producer..site.producer + WINDOW_LINES).contains(&site.waiter);
        let start = if is_near { site.producer } else { site.waiter };
        start..path.len().min(start + WINDOW_LINES)
    };
    let waited = |first: &Site| {
        let inside = sites.iter().filter(|site| stretch(first).contains(&site.waiter));
        inside.map(|site| site.cycles).sum::<f64>()
    };
    let first = sites.iter().rev().max_by(|a, b| waited(a).total_cmp(&waited(b)))?;

    let mut lines = Vec::new();
    if !stretch(first).contains(&first.producer) {
        lines.extend([line(path[first.producer], ""), "…".into()]);
    }
    lines.extend(stretch(first).map(
        |index| match sites.iter().find(|site| site.waiter == index) {
            Some(site) => {
                line(path[index], &format!("<- waits on {:04x}", path[site.producer].address))
            }
            None => line(path[index], ""),
        },
    ));
    Some(Excerpt { toolchain: study.name().into(), lines })
}

fn line(instruction: &Instruction, remark: &str) -> String {
    let stall = match instruction.control.stall {
        0 => String::new(),
        cycles => format!("stall {cycles}"),
    };
    format!("{:04x}  {stall:<8} {instruction:<44} {remark}", instruction.address).trim_end().into()
}
