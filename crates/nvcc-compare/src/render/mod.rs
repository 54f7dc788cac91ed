//! Turns a report into text, a page, a table or a chart.
//!
//! `outline` decides what is said; the other modules only decide how it looks.

mod block;
mod chart;
mod figures;
mod html;
mod outline;
mod overview;
mod table;
mod terminal;
mod times;

pub use html::html;
pub use terminal::terminal;

use crate::report::Report;
use block::Block;
use outline::{Outline, outline};
use table::escape_markdown;

/// The overview and the profiles, with their notes.
pub fn markdown(report: &Report) -> String {
    let Outline { overview, profiles, .. } = outline(report);
    let paragraph = |block: &Block| match block {
        Block::Table(table) => Some(table.markdown()),
        // The first table needs no heading, and a page that includes it has its own.
        Block::Heading(text) if text == outline::OVERVIEW => None,
        Block::Heading(text) => Some(format!("**{}**\n", escape_markdown(text))),
        Block::Text(text) | Block::Note(text) => Some(escape_markdown(text) + "\n"),
        Block::Code(_) | Block::Chart(_) | Block::Details(..) => None,
    };
    overview.iter().chain(&profiles).filter_map(paragraph).collect::<Vec<_>>().join("\n")
}

/// The overview's charts and notes as one picture, if there is anything to draw.
pub fn svg(report: &Report) -> Option<String> {
    let (mut charts, mut notes) = (Vec::new(), Vec::new());
    let overview = outline(report).overview;
    for block in &overview {
        match block {
            Block::Chart(chart) => charts.push(chart),
            Block::Note(note) => notes.push(note.as_str()),
            _ => {}
        }
    }
    (!charts.is_empty()).then(|| chart::picture(&charts, &notes).into_string() + "\n")
}
