//! Condenses the output of `nvdisasm --print-code --print-instruction-encoding`.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use super::Control;

/// Each function's lines, by symbol, in the form that [`Code`](super::Code) reads. Functions that
/// were compiled with it and not inlined follow it, as in the cubin.
pub fn condense(listing: &str, arch: u32) -> Result<HashMap<String, Vec<String>>> {
    let mut sections: Vec<Section> = Vec::new();
    for (index, line) in listing.lines().enumerate() {
        let line = line.trim();
        if let Some(section) =
            line.strip_prefix(".section").filter(|rest| rest.starts_with([' ', '\t']))
        {
            let name = section.split(',').next().unwrap_or_default().trim();
            sections.push(Section { name, ..Section::default() });
        } else if let Some(section) = sections.last_mut() {
            let read = section.read(line, arch);
            read.with_context(|| format!("line {} of the disassembly", index + 1))?;
        }
    }
    let mut functions = HashMap::new();
    for Section { name, lines, pending } in sections {
        ensure!(pending.is_none(), "the disassembly of {name} is cut short");
        functions.extend(name.strip_prefix(".text.").map(|symbol| (symbol.to_owned(), lines)));
    }
    Ok(functions)
}

#[derive(Default)]
struct Section<'a> {
    name: &'a str,
    lines: Vec<String>,
    /// The address and text of an instruction whose second word, with its control code, is to come.
    pending: Option<(&'a str, &'a str)>,
}

impl<'a> Section<'a> {
    fn read(&mut self, line: &'a str, arch: u32) -> Result<()> {
        let comment = line.strip_prefix("/*").and_then(|rest| rest.split_once("*/"));
        if let Some(word) = comment.and_then(|(comment, _)| comment.trim().strip_prefix("0x")) {
            if let Some((address, text)) = self.pending.take() {
                let word = u64::from_str_radix(word, 16).context("a malformed encoding")?;
                self.lines.push(format!("{address} {:05x} {text}", Control::bits(word)));
            }
        } else if let Some((address, text)) = comment {
            ensure!(self.pending.is_none(), "the instruction before has no control code");
            // Before sm_70, braces enclose two instructions that issue together.
            let text = text.split("/*").next().unwrap_or_default();
            let text = text.trim_matches([' ', '\t', ';', '{', '}']);
            if arch >= 70 {
                self.pending = Some((address, text));
            } else {
                self.lines.push(format!("{address} - {text}"));
            }
        } else if line.ends_with(':') && !line.starts_with(".text.") {
            self.lines.push(line.into());
        }
        Ok(())
    }
}
