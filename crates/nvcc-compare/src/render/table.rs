//! A table of text.

use comfy_table::{CellAlignment, presets};

/// What stands in a table where there is no figure.
pub const NONE: &str = "-";

pub struct Table {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<'a>(header: impl IntoIterator<Item = &'a str>) -> Self {
        Self { header: header.into_iter().map(Into::into).collect(), rows: Vec::new() }
    }

    /// Whether a column holds figures, which line up on the right.
    pub fn is_numeric(&self, column: usize) -> bool {
        let mut cells = self.rows.iter().filter_map(|row| row.get(column));
        let is_names = ["build", "toolchain"].contains(&self.header[column].as_str());
        column > 0 && !is_names && cells.all(|cell| !cell.starts_with(char::is_alphabetic))
    }

    pub fn plain(&self) -> String {
        self.lay_out(presets::NOTHING, |cell| cell.into()).trim_fmt()
    }

    pub fn markdown(&self) -> String {
        format!("{}\n", self.lay_out(presets::ASCII_MARKDOWN, escape_markdown))
    }

    fn lay_out(&self, preset: &str, escape: impl Fn(&str) -> String) -> comfy_table::Table {
        let cells = |row: &Vec<String>| row.iter().map(|cell| escape(cell)).collect::<Vec<_>>();
        let mut table = comfy_table::Table::new();
        table
            .load_preset(preset)
            .set_header(cells(&self.header))
            .add_rows(self.rows.iter().map(cells));
        for (index, column) in table.column_iter_mut().enumerate() {
            if self.is_numeric(index) {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        table
    }
}

pub fn escape_markdown(text: &str) -> String {
    let text = text.replace(char::is_control, " ");
    crate::text::regex!(r"[\\`*\[\]<>|&~$]|\b_|_\b|^#").replace_all(&text, r"\$0").into_owned()
}
