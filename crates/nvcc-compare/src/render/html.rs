//! The report as one page, with no script and nothing to fetch. maud escapes every name.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::block::Block;
use super::outline::{Outline, outline};
use super::table::Table;
use crate::report::Report;
use crate::text::printable;

pub fn html(report: &Report) -> String {
    let Outline { overview, kernels, profiles } = outline(report);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "nvcc-compare" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "nvcc-compare" }
                (blocks(&overview))
                (blocks(&kernels))
                (blocks(&profiles))
            }
        }
    };
    printable(&page.into_string()) + "\n"
}

fn blocks(all: &[Block]) -> Markup {
    html! {
        @for block in all {
            @match block {
                Block::Heading(text) => h2 { (text) },
                Block::Text(text) => p { (text) },
                Block::Note(text) => p.note { (text) },
                Block::Code(code) => pre { (code) },
                Block::Table(cells) => div.scroll { (table(cells)) },
                Block::Chart(chart) => figure.scroll { (chart.svg()) },
                Block::Details(title, inner) => details { summary { (title) } (blocks(inner)) },
            }
        }
    }
}

fn table(table: &Table) -> Markup {
    let numeric: Vec<_> = (0..table.header.len()).map(|column| table.is_numeric(column)).collect();
    html! {
        table {
            thead { tr { @for (cell, &right) in table.header.iter().zip(&numeric) { th.right[right] { (cell) } } } }
            tbody {
                @for row in &table.rows {
                    tr { @for (cell, &right) in row.iter().zip(&numeric) { td.right[right] { (cell) } } }
                }
            }
        }
    }
}
