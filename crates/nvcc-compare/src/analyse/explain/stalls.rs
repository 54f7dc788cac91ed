//! Works out what each stalled instruction of a loop is waiting for.

use std::collections::{BTreeMap, BTreeSet};

use crate::analyse::study::Study;
use crate::read::sass::Instruction;

// The longest that compilers make a consumer wait for a result of fixed latency. These only
// decide which operand to blame for a stall count; the model takes the counts as they are.
const GUARD_LATENCY: u32 = 13;
const OPERAND_LATENCY: u32 = 6;

/// Instructions of one family that wait on those of another.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Dependency<'a> {
    pub waiter: &'a str,
    pub producer: &'a str,
    pub through: Link,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Link {
    /// A stall count, for the predicate that guards the waiter.
    Guard,
    /// A stall count, for an operand.
    Operand,
    Scoreboard,
}

/// One wait in the loop, by position in it.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub waiter: usize,
    pub producer: usize,
    /// For one warp and one unit of work.
    pub cycles: f64,
}

pub fn waits<'a>(study: &Study<'a>) -> BTreeMap<Dependency<'a>, Vec<Site>> {
    let path = &study.path;
    let mut waits: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let mut add = |waiter: usize, producer: usize, through, cycles: f64| {
        let dependency = Dependency {
            waiter: path[waiter].family(),
            producer: path[producer].family(),
            through,
        };
        let cycles = study.figures.per_unit(cycles);
        waits.entry(dependency).or_default().push(Site { waiter, producer, cycles });
    };
    for waiter in 0..path.len() {
        let idle =
            before(path, waiter).next().map_or(0, |(_, previous)| previous.control.cycles() - 1);
        if let Some((producer, through)) = (idle > 0).then(|| latest_input(path, waiter)).flatten()
        {
            add(waiter, producer, through, idle.into());
        }
    }
    for (&(waiter, producer), &cycles) in study.timing.iter().flat_map(|timing| &timing.waits) {
        add(waiter, producer, Link::Scoreboard, cycles);
    }
    waits
}

/// The instructions before `index`, nearest first, wrapping into the previous pass.
fn before<'p, 'a>(
    path: &'p [&'a Instruction],
    index: usize,
) -> impl Iterator<Item = (usize, &'a Instruction)> + 'p {
    (0..index).rev().chain((index..path.len()).rev()).map(|index| (index, path[index]))
}

/// The instruction of fixed latency whose result `waiter` gets last, if it can still be pending.
fn latest_input(path: &[&Instruction], waiter: usize) -> Option<(usize, Link)> {
    let (guard, (_, operands)) = (path[waiter].guard_register(), path[waiter].registers());
    let (mut distance, mut latest) = (0, None);
    for (index, earlier) in before(path, waiter) {
        distance += earlier.control.cycles();
        if distance > GUARD_LATENCY {
            break;
        }
        for result in
            earlier.registers().0.into_iter().filter(|_| earlier.control.write_scoreboard.is_none())
        {
            let (latency, link) = match result {
                _ if guard == Some(result) => (GUARD_LATENCY, Link::Guard),
                _ if operands.contains(&result) => (OPERAND_LATENCY, Link::Operand),
                _ => continue,
            };
            latest =
                latest.max(latency.checked_sub(distance).map(|pending| (pending, index, link)));
        }
    }
    latest.map(|(_, index, link)| (index, link))
}

/// The fewest predicate registers that carry nine in ten of a dependency's guards, stalled or not.
pub fn guard_registers<'a>(path: &[&'a Instruction], dependency: &Dependency) -> BTreeSet<&'a str> {
    let mut writers = BTreeMap::new();
    let mut uses: BTreeMap<&str, usize> = BTreeMap::new();
    for instruction in path {
        let guard =
            instruction.guard_register().filter(|_| instruction.family() == dependency.waiter);
        if let Some(guard) = guard.filter(|guard| writers.get(guard) == Some(&dependency.producer))
        {
            *uses.entry(guard).or_default() += 1;
        }
        writers.extend(
            instruction.registers().0.into_iter().map(|result| (result, instruction.family())),
        );
    }
    let mut uses: Vec<_> = uses.into_iter().collect();
    uses.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    let mut uncovered = (uses.iter().map(|(_, count)| count).sum::<usize>() * 9).div_ceil(10);
    let needed = uses.into_iter().take_while(|&(_, count)| {
        let is_needed = uncovered > 0;
        uncovered = uncovered.saturating_sub(count);
        is_needed
    });
    needed.map(|(register, _)| register).collect()
}
