//! Issues a loop, cycle by cycle, for the warps that are resident on one scheduler.
//!
//! The policy is the one that Huerta et al. found on Ampere (arXiv 2503.20481): stay with the same
//! warp while it can issue, and otherwise take the youngest that can.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use super::SCHEDULERS_PER_SM;
use super::machine::{Cost, Machine, Pipe, QUEUE_DEPTH};
use super::registers::{Operands, RegisterFile};
use crate::analyse::figures::Occupancy;
use crate::analyse::flow::Access;
use crate::read::sass::{Control, Instruction, SCOREBOARDS};
use crate::text::regex;

/// Passes by each warp during the measurement. A quarter as many come before it.
const MEASURED_PASSES: usize = 64;
/// A long pass is run less often, to issue about so many instructions, but at least [`MIN_PASSES`].
const ISSUE_BUDGET: usize = 1 << 17;
const MIN_PASSES: usize = 4;
/// A short loop runs more passes, so that a long latency at either end does not show.
const MIN_INSTRUCTIONS_PER_PASS: usize = 256;
/// How far a scoreboard can count.
const SCOREBOARD_DEPTH: usize = 63;

/// All in cycles for one pass by one warp.
#[derive(Clone, Debug)]
pub struct Timing {
    /// The scheduler's cycles, once the warps' waits have overlapped as far as they can.
    pub cycles: f64,
    /// The cycles that the issue slot and each pipe would need if nothing else held them up.
    pub busy: BTreeMap<&'static str, f64>,
    /// How long an instruction (first index) waits on the scoreboard of another (second).
    pub waits: BTreeMap<(usize, usize), f64>,
    /// Opcodes that were charged an issue slot and nothing more.
    pub unknown: BTreeSet<String>,
    /// What the global loads and stores would take at the DRAM's rate.
    pub dram_cycles: f64,
}

/// `path` must not be empty, and `occupancy` must have room for a block.
pub fn simulate(
    machine: &Machine,
    path: &[&Instruction],
    accesses: &HashMap<u32, Access>,
    occupancy: &Occupancy,
) -> Timing {
    let mut unknown = BTreeSet::new();
    let step = |(&instruction, next): (&&Instruction, &&Instruction)| {
        let cost =
            machine.cost(instruction, accesses.get(&instruction.address)).unwrap_or_else(|| {
                unknown.insert(instruction.mnemonic().to_owned());
                Cost::SLOT
            });
        let is_taken =
            instruction.targets.len() == 1 && next.address.wrapping_sub(instruction.address) != 16;
        Step::new(instruction, cost, if is_taken { machine.taken_branch } else { 0 })
    };
    let steps: Vec<_> = path.iter().zip(path.iter().cycle().skip(1)).map(step).collect();

    let mut scheduler = Scheduler::new(&steps, occupancy);
    let round = steps.len().max(MIN_INSTRUCTIONS_PER_PASS) * scheduler.warps.len();
    let rounds = (ISSUE_BUDGET / round).clamp(MIN_PASSES, MEASURED_PASSES);
    scheduler.run(round * rounds.div_ceil(4));
    scheduler.waits.clear();
    let elapsed = scheduler.run(round * rounds);
    let passes = (round * rounds) as f64 / steps.len() as f64;

    let busy = busy_cycles(machine, &steps);
    Timing {
        // What is queued at the end of the measurement would put this a hair under the floor.
        cycles: busy.values().fold(elapsed as f64 / passes, |cycles, &floor| cycles.max(floor)),
        busy,
        waits: scheduler.waits.into_iter().map(|(pair, sum)| (pair, sum as f64 / passes)).collect(),
        unknown,
        dram_cycles: f64::from(super::memory::global_bytes(path, accesses)) / machine.dram_bytes,
    }
}

fn busy_cycles(machine: &Machine, steps: &[Step]) -> BTreeMap<&'static str, f64> {
    let mut busy = BTreeMap::from([("issue", steps.len() as f64)]);
    let mut heavy_only = 0.0;
    for Step { cost, .. } in steps {
        if let Some(unit) = cost.unit() {
            *busy.entry(unit).or_default() += f64::from(cost.busy);
        }
        if cost.pipes == [Pipe::FmaHeavy] {
            heavy_only += f64::from(cost.busy);
        }
    }
    if let Some(fma) = busy.get_mut("FMA") {
        *fma = f64::max(*fma / machine.fp32_pipes.len() as f64, heavy_only);
    }
    busy.insert("register file", RegisterFile::cycles(steps.iter().map(|step| &step.operands)));
    busy
}

/// An instruction, as far as the scheduler cares.
struct Step {
    control: Control,
    /// Cycles until the warp can issue again, scoreboards aside.
    delay: u32,
    cost: Cost,
    operands: Operands,
    is_barrier: bool,
    /// `DEPBAR.LE`: a scoreboard, and how many of its operations may still be pending.
    partial_wait: Option<(usize, usize)>,
}

impl Step {
    fn new(instruction: &Instruction, cost: Cost, penalty: u32) -> Self {
        let pattern =
            Some(regex!(r"^SB([0-5]), 0x([0-9a-f]+)")).filter(|_| instruction.is("DEPBAR"));
        let partial_wait =
            pattern.and_then(|pattern| pattern.captures(&instruction.operands)).and_then(|wait| {
                Some((wait[1].parse().ok()?, usize::from_str_radix(&wait[2], 16).ok()?))
            });
        let is_barrier = instruction.is("BAR") && !instruction.has_modifier("ARV");
        let is_fixed = cost.pipes.first().is_some_and(|pipe| !pipe.is_queued());
        let operands = if is_fixed { Operands::new(instruction) } else { Operands::default() };
        let control = instruction.control;
        let delay = control.cycles().max(1 + u32::from(control.yields)) + penalty;
        Self { control, delay, cost, operands, is_barrier, partial_wait }
    }
}

#[derive(Default)]
struct Warp {
    block: u32,
    next: usize,
    ready_at: u64,
    at_barrier: bool,
    /// For each scoreboard, latest first: when an operation frees it, and which step that was.
    scoreboards: [VecDeque<(u64, usize)>; SCOREBOARDS],
}

impl Warp {
    fn hold(&mut self, scoreboard: usize, until: u64, step: usize) {
        let holders = &mut self.scoreboards[scoreboard];
        holders.insert(holders.partition_point(|&(other, _)| other > until), (until, step));
        holders.truncate(SCOREBOARD_DEPTH);
    }

    /// The last operation to finish of those that `step` waits for.
    fn awaited(&self, step: &Step) -> Option<(u64, usize)> {
        let masked = (0..SCOREBOARDS).filter(|index| step.control.wait_mask >> index & 1 == 1);
        let waits = masked.map(|index| (index, 0)).chain(step.partial_wait);
        waits.filter_map(|(index, pending)| self.scoreboards[index].get(pending).copied()).max()
    }
}

struct Scheduler<'a> {
    steps: &'a [Step],
    /// Oldest first.
    warps: Vec<Warp>,
    current: usize,
    now: u64,
    free_at: [u64; Pipe::COUNT],
    /// For each queued pipe, when its last few instructions leave the queue.
    queues: [VecDeque<u64>; Pipe::COUNT],
    registers: RegisterFile,
    waits: BTreeMap<(usize, usize), u64>,
}

impl<'a> Scheduler<'a> {
    /// Warps are dealt to the schedulers in turn. This is the one that gets the fewest.
    fn new(steps: &'a [Step], occupancy: &Occupancy) -> Self {
        let block_warps = occupancy.warps / occupancy.blocks;
        let warp = |turn| Warp { block: turn * SCHEDULERS_PER_SM / block_warps, ..Warp::default() };
        Self {
            steps,
            warps: (0..(occupancy.warps / SCHEDULERS_PER_SM).max(1)).map(warp).collect(),
            current: 0,
            now: 0,
            free_at: Default::default(),
            queues: Default::default(),
            registers: RegisterFile::default(),
            waits: BTreeMap::new(),
        }
    }

    /// Returns the cycles that it took to issue so many instructions.
    fn run(&mut self, instructions: usize) -> u64 {
        let start = self.now;
        for _ in 0..instructions {
            (self.now, self.current) = self.pick();
            self.issue();
            self.now += 1;
        }
        self.now - start
    }

    /// The next cycle in which a warp can issue, and the warp that the policy prefers then.
    fn pick(&self) -> (u64, usize) {
        let candidates = std::iter::once(self.current).chain((0..self.warps.len()).rev());
        // Some warp is always running, since the last to reach a barrier opens it.
        let mut soonest = (u64::MAX, self.current);
        for warp in candidates.filter(|&warp| !self.warps[warp].at_barrier) {
            match self.earliest(warp) {
                at if at == self.now => return (at, warp),
                at if at < soonest.0 => soonest = (at, warp),
                _ => {}
            }
        }
        soonest
    }

    fn earliest(&self, warp: usize) -> u64 {
        let warp = &self.warps[warp];
        let accepted = self.steps[warp.next].cost.pipes.iter().map(|&pipe| self.accepts_at(pipe));
        accepted.min().unwrap_or(0).max(warp.ready_at).max(self.now)
    }

    fn accepts_at(&self, pipe: Pipe) -> u64 {
        if pipe.is_queued() {
            self.queues[pipe as usize].get(QUEUE_DEPTH - 1).copied().unwrap_or(0)
        } else {
            self.free_at[pipe as usize]
        }
    }

    /// Returns the cycle in which a pipe starts on the instruction.
    fn dispatch(&mut self, cost: &Cost) -> u64 {
        let Some(&pipe) = cost.pipes.iter().find(|&&pipe| self.accepts_at(pipe) <= self.now) else {
            return self.now;
        };
        let start = self.free_at[pipe as usize].max(self.now);
        self.free_at[pipe as usize] = start + u64::from(cost.busy);
        if pipe.is_queued() {
            self.queues[pipe as usize].push_front(start + u64::from(cost.busy));
            self.queues[pipe as usize].truncate(QUEUE_DEPTH);
        }
        start
    }

    fn issue(&mut self) {
        let (steps, index) = (self.steps, self.warps[self.current].next);
        let Step { control, delay, cost, operands, is_barrier, .. } = &steps[index];
        // An instruction that waits for a register bank holds up every warp.
        self.now = self.registers.read(self.current, operands, self.now);
        let start = self.dispatch(cost);

        let warp = &mut self.warps[self.current];
        let holds = [
            (control.write_scoreboard, cost.latency),
            (control.read_scoreboard, cost.read_latency),
        ];
        for (scoreboard, latency) in holds {
            if let Some(scoreboard) = scoreboard {
                warp.hold(scoreboard, start + u64::from(latency), index);
            }
        }
        warp.next = (index + 1) % steps.len();
        warp.ready_at = self.now + u64::from(*delay);
        let awaited = warp.awaited(&steps[warp.next]).filter(|&(until, _)| until > warp.ready_at);
        if let Some((until, holder)) = awaited {
            *self.waits.entry((warp.next, holder)).or_default() += until - warp.ready_at;
            warp.ready_at = until;
        }
        if *is_barrier {
            self.arrive();
        }
    }

    fn arrive(&mut self) {
        self.warps[self.current].at_barrier = true;
        let block = self.warps[self.current].block;
        if self.warps.iter().all(|warp| warp.block != block || warp.at_barrier) {
            for warp in self.warps.iter_mut().filter(|warp| warp.block == block) {
                warp.at_barrier = false;
            }
        }
    }
}
