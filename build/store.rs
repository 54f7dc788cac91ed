//! A folder of compiled units, each named after everything that went into it.
//!
//! A unit is `KEY.cubin` and `KEY.ptx`, or an empty `KEY.unsupported` if the toolchain lacks the
//! architecture. Files are renamed into place, the PTX last, so builds may share a folder or be killed.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, process};

use super::{Result, about, write};

pub struct Store(PathBuf);

impl Store {
    pub fn open(dir: PathBuf) -> Result<Self> {
        fs::create_dir_all(&dir).map_err(about(&dir))?;
        Ok(Self(dir))
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    pub fn has(&self, key: &str) -> bool {
        self.has_code(key) || self.file(key, "unsupported").exists()
    }

    pub fn has_code(&self, key: &str) -> bool {
        self.file(key, "ptx").exists() && self.file(key, "cubin").exists()
    }

    pub fn ptx(&self, key: &str) -> Result<String> {
        let path = self.file(key, "ptx");
        fs::read_to_string(&path).map_err(about(&path))
    }

    pub fn put_code(&self, key: &str, cubin: &[u8], ptx: &str) -> Result<()> {
        self.put(key, "cubin", cubin)?;
        self.put(key, "ptx", ptx.as_bytes())
    }

    pub fn put_unsupported(&self, key: &str) -> Result<()> {
        self.put(key, "unsupported", &[])
    }

    /// Copies what this store has under `key`.
    pub fn copy(&self, key: &str, to: &Self) -> Result<()> {
        if !self.has_code(key) {
            return to.put_unsupported(key);
        }
        let cubin = self.file(key, "cubin");
        to.put_code(key, &fs::read(&cubin).map_err(about(&cubin))?, &self.ptx(key)?)
    }

    /// Removes every other file, so that the folder does not grow with each edit of a kernel.
    pub fn keep_only(&self, keys: &HashSet<&str>) -> Result<()> {
        for entry in fs::read_dir(&self.0).map_err(about(&self.0))? {
            let path = entry.map_err(about(&self.0))?.path();
            let key = path.file_stem().unwrap_or_default().to_string_lossy();
            if path.is_file() && !keys.contains(&*key) {
                fs::remove_file(&path).map_err(about(&path))?;
            }
        }
        Ok(())
    }

    fn file(&self, key: &str, extension: &str) -> PathBuf {
        self.0.join(format!("{key}.{extension}"))
    }

    fn put(&self, key: &str, extension: &str, contents: &[u8]) -> Result<()> {
        let (partial, path) =
            (self.file(key, &format!("{}.partial", process::id())), self.file(key, extension));
        write(&partial, contents)?;
        fs::rename(&partial, &path).map_err(about(&path))
    }
}
