//! Hands Rust the files that it shares with the CUDA sources, so that each is written only once.

use std::fs;
use std::path::Path;

use super::{Result, about, write};

/// Wraps `kernels/NAME.def` in a call of the macro `NAME_def!`, as `NAME.def.rs`. The macros are in
/// `src/cuda/launch/`.
pub fn wrap(kernels: &Path, out_dir: &Path) -> Result<()> {
    ["table", "arguments"].into_iter().try_for_each(|name| {
        let path = kernels.join(format!("{name}.def"));
        let text = fs::read_to_string(&path).map_err(about(&path))?;
        write(&out_dir.join(format!("{name}.def.rs")), format!("{name}_def! {{\n{text}}}\n"))
    })
}
