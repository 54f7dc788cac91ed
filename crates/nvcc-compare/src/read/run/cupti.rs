//! Finds the CUPTI library.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const VARIABLE: &str = "NVCC_COMPARE_CUPTI";
/// Where toolkits, conda and distributions keep it, under a toolkit's root.
const FOLDERS: [&str; 5] =
    ["extras/CUPTI/lib64", "lib64", "lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"];

/// The newest CUPTI that the driver can load, which is one of its own major release or older. A
/// CUPTI also records programs that other releases built.
pub fn find(driver_major: u32) -> Result<PathBuf> {
    if let Some(named) = env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from) {
        ensure!(named.is_file(), "{VARIABLE} is {}, which is not a file", named.display());
        return Ok(std::path::absolute(named)?);
    }
    let toolchains = cuda_toolchains::find_all();
    let roots = toolchains.iter().filter_map(|toolchain| toolchain.path().parent()?.parent());
    let in_toolkits = roots.flat_map(|root| FOLDERS.map(|folder| root.join(folder)));
    let search_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = in_toolkits.chain(env::split_paths(&search_path));
    let found =
        folders.flat_map(|folder| libraries(&folder)).filter(|&(major, _)| major <= driver_major);
    found.max_by_key(|&(major, _)| major).map(|(_, path)| path).with_context(|| {
        format!(
            "found no libcupti.so.{driver_major} to time kernels with: install the toolkit's \
             cuda-cupti (conda-forge) or nvidia-cuda-cupti (PyPI), or name the file in {VARIABLE}"
        )
    })
}

/// Each CUPTI in a folder, with its major release.
fn libraries(folder: &Path) -> Vec<(u32, PathBuf)> {
    let library = |entry: fs::DirEntry| {
        let name = entry.file_name();
        let major = name.to_str()?.strip_prefix("libcupti.so.")?.split('.').next()?.parse().ok()?;
        Some((major, entry.path()))
    };
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(library).collect()
}
