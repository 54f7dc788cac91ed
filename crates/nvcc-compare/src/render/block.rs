//! The pieces that every format is made of.

use super::chart::Chart;
use super::table::Table;

pub enum Block {
    Heading(String),
    Text(String),
    Note(String),
    Code(String),
    Table(Table),
    Chart(Chart),
    /// Shown on request, under a title.
    Details(&'static str, Vec<Block>),
}
