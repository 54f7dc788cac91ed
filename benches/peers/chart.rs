//! Bars of each peer's time and memory.

#[path = "../common/chart.rs"]
mod bars;

use anyhow::Result;

use crate::Reading;

/// Ours is the first of `rows`.
pub fn draw(path: &str, rows: &[(&str, [Reading; 2])]) -> Result<()> {
    let (labels, readings): (Vec<_>, Vec<_>) = rows.iter().map(|(name, of)| (*name, of)).unzip();
    let column = |value: fn(&[Reading; 2]) -> f64| readings.iter().copied().map(value).collect();
    let panels = [
        ("forward, ms", column(|readings| readings[0].seconds * 1e3)),
        ("with backward, ms", column(|readings| readings[1].seconds * 1e3)),
        ("peak memory with backward, MB", column(|readings| readings[1].peak_bytes / 1e6)),
    ];
    bars::draw(path.as_ref(), &labels, 1, &panels)
}
