//! Follows one warp through a function, for its loops' trip counts and its memory accesses.

use std::collections::{BTreeMap, HashMap};

use super::graph::{Graph, Span};
use super::value::Comparison;
use super::warp::{Access, Warp};
use crate::read::sass::Instruction;

/// Passes that are run before a loop's counter is extrapolated: enough to see that it is linear.
const RUN_PASSES: usize = 3;

/// How often a loop runs.
#[derive(Clone, Copy, Debug)]
pub struct Trips {
    /// With made-up parameters, which are the same for every build.
    pub count: u64,
    /// It does not depend on the parameters.
    pub is_constant: bool,
}

/// Returns the trips of the loops that can be counted, by their heads. `spans[0]` is the function.
pub fn follow<'a>(
    graph: &Graph<'a>,
    spans: &[Span],
    start: &Warp<'a>,
    accesses: &mut HashMap<u32, Access>,
) -> BTreeMap<usize, Trips> {
    let paths = graph.longest_paths(&spans[0], |block| graph.length(block));
    let (mut after, mut trips) = (BTreeMap::<usize, Warp>::new(), BTreeMap::new());
    for &block in &graph.order {
        let mut warp = paths[&block].1.map_or(start, |before| &after[&before]).clone();
        if let Some(span) = spans[1..].iter().find(|span| span.head == block) {
            trips.extend(count(graph, span, warp.clone()).map(|count| (block, count)));
        }
        for instruction in graph.instructions(block) {
            accesses.extend(warp.access(instruction).map(|access| (instruction.address, access)));
            warp.execute(instruction);
        }
        after.insert(block, warp);
    }
    trips
}

/// What a way out of a loop saw in one pass.
struct Test {
    comparison: Comparison,
    leaves: [bool; 2],
}

fn count<'a>(graph: &Graph<'a>, span: &Span, mut warp: Warp<'a>) -> Option<Trips> {
    let path = graph.longest_path(span, |block| graph.length(block));
    let mut exits: BTreeMap<u32, Vec<Test>> = BTreeMap::new();
    for &block in path.iter().cycle().take(RUN_PASSES * path.len()) {
        for instruction in graph.instructions(block) {
            if let Some(test) = test(graph, span, block, instruction, &warp) {
                exits.entry(instruction.address).or_default().push(test);
            }
            warp.execute(instruction);
        }
    }
    let [first, second] =
        [0, 1].map(|sample| exits.values().filter_map(|tests| solve(tests, sample)).min());
    // One pass is also what an overflow of the made-up parameters gives, unless they play no part.
    let is_fixed = |test: &Test| test.comparison.differences[0] == test.comparison.differences[1];
    let count = first.filter(|&count| count > 1 || exits.values().flatten().all(is_fixed))?;
    Some(Trips { count, is_constant: first == second })
}

fn test(graph: &Graph, span: &Span, block: usize, jump: &Instruction, warp: &Warp) -> Option<Test> {
    let leaves_if_taken = match jump.targets[..] {
        [] if jump.is("EXIT") => true,
        [target] if !span.blocks.contains(&graph.block_at(target)) => true,
        [_] if !span.blocks.contains(&(block + 1)) => false,
        _ => return None,
    };
    let condition = jump.guard.as_deref().or_else(|| Some(jump.operands.split_once(',')?.0))?;
    let value = Some(warp.read(condition)).filter(|value| !value.is_opaque)?;
    let leaves = value.first_lanes().map(|taken| (taken != 0) == leaves_if_taken);
    Some(Test { comparison: value.comparison?, leaves })
}

/// The pass in which a test first leaves the loop, counting from 1.
fn solve(tests: &[Test], sample: usize) -> Option<u64> {
    if let Some(pass) = tests.iter().position(|test| test.leaves[sample]) {
        return Some(pass as u64 + 1);
    }
    let differences: Vec<_> =
        tests.iter().map(|test| test.comparison.differences[sample]).collect();
    let [first, second, third] = differences[..] else { return None };
    let step = second - first;
    if step == 0 || third - second != step {
        return None;
    }
    let (holds, at_zero) = (tests[0].comparison.holds, -first / step);
    let flips = |&steps: &i64| steps > 0 && holds(first + steps * step) != holds(first);
    [at_zero, at_zero + 1].into_iter().find(flips).map(|steps| steps as u64 + 1)
}
