//! One profiler metric across reports, and how it is shown.

use serde::{Deserialize, Serialize};

/// Percentages are judged against at least this, or a hit rate that goes from 0.01% to 0.05%
/// would top the list.
const PERCENT_FLOOR: f64 = 20.0;

#[derive(Debug, Deserialize, Serialize)]
pub struct Metric {
    pub name: String,
    /// With no prefix: seconds, bytes, cycles.
    pub unit: String,
    /// One for each report.
    pub values: Vec<Option<f64>>,
}

impl Metric {
    pub fn value(&self, report: usize) -> Option<f64> {
        self.values.get(report).copied().flatten()
    }

    /// The value in `report` over that in the first.
    pub fn ratio(&self, report: usize) -> Option<f64> {
        Some(self.value(report)? / self.value(0)?).filter(|ratio| ratio.is_finite())
    }

    /// How much it changed: its range over its largest value.
    pub fn significance(&self) -> f64 {
        let values = || self.values.iter().flatten().copied();
        let (low, high) =
            (values().fold(f64::INFINITY, f64::min), values().fold(f64::NEG_INFINITY, f64::max));
        let floor = if self.unit == "%" { PERCENT_FLOOR } else { f64::MIN_POSITIVE };
        let share = (high - low) / high.abs().max(low.abs()).max(floor);
        // Converting units leaves a rounding error.
        if share > 1e-9 { share } else { 0.0 }
    }
}

/// A metric's unit and values as they are shown: with two decimals unless they are whole or large.
pub fn display(metric: &Metric) -> (String, Vec<Option<String>>) {
    let (unit, scale) = display_unit(metric);
    let scaled = || metric.values.iter().map(|value| value.map(|value| value / scale));
    let has_fraction = scaled().flatten().any(|value| value.fract() != 0.0);
    let show = |value: f64| {
        if has_fraction && value.abs() < 1000.0 { format!("{value:.2}") } else { grouped(value) }
    };
    (unit, scaled().map(|value| value.map(show)).collect())
}

fn grouped(value: f64) -> String {
    let mut text = format!("{value:.0}");
    let first_digit = usize::from(text.starts_with('-'));
    for at in (first_digit + 1..text.len().saturating_sub(2)).rev().step_by(3) {
        text.insert(at, ',');
    }
    text
}

/// The unit to show a metric in, and what to divide its values by.
pub fn display_unit(metric: &Metric) -> (String, f64) {
    let steps: &[_] = match metric.unit.as_str() {
        "second" => &[("s", 1.0), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)],
        "byte/second" => &[("GB/s", 1e9), ("MB/s", 1e6)],
        "cycle/second" => &[("GHz", 1e9), ("MHz", 1e6)],
        _ => &[],
    };
    let largest =
        metric.values.iter().flatten().fold(0.0, |largest, value| value.abs().max(largest));
    let step = steps.iter().find(|&&(_, scale)| largest >= scale);
    step.map_or((metric.unit.clone(), 1.0), |&(unit, scale)| (unit.into(), scale))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_shown_grouped() {
        let shown = |values: &[f64]| {
            let values = values.iter().copied().map(Some).collect();
            let (_, shown) = display(&Metric { name: String::new(), unit: String::new(), values });
            shown.into_iter().flatten().collect::<Vec<_>>()
        };
        assert_eq!(shown(&[0.5, 64.0]), ["0.50", "64.00"]);
        assert_eq!(shown(&[64.0, 10_192_464_512.0]), ["64", "10,192,464,512"]);
        assert_eq!(shown(&[1000.0, -123_456.7]), ["1,000", "-123,457"]);
    }
}
