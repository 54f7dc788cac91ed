use std::path::{Path, PathBuf};
use std::{fmt, fs, process};

use crate::scratch::Scratch;
use crate::{Error, Job, Output, nvcc, nvrtc};

/// What each compiler's output is called in its scratch folder.
pub(crate) const CUBIN_FILE: &str = "output.cubin";
pub(crate) const PTX_FILE: &str = "output.ptx";
pub(crate) const PROGRAM_FILE: &str = "output.exe";

/// A CUDA release, such as 12.9.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// The 12 of 12.9.
    pub major: u32,
    /// The 9 of 12.9.
    pub minor: u32,
}

impl Version {
    /// Reads `12.9` or `12.9.86`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let numbers: Vec<u32> = text.split('.').map(|n| n.parse().ok()).collect::<Option<_>>()?;
        match numbers[..] {
            [major, minor] | [major, minor, _] => Some(Self { major, minor }),
            _ => None,
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}.{}", self.major, self.minor))
    }
}

/// The two front ends to a release's optimiser and assembler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Compiler {
    /// The command-line compiler, which also needs a host C++ compiler.
    Nvcc,
    /// The run-time compilation library, which takes device code only.
    Nvrtc,
}

impl fmt::Display for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nvcc => "nvcc",
            Self::Nvrtc => "NVRTC",
        })
    }
}

/// An installed compiler. Displays as `nvcc 12.9` or `NVRTC 11.1`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Toolchain {
    pub(crate) compiler: Compiler,
    pub(crate) version: Version,
    pub(crate) path: PathBuf,
}

impl Toolchain {
    /// Whether this is nvcc or NVRTC.
    pub fn compiler(&self) -> Compiler {
        self.compiler
    }

    /// The CUDA release.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The nvcc program or the NVRTC library.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Compiles one file, in a child process. Several threads may call this at once.
    pub fn compile(&self, job: &Job) -> Result<Output, Error> {
        check_readable(&job.source)?;
        let scratch = Scratch::new(job.scratch_parent.as_deref())?;
        let run = match self.compiler {
            Compiler::Nvcc => nvcc::compile(&self.path, job, scratch.path())?,
            Compiler::Nvrtc => nvrtc::compile(&self.path, job, scratch.path())?,
        };
        let log = self.check(job, &run)?;
        let read = |name| {
            let path = scratch.path().join(name);
            fs::read(&path).map_err(Error::io(&path))
        };
        let cubin = if job.ptx_only { Vec::new() } else { read(CUBIN_FILE)? };
        let ptx = String::from_utf8_lossy(&read(PTX_FILE)?).trim_end_matches('\0').to_owned();
        Ok(Output { cubin, ptx, log })
    }

    /// Builds a source that has a `main()` into the executable `program`, with the CUDA runtime
    /// linked statically, and returns the warnings. The job's flags may name libraries and further
    /// files. Only nvcc can do this.
    ///
    /// ```no_run
    /// use cuda_toolchains::{Job, find_default};
    ///
    /// find_default()?.link(&Job::new("gemm.cu").flag("-lcublas"), "gemm".as_ref())?;
    /// # Ok::<(), cuda_toolchains::Error>(())
    /// ```
    pub fn link(&self, job: &Job, program: &Path) -> Result<String, Error> {
        if self.compiler == Compiler::Nvrtc {
            return Err(Error::CannotLink(self.clone()));
        }
        check_readable(&job.source)?;
        let scratch = Scratch::new(job.scratch_parent.as_deref())?;
        let log = self.check(job, &nvcc::link(&self.path, job, scratch.path())?)?;
        fs::copy(scratch.path().join(PROGRAM_FILE), program).map_err(Error::io(program))?;
        Ok(log)
    }

    /// The warnings of a run that succeeded.
    fn check(&self, job: &Job, run: &process::Output) -> Result<String, Error> {
        let log = String::from_utf8_lossy(&run.stderr).into_owned();
        if run.status.success() {
            return Ok(log);
        }
        Err(self.diagnose(job, if log.trim().is_empty() { run.status.to_string() } else { log }))
    }

    /// Tells faults of the installation, which have a remedy, from faults in the source.
    fn diagnose(&self, job: &Job, log: String) -> Error {
        let about_arch = |line: &str| {
            line.contains("Unsupported gpu architecture")
                || (line.starts_with("nvcc fatal") || line.starts_with("nvrtc: error"))
                    && line.contains("gpu-architecture")
        };
        if log.lines().any(about_arch) {
            Error::UnsupportedArch(self.clone(), job.arch)
        } else if let Some(reason) = nvcc::host_compiler_fault(&log) {
            Error::HostCompiler(self.clone(), reason)
        } else {
            Error::Compile { toolchain: self.clone(), source: job.source.clone(), log }
        }
    }
}

fn check_readable(source: &Path) -> Result<(), Error> {
    if !fs::metadata(source).map_err(Error::io(source))?.is_file() {
        return Err(Error::io(source)(std::io::Error::other("not a regular file")));
    }
    fs::File::open(source).map(drop).map_err(Error::io(source))
}

impl fmt::Display for Toolchain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{} {}", self.compiler, self.version))
    }
}
