//! The report as plain text.

use super::block::Block;
use super::outline::{Outline, outline};
use crate::report::Report;
use crate::text::printable;

const WIDTH: usize = 100;

pub fn terminal(report: &Report, verbose: bool) -> String {
    let Outline { overview, kernels, profiles } = outline(report);
    let mut paragraphs = Vec::new();
    // The overview comes last, where it stays on the screen.
    for block in kernels.iter().chain(&profiles).chain(&overview) {
        push(block, verbose, &mut paragraphs);
    }
    printable(&(paragraphs.join("\n\n") + "\n"))
}

fn push(block: &Block, verbose: bool, paragraphs: &mut Vec<String>) {
    let wrapped = |text: &str| {
        let options = textwrap::Options::new(WIDTH)
            .break_words(false)
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        textwrap::fill(text, options.initial_indent(" ").subsequent_indent(" "))
    };
    match block {
        Block::Heading(text) => {
            paragraphs.push(format!("{text}\n{}", "=".repeat(text.chars().count().min(WIDTH))));
        }
        Block::Text(text) | Block::Note(text) => paragraphs.push(wrapped(text)),
        Block::Code(code) => paragraphs.push(textwrap::indent(code, "     ")),
        Block::Table(table) => paragraphs.push(table.plain()),
        Block::Details(_, blocks) if verbose => {
            blocks.iter().for_each(|block| push(block, verbose, paragraphs));
        }
        Block::Details(..) | Block::Chart(_) => {}
    }
}
