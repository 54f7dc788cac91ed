//! Bar charts for the manual.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

const OURS: RGBColor = RGBColor(0, 114, 178);
const THEIRS: RGBColor = RGBColor(160, 160, 160);
const ROW_HEIGHT: i32 = 30;

/// Draws titled panels side by side, each with a value for each label. The first `ours` stand out.
pub fn draw(path: &Path, labels: &[&str], ours: usize, panels: &[(&str, Vec<f64>)]) -> Result<()> {
    let top = |row: usize| 40 + ROW_HEIGHT * row as i32;
    let page = SVGBackend::new(path, (1000, 10 + top(labels.len()) as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    let font = ("sans-serif", 17).into_text_style(&page);
    let (margin, rest) = page.split_horizontally(130);
    for (row, label) in labels.iter().enumerate() {
        margin.draw_text(label, &font, (8, top(row) + 4))?;
    }
    for (area, (title, values)) in rest.split_evenly((1, panels.len())).iter().zip(panels) {
        area.draw_text(title, &font, (0, 12))?;
        let most = values.iter().copied().fold(0.0, f64::max);
        for (row, &value) in values.iter().enumerate() {
            let length = (value / most * f64::from(area.dim_in_pixel().0 - 70)).ceil() as i32;
            let colour = if row < ours { OURS } else { THEIRS };
            area.draw(&Rectangle::new([(0, top(row)), (length, top(row) + 20)], colour.filled()))?;
            area.draw_text(&three_digits(value), &font, (length + 6, top(row) + 4))?;
        }
    }
    Ok(page.present()?)
}

/// Three significant digits, or all those before the point.
pub fn three_digits(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize)
}
