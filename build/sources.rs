//! The translation units, and what each depends on.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::settings::hash;
use super::{Result, about};

/// One `.cu` file, which becomes one module.
pub struct Unit {
    pub name: String,
    pub path: PathBuf,
    /// Changes with the file and with any header that it reaches, but not with their folder.
    pub fingerprint: u64,
}

/// The `.cu` files directly in `dir`, by name.
pub fn units(dir: &Path) -> Result<Vec<Unit>> {
    println!("cargo::rerun-if-changed={}", dir.display());
    let mut units = Vec::new();
    for entry in fs::read_dir(dir).map_err(about(dir))? {
        let entry = entry.map_err(about(dir))?;
        let (path, file_name) = (entry.path(), entry.file_name());
        let name = file_name.to_str().and_then(|name| name.strip_suffix(".cu"));
        // Editors keep lock files with names like `.#forward.cu`.
        if let Some(name) = name.filter(|name| !name.starts_with('.')) {
            let mut files = BTreeMap::new();
            read_with_headers(&path, &mut files)?;
            let fingerprint = hash(files.values().collect::<Vec<_>>());
            units.push(Unit { name: name.to_owned(), path, fingerprint });
        }
    }
    units.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(units)
}

fn read_with_headers(path: &Path, files: &mut BTreeMap<PathBuf, String>) -> Result<()> {
    let path = path.canonicalize().map_err(about(path))?;
    if files.contains_key(&path) {
        return Ok(());
    }
    let text = fs::read_to_string(&path).map_err(about(&path))?;
    let headers: Vec<_> =
        text.lines().filter_map(included).map(|h| path.with_file_name(h)).collect();
    files.insert(path, text);
    // The compiler has the better message for a header that is missing.
    headers.iter().filter(|h| h.exists()).try_for_each(|header| read_with_headers(header, files))
}

fn included(line: &str) -> Option<&str> {
    let directive = line.trim_start().strip_prefix('#')?.trim_start();
    directive.strip_prefix("include")?.split('"').nth(1)
}
