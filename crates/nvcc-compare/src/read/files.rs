//! Sorts the files on the command line by kind.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::profile::Profile;
use crate::text::{self, regex};

/// The report that describes a folder of programs.
pub const FOLDER_REPORT: &str = "builds.json";

const MAX_MEBIBYTES: u64 = 256;
const SOURCES: [&str; 2] = ["cu", "cuh"];

pub struct Input {
    pub path: PathBuf,
    /// The shortest name that tells it from the other inputs.
    pub label: String,
    pub kind: Kind,
}

pub enum Kind {
    Source,
    /// A cubin, or a file that holds some.
    Binary,
    PipedCubin(Vec<u8>),
    Profile(Profile),
    /// The text of a report saved by `--json`.
    Saved(String),
}

pub fn read(files: &[PathBuf]) -> Result<Vec<Input>> {
    let mut inputs: Vec<Input> = Vec::new();
    for (path, label) in files.iter().zip(labels(files)) {
        let described = Some(path.join(FOLDER_REPORT)).filter(|report| report.is_file());
        let path = described.unwrap_or_else(|| path.clone());
        let kind = classify(&path, &label).with_context(|| path.display().to_string())?;
        let is_repeat =
            matches!(kind, Kind::Source) && inputs.iter().any(|other| other.path == path);
        ensure!(!is_repeat, "{}: given twice", path.display());
        inputs.push(Input { path, label, kind });
    }
    Ok(inputs)
}

fn classify(path: &Path, label: &str) -> Result<Kind> {
    // A library can be far larger than the cubins in it, so it is not read here.
    if path.is_file() && is_binary(&read_start(path)?) {
        return Ok(Kind::Binary);
    }
    let (bytes, extension) = (read_limited(path)?, extension(path));
    if SOURCES.contains(&extension.as_str()) {
        return Ok(Kind::Source);
    }
    if is_binary(&bytes) {
        return Ok(Kind::PipedCubin(bytes));
    }
    if let Some(remedy) = remedy(&extension) {
        bail!(remedy);
    }
    let text = text::decode(&bytes);
    if extension == "json" || text.trim_start().starts_with('{') {
        return Ok(Kind::Saved(text));
    }
    Profile::parse(label.into(), &text).map(Kind::Profile)
}

/// Whether a file that starts so is a cubin, an object, a library, a program or a fat binary.
fn is_binary(bytes: &[u8]) -> bool {
    [&b"\x7fELF"[..], b"!<arch>\n", b"\x50\xed\x55\xba"]
        .iter()
        .any(|magic| bytes.starts_with(magic))
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// What to tell a user who gives a related kind of file.
fn remedy(extension: &str) -> Option<&'static str> {
    Some(match extension {
        "cubin" => "not a cubin: it has no ELF header",
        "fatbin" | "o" | "so" | "a" => {
            "not a fat binary, an ELF file or an archive: it lacks their headers"
        }
        "ncu-rep" | "nsight-cuprof-report" => {
            "a binary report; export it with `ncu --import FILE --csv`"
        }
        "ptx" => "PTX is not machine code; assemble it with `ptxas -arch=sm_86`",
        "c" | "cc" | "cpp" | "cxx" | "h" | "hpp" => "CUDA source must end in .cu",
        _ => return None,
    })
}

/// Whether `path` is code, a profile or a benchmark's times, even damaged: all that the tool reads
/// and could not write again.
pub fn is_users_own(path: &Path) -> bool {
    let extension = extension(path);
    let has_signs = |bytes: Vec<u8>| {
        let (text, signs) = (
            text::decode(&bytes),
            regex!(
                r#"(?m)^\s*(==PROF==|==ERROR==|Section: |#\s*(include|define|pragma)\b)|Metric Name|"Kernel Name""#
            ),
        );
        let is_times = serde_json::from_str::<serde_json::Value>(&text)
            .map(|json| json.get("times").is_some());
        is_binary(&bytes)
            || is_times.unwrap_or_else(|_| {
                !text.starts_with(['<', '|'])
                    && (signs.is_match(&text) || Profile::parse(String::new(), &text).is_ok())
            })
    };
    let is_named_so = SOURCES.contains(&extension.as_str()) || remedy(&extension).is_some();
    path.is_file() && (is_named_so || read_limited(path).map_or(true, has_signs))
}

/// Checks the version first, so that a newer file is not blamed for its fields.
pub fn parse_versioned<T: DeserializeOwned>(text: &str, newest: u32) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    let Header { version } = serde_json::from_str(text)?;
    ensure!(
        (1..=newest).contains(&version),
        "its version is {version}, and this nvcc-compare reads version {newest}"
    );
    Ok(serde_json::from_str(text)?)
}

/// Enough of a file to tell its kind.
pub fn read_start(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads a file or a pipe, but not an endless one.
pub fn read_limited(path: &Path) -> Result<Vec<u8>> {
    let limit = MAX_MEBIBYTES << 20;
    let file = File::open(path)?;
    let mut bytes = Vec::new();
    let stated = file.metadata()?.len();
    if stated <= limit {
        file.take(limit + 1).read_to_end(&mut bytes)?;
    }
    ensure!(
        stated.max(bytes.len() as u64) <= limit,
        "larger than the limit of {MAX_MEBIBYTES} MiB"
    );
    Ok(bytes)
}

/// The shortest kind of name that tells all the files apart.
fn labels(files: &[PathBuf]) -> Vec<String> {
    let kinds: [fn(&Path) -> Option<&std::ffi::OsStr>; 3] =
        [Path::file_stem, Path::file_name, |path| Some(path.as_os_str())];
    for kind in kinds {
        let labels: Vec<String> = files
            .iter()
            .map(|path| kind(path).unwrap_or_default().to_string_lossy().into_owned())
            .collect();
        if labels.iter().enumerate().all(|(i, label)| !labels[..i].contains(label)) {
            return labels;
        }
    }
    let numbered = |(i, path): (usize, &PathBuf)| format!("{} ({})", path.display(), i + 1);
    files.iter().enumerate().map(numbered).collect()
}
