//! The columns of a table that still has Nsight Compute's alignment. Only by them can an empty or
//! a wrapped cell be read for certain.

use std::ops::Range;

use crate::text::regex;

pub struct Columns(Vec<Range<usize>>);

/// One line of a table. A summary's value is its last column, the average.
pub struct Cells<'a> {
    pub name: &'a str,
    pub unit: &'a str,
    pub value: &'a str,
}

impl Columns {
    /// From the rule under a header, if the two line up.
    pub fn new(header: &str, rule: &str) -> Option<Self> {
        let columns = Self(regex!("-{3,}").find_iter(rule).map(|dashes| dashes.range()).collect());
        let Cells { name, unit, .. } = columns.cut(header)?;
        ((name, unit) == ("Metric Name", "Metric Unit")).then_some(columns)
    }

    /// `None` for a line with text between the columns or beyond them.
    pub fn cut<'a>(&self, line: &'a str) -> Option<Cells<'a>> {
        let [name, unit, .., value] = &self.0[..] else { return None };
        let text =
            |range: Range<usize>| line.get(range.start.min(line.len())..range.end.min(line.len()));
        // A summary's header can be wider than its rule, so only the first gaps are checked.
        let gaps = [name.end..unit.start, unit.end..unit.end + 1, value.end..usize::MAX];
        let is_header = line.contains("Metric Name");
        let fits = gaps
            .into_iter()
            .take(if is_header { 2 } else { 3 })
            .all(|gap| text(gap).is_some_and(|gap| gap.trim().is_empty()));
        let [name, unit, value] =
            [name, unit, value].map(|column| text(column.clone()).map(str::trim));
        fits.then_some(Cells { name: name?, unit: unit?, value: value? })
    }

    /// Whether a name fills its column, and so may go on in the next line.
    pub fn is_full(&self, name: &str) -> bool {
        name.len() >= self.0[0].len()
    }
}
