//! The control-flow graph of one function, and its loops.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::read::sass::Instruction;

/// Basic blocks that are entered at `head` and left, or repeated, after one of `tails`.
pub struct Span {
    pub head: usize,
    pub tails: Vec<usize>,
    pub blocks: BTreeSet<usize>,
}

pub struct Graph<'a> {
    code: &'a [Instruction],
    blocks: Vec<Range<usize>>,
    /// The reachable blocks, each before those that it leads to, back edges aside.
    pub order: Vec<usize>,
    /// Without back edges.
    predecessors: Vec<Vec<usize>>,
    /// The blocks that jump back to each loop's head.
    back_edges: BTreeMap<usize, Vec<usize>>,
}

impl<'a> Graph<'a> {
    /// The function that starts at `code[entry]`.
    pub fn new(code: &'a [Instruction], entry: usize) -> Self {
        let mut starts = BTreeSet::from([0, entry, code.len()]);
        for (index, instruction) in code.iter().enumerate() {
            if !instruction.targets.is_empty()
                || !falls_through(instruction)
                || instruction.is("EXIT")
            {
                starts.insert(index + 1);
                starts.extend(&instruction.targets);
            }
        }
        let starts: Vec<_> = starts.into_iter().collect();
        let blocks: Vec<_> = starts.windows(2).map(|pair| pair[0]..pair[1]).collect();
        let predecessors = vec![Vec::new(); blocks.len()];
        let mut graph =
            Self { code, blocks, order: Vec::new(), predecessors, back_edges: BTreeMap::new() };
        graph.search(graph.block_at(entry));
        graph
    }

    pub fn instructions(&self, block: usize) -> &'a [Instruction] {
        &self.code[self.blocks[block].clone()]
    }

    pub fn block_at(&self, index: usize) -> usize {
        self.blocks.partition_point(|block| block.end <= index)
    }

    fn successors(&self, block: usize) -> Vec<usize> {
        let last = &self.code[self.blocks[block].end - 1];
        // BRA.DIV leads to a copy of the code for diverged warps.
        let jumps =
            last.targets.iter().filter(|_| !last.is("BRA.DIV")).map(|&at| self.block_at(at));
        let next = Some(block + 1).filter(|&next| falls_through(last) && next < self.blocks.len());
        jumps.chain(next).collect()
    }

    /// Sorts the edges into forward and back, depth first from the entry.
    fn search(&mut self, entry: usize) {
        let mut seen = vec![false; self.blocks.len()];
        let mut open = seen.clone();
        (seen[entry], open[entry]) = (true, true);
        let mut stack = vec![(entry, self.successors(entry))];
        while let Some((block, successors)) = stack.last_mut() {
            let block = *block;
            match successors.pop() {
                Some(next) if open[next] => self.back_edges.entry(next).or_default().push(block),
                Some(next) => {
                    self.predecessors[next].push(block);
                    if !seen[next] {
                        (seen[next], open[next]) = (true, true);
                        stack.push((next, self.successors(next)));
                    }
                }
                None => {
                    open[block] = false;
                    self.order.push(block);
                    stack.pop();
                }
            }
        }
        self.order.reverse();
    }

    /// `first`, and the blocks that forward edges lead to from it.
    pub fn reachable_from(&self, first: usize) -> BTreeSet<usize> {
        let mut reached = BTreeSet::from([first]);
        for &block in &self.order {
            if self.predecessors[block].iter().any(|before| reached.contains(before)) {
                reached.insert(block);
            }
        }
        reached
    }

    /// The whole function, then its loops in the order of their addresses. A loop is the blocks
    /// that lie on a forward path from its head to a back edge.
    pub fn spans(&self) -> Vec<Span> {
        let span = |(&head, tails): (&usize, &Vec<usize>)| {
            let after_head = self.reachable_from(head);
            let (mut blocks, mut pending) = (BTreeSet::new(), tails.clone());
            while let Some(block) = pending.pop() {
                if after_head.contains(&block) && blocks.insert(block) {
                    pending.extend(&self.predecessors[block]);
                }
            }
            Span { head, tails: tails.clone(), blocks }
        };
        let blocks = || self.order.iter().copied();
        let tails = blocks().filter(|&block| self.successors(block).is_empty()).collect();
        let whole = Span { head: self.order[0], tails, blocks: blocks().collect() };
        let mut loops: Vec<_> = self.back_edges.iter().map(span).collect();
        // A block that only jumps back to an inner loop's head is on no forward path, yet is
        // inside.
        for head in self.order.iter().rev() {
            let Some(inner) = loops.iter().find(|span| span.head == *head) else { continue };
            let blocks = inner.blocks.clone();
            for outer in loops.iter_mut().filter(|outer| outer.blocks.contains(head)) {
                outer.blocks.extend(&blocks);
            }
        }
        std::iter::once(whole).chain(loops).collect()
    }

    /// For each block of `span`: the length of the longest path to its end, and the block before it
    /// on that path.
    pub fn longest_paths(&self, span: &Span, length: impl Fn(usize) -> i64) -> Paths {
        let mut paths = Paths::new();
        for &block in self.order.iter().filter(|block| span.blocks.contains(block)) {
            let before = longest(&paths, &self.predecessors[block]);
            let total = length(block) + before.map_or(0, |(total, _)| total);
            paths.insert(block, (total, before.map(|(_, block)| block)));
        }
        paths
    }

    pub fn longest_path(&self, span: &Span, length: impl Fn(usize) -> i64) -> Vec<usize> {
        let paths = self.longest_paths(span, length);
        let last = longest(&paths, &span.tails).map_or(span.head, |(_, block)| block);
        let mut path: Vec<_> = std::iter::successors(Some(last), |block| paths[block].1).collect();
        path.reverse();
        path
    }

    /// The blocks of `span` that can run in a pass with no block that `is_avoided`.
    pub fn avoiding(&self, span: &Span, is_avoided: impl Fn(usize) -> bool) -> BTreeSet<usize> {
        let blocks = || self.order.iter().copied().filter(|block| span.blocks.contains(block));
        let mut reached = BTreeSet::new();
        for block in blocks().filter(|&block| !is_avoided(block)) {
            if block == span.head
                || self.predecessors[block].iter().any(|before| reached.contains(before))
            {
                reached.insert(block);
            }
        }
        let mut usual = BTreeSet::new();
        for block in blocks().rev().filter(|block| reached.contains(block)) {
            let next = self.successors(block);
            let goes_on = |next: &usize| {
                usual.contains(next)
                    || self.back_edges.get(next).is_some_and(|tails| tails.contains(&block))
            };
            if next.is_empty() || next.iter().any(goes_on) {
                usual.insert(block);
            }
        }
        usual
    }

    /// A block's length, or a penalty if it calls: a call that can be avoided is taken to be rare.
    pub fn length(&self, block: usize) -> i64 {
        let code = self.instructions(block);
        code.len() as i64 * if code.iter().any(Instruction::is_call) { SLOW_PATH } else { 1 }
    }
}

/// What each instruction of a slow path counts for in a path's length.
pub const SLOW_PATH: i64 = -8;

pub type Paths = BTreeMap<usize, (i64, Option<usize>)>;

fn longest(paths: &Paths, blocks: &[usize]) -> Option<(i64, usize)> {
    blocks.iter().filter_map(|block| Some((paths.get(block)?.0, *block))).max()
}

fn falls_through(instruction: &Instruction) -> bool {
    instruction.guard.is_some()
        || match instruction.mnemonic() {
            // A second operand is a condition.
            "BRA" => instruction.operands.contains(',') || instruction.has_modifier("DIV"),
            "CALL" => instruction.is_call(),
            "EXIT" | "RET" | "BRX" | "BRXU" | "JMP" | "JMX" | "BPT" => false,
            _ => true,
        }
}
