//! Nsight Compute's CSV: a row for each metric (`--page details`) or each launch (`--page raw`).

use anyhow::{Context, Result, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

use super::{Row, Title};

/// The header row, which follows whatever the profiled program printed.
pub struct Header {
    /// The number of lines before it.
    skipped: usize,
    delimiter: u8,
    names: Vec<String>,
}

impl Header {
    fn column(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|own| own.replace('_', " ").eq_ignore_ascii_case(name))
    }

    /// The columns of a metric's name and value, on the details page.
    fn details(&self) -> Option<(usize, usize)> {
        self.column("Metric Name").zip(self.column("Metric Value").or(self.column("Average")))
    }

    /// The columns that are metrics, on the raw page.
    fn raw_metrics(&self) -> impl Iterator<Item = (usize, &String)> {
        self.names.iter().enumerate().filter(|(_, name)| name.contains("__"))
    }
}

fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).trim(Trim::All).delimiter(delimiter);
    builder.from_reader(text.as_bytes())
}

pub fn find_header(text: &str) -> Option<Header> {
    let candidates =
        text.lines().enumerate().filter(|(_, line)| line.to_lowercase().contains("name"));
    let mut headers = candidates.flat_map(|(skipped, line)| {
        b",;\t|".iter().filter_map(move |&delimiter| {
            let record = reader(line, delimiter).into_records().next()?.ok()?;
            let names = record.iter().map(|name| name.trim_matches('"').into()).collect();
            Some(Header { skipped, delimiter, names })
        })
    });
    headers.find(|header| {
        // Tabs also separate the three columns of a pasted text table.
        let is_pasted = header.delimiter == b'\t' && text.contains("Section:");
        let is_raw =
            header.column("Kernel Name").is_some() && header.raw_metrics().next().is_some();
        is_raw || (header.details().is_some() && !is_pasted)
    })
}

pub fn rows(text: &str, header: &Header) -> Result<Vec<Row>> {
    let records = records(text, header)?;
    let kernel_column = header.column("Kernel Name");
    let cell = |record: &StringRecord, column: Option<usize>| {
        column.and_then(|column| record.get(column)).unwrap_or_default().to_owned()
    };
    let [id, grid, block] = ["ID", "Grid Size", "Block Size"].map(|name| header.column(name));
    let title = |record: &StringRecord| Title {
        id: cell(record, id),
        kernel: cell(record, kernel_column),
        size: grid
            .and(block)
            .map_or(String::new(), |_| format!("{}x{}", cell(record, grid), cell(record, block))),
    };
    let mut rows = Vec::new();
    if let Some((name, value)) = header.details() {
        let unit = header.column("Metric Unit");
        for (line, record) in &records {
            // Rows with no metric hold advice.
            if !record[name].is_empty() {
                let [name, unit, value] =
                    [Some(name), unit, Some(value)].map(|column| cell(record, column));
                rows.push(Row { line: *line, title: title(record), name, unit, value });
            }
        }
    } else {
        // The units stand in a row of their own, which names no kernel.
        let (units, launches): (Vec<_>, Vec<_>) =
            records.iter().partition(|(_, record)| cell(record, kernel_column).is_empty());
        for (line, record) in launches {
            let units = units.iter().rfind(|(units_line, _)| units_line < line);
            rows.extend(header.raw_metrics().map(|(column, name)| Row {
                line: *line,
                title: Title { id: line.to_string(), ..title(record) },
                name: name.clone(),
                unit: units.map_or(String::new(), |(_, units)| cell(units, Some(column))),
                value: cell(record, Some(column)),
            }));
        }
    }
    Ok(rows)
}

/// The rows under the header, with their line numbers. Each reaches the last column that is read.
fn records(text: &str, header: &Header) -> Result<Vec<(usize, StringRecord)>> {
    let last_needed = match header.details() {
        Some((name, value)) => name.max(value),
        None => header.raw_metrics().map(|(column, _)| column).max().unwrap_or(0),
    };
    // Blank the other lines, so that a stray quote in one cannot swallow the rows after it.
    let is_row = |index: usize, line: &str| {
        index > header.skipped && !line.starts_with("==") && !line.starts_with('#')
    };
    let lines =
        text.lines().enumerate().map(|(index, line)| if is_row(index, line) { line } else { "" });
    let body = lines.collect::<Vec<_>>().join("\n");

    let mut records = Vec::new();
    for record in reader(&body, header.delimiter).into_records() {
        let record = record?;
        let position = record.position().context("a row has no position")?;
        let blank_lines =
            body.as_bytes()[position.byte() as usize..].iter().take_while(|&&byte| byte == b'\n');
        let line = position.line() as usize + blank_lines.count();
        let filled = record.iter().filter(|cell| !cell.is_empty()).count();
        let is_header = record.iter().eq(header.names.iter().map(String::as_str));
        // A line of the program's own output has no delimiter.
        if filled <= 1 || is_header {
            continue;
        }
        let (found, expected) = (record.len(), header.names.len());
        ensure!(
            found > last_needed,
            "line {line}: the row has {found} fields, and the header has {expected}"
        );
        ensure!(
            record.iter().skip(expected).all(str::is_empty),
            "line {line}: the row has {found} fields, and the header only {expected}; quote \
             values that hold the delimiter"
        );
        records.push((line, record));
    }
    let last = body.trim_end().lines().last().unwrap_or_default();
    let is_cut = last.starts_with('"') && last.matches('"').count() % 2 == 1;
    ensure!(
        !is_cut,
        "line {}: the file ends inside a quoted field",
        body.trim_end().lines().count()
    );
    Ok(records)
}
