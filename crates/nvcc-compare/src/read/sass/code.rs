//! A kernel's instructions, with the text that a saved report holds for them.

use std::collections::HashMap;
use std::ops::Deref;

use anyhow::{Context, Error, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Control, Instruction};
use crate::text::regex;

/// At least one instruction. A line is a label with its colon, or an address, a control code
/// (both in hexadecimal; `-` before sm_70) and an instruction: `04e0 007e4 @!P5 FMUL R2, R2, 0.5`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(into = "Vec<String>", try_from = "Vec<String>")]
pub struct Code {
    lines: Vec<String>,
    instructions: Vec<Instruction>,
}

impl Code {
    /// Whether the instructions are the same, apart from the names of labels and symbols.
    pub fn is_same(&self, other: &Self) -> bool {
        fn essence(i: &Instruction) -> impl PartialEq {
            // Text in backticks, or after `32@lo(`, is a symbol that the linker fills in.
            let operands = i.operands.split(['`', '(']).next();
            (&i.guard, &i.opcode, operands, i.control, &i.targets, i.callee)
        }
        self.iter().map(essence).eq(other.iter().map(essence))
    }
}

impl Deref for Code {
    type Target = [Instruction];

    fn deref(&self) -> &[Instruction] {
        &self.instructions
    }
}

impl From<Code> for Vec<String> {
    fn from(code: Code) -> Self {
        code.lines
    }
}

impl TryFrom<Vec<String>> for Code {
    type Error = Error;

    fn try_from(lines: Vec<String>) -> Result<Self> {
        let (mut instructions, mut labels) = (Vec::<Instruction>::new(), HashMap::new());
        let mut jumps = Vec::new();
        for line in &lines {
            if let Some(label) = line.strip_suffix(':') {
                labels.insert(label, instructions.len());
                continue;
            }
            let mut instruction = parse(line).with_context(|| format!("in {line:?}"))?;
            // A separately compiled function starts again at 0, and is shown as if it followed.
            if let Some(last) =
                instructions.last().filter(|last| last.address >= instruction.address)
            {
                instruction.address =
                    last.address.checked_add(16).context("an address is too large")?;
            }
            if matches!(instruction.mnemonic(), "BRA" | "BRX" | "BRXU" | "JMP" | "JMX" | "CALL") {
                jumps.push((instructions.len(), line));
            }
            instructions.push(instruction);
        }
        ensure!(!instructions.is_empty(), "there is no instruction");
        labels.retain(|_, index| *index < instructions.len());
        for (index, line) in jumps {
            let jump = &mut instructions[index];
            // A CALL to a local label is a jump: the assembler leaves long loops that way.
            for label in regex!(r"\.L_\w+").find_iter(line).map(|label| label.as_str()) {
                jump.targets
                    .push(*labels.get(label).with_context(|| format!("no code at {label}"))?);
            }
            if jump.is_call() {
                let name = line.split_once("`(").map(|(_, name)| name.trim_end_matches(')'));
                jump.callee = name.and_then(|name| labels.get(name)).copied();
            }
        }
        Ok(Self { lines, instructions })
    }
}

fn parse(line: &str) -> Result<Instruction> {
    fn first_word(text: &str) -> (&str, &str) {
        text.split_once(' ').map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
    }
    let (address, rest) = first_word(line);
    let (control, text) = first_word(rest);
    let (guard, text) = match text.strip_prefix('@').map(first_word) {
        Some((guard, rest)) => (Some(guard), rest),
        None => (None, text),
    };
    let (opcode, operands) = first_word(text);
    ensure!(opcode.starts_with(|c: char| c.is_ascii_uppercase()), "no opcode");
    let control = (control != "-").then(|| u32::from_str_radix(control, 16)).transpose();
    Ok(Instruction {
        address: u32::from_str_radix(address, 16).context("a malformed address")?,
        guard: guard.map(Into::into),
        opcode: opcode.into(),
        operands: operands.split("(*").next().unwrap_or_default().trim().into(),
        control: control
            .context("a malformed control code")?
            .map(Control::from_bits)
            .unwrap_or_default(),
        ..Instruction::default()
    })
}
