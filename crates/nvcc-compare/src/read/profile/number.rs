//! Numbers as Nsight Compute prints them in any locale, and as spreadsheets save them again.

use anyhow::{Result, bail};

use crate::text::regex;

/// Keeps sums and ratios finite. No counter comes near it.
const MAX_MAGNITUDE: f64 = 1e30;

/// The file's decimal mark, by the values that can be read only one way.
pub fn decimal_mark<'a>(values: impl Iterator<Item = &'a str>) -> Option<char> {
    let lead: isize = values
        .map(|value| {
            isize::from(read(value, '.').is_some()) - isize::from(read(value, ',').is_some())
        })
        .sum();
    (lead != 0).then_some(if lead > 0 { '.' } else { ',' })
}

/// `None` for a value that is missing, or is text in a row with no unit.
pub fn parse(value: &str, mark: Option<char>, has_unit: bool) -> Result<Option<f64>> {
    let readings = match mark {
        Some(mark) => [read(value, mark), None],
        None => [read(value, '.'), read(value, ',')],
    };
    match readings {
        [Some(point), Some(comma)] if point != comma => {
            // Nsight Compute prints two decimals or six, never three, and groups by commas unless
            // its locale says otherwise.
            if value.contains(',') {
                return Ok(Some(point));
            }
            bail!(
                "{value:?} could be {point} or {comma}; write it with no thousands separator or \
                 with two decimals"
            )
        }
        [Some(number), _] | [_, Some(number)] => Ok(Some(number)),
        _ if regex!(r"(?i)^(\(!\) *)?(n/?a|-?nan|-?inf|no data|-|)$").is_match(value) => Ok(None),
        _ if !has_unit && !regex!(r"^[-+]?[\d.,]+$").is_match(value) => Ok(None),
        _ => match mark.filter(|_| read(value, '.').or(read(value, ',')).is_some()) {
            Some(mark) => {
                bail!("{value:?} does not use the decimal mark of the other values, {mark:?}")
            }
            None => bail!("expected a number, found {value:?}"),
        },
    }
}

fn read(value: &str, mark: char) -> Option<f64> {
    // Thousands may be grouped in threes or, as in India, in twos before the last three.
    let pattern = match mark {
        '.' => {
            regex!(r"^[-+]?(\d*|[1-9]\d{0,2}([, '’]\d{2,3})*[, '’]\d{3})(\.\d*)?([eE][-+]?\d+)?$")
        }
        _ => regex!(r"^[-+]?(\d*|[1-9]\d{0,2}([. '’]\d{3})+)(,\d*)?([eE][-+]?\d+)?$"),
    };
    let value = value.trim_end_matches(['%', ' ']).replace('−', "-");
    if !pattern.is_match(&value) {
        return None;
    }
    let kept = value.chars().filter(|&c| c == mark || c.is_ascii_alphanumeric() || c == '-');
    let plain: String = kept.map(|c| if c == mark { '.' } else { c }).collect();
    plain.parse().ok().filter(|number: &f64| number.abs() < MAX_MAGNITUDE)
}
