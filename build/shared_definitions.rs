//! Hands Rust the files that it shares with the CUDA sources, so that each is written only once.

use std::fs;
use std::path::Path;

use super::{Result, about, write};

/// Wraps each `kernels/NAME.def` in a call of the macro that reads it, as `NAME.def.rs`.
pub fn wrap(kernels: &Path, out_dir: &Path) -> Result<()> {
    for entry in fs::read_dir(kernels).map_err(about(kernels))? {
        let entry = entry.map_err(about(kernels))?;
        let (path, name) = (entry.path(), entry.file_name());
        let (name, reader) = match name.to_str() {
            Some(name @ "table.def") => (name, "table_def"),
            // Editors keep lock files with names like `.#arguments.def`.
            Some(name) if name.ends_with(".def") && !name.starts_with('.') => (name, "arguments"),
            _ => continue,
        };
        let text = fs::read_to_string(&path).map_err(about(&path))?;
        write(&out_dir.join(format!("{name}.rs")), format!("{reader}! {{\n{text}}}\n"))?;
    }
    Ok(())
}
