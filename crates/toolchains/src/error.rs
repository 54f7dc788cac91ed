use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::{Arch, Toolchain};

/// What went wrong. Each message ends with its remedy, where there is one.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// No CUDA compiler could be found.
    NoCompiler,
    /// No `nvdisasm` could be found.
    NoDisassembler,
    /// A toolchain that was asked for does not exist.
    NotFound {
        /// The version or path that was asked for.
        wanted: String,
        /// The toolchains that do exist.
        found: Vec<Toolchain>,
    },
    /// A file that should be nvcc does not behave like it.
    NotNvcc(PathBuf),
    /// This text names no architecture.
    InvalidArch(String),
    /// The toolchain is too old or too new for the architecture.
    UnsupportedArch(Toolchain, Arch),
    /// nvcc cannot run the host C++ compiler, or rejects it for the reason given.
    HostCompiler(Toolchain, String),
    /// The source did not compile.
    Compile {
        /// The toolchain that failed.
        toolchain: Toolchain,
        /// The file it failed on.
        source: PathBuf,
        /// The compiler's diagnostics.
        log: String,
    },
    /// A whole program was asked of NVRTC, which compiles only device code.
    CannotLink(Toolchain),
    /// NVRTC is needed, but the program never called [`serve_nvrtc`](crate::serve_nvrtc).
    NvrtcNotServed,
    /// A file could not be read, written or run.
    Io(PathBuf, io::Error),
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Io(path.to_owned(), error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoCompiler => write!(
                f,
                "no CUDA compiler found: install the CUDA toolkit and put nvcc on PATH or set \
                 CUDA_HOME, or run under candle-logsumexp-bound's scripts/with-cuda, which \
                 installs one"
            ),
            Self::NoDisassembler => write!(
                f,
                "nvdisasm not found: put it on PATH (it comes with the CUDA toolkit, conda-forge's \
                 cuda-nvdisasm and PyPI's nvidia-cuda-nvdisasm)"
            ),
            Self::NotFound { wanted, found } => {
                let found: Vec<_> = found.iter().map(|t| t.version().to_string()).collect();
                let found = if found.is_empty() { "none".to_owned() } else { found.join(", ") };
                write!(
                    f,
                    "no CUDA toolchain {wanted:?} (found: {found}): name one of those, `all`, or \
                     the folder of a toolkit with bin/nvcc or lib/libnvrtc.so; \
                     `scripts/with-cuda --install VERSION` installs more"
                )
            }
            Self::NotNvcc(path) => write!(
                f,
                "`{} --version` names no CUDA release: point at a working nvcc",
                path.display()
            ),
            Self::InvalidArch(text) => {
                write!(f, "{text:?} is not a GPU architecture: write it like 86 or sm_86")
            }
            Self::UnsupportedArch(toolchain, arch) => write!(
                f,
                "{toolchain} cannot compile for {arch}: choose another architecture, or a \
                 toolchain that has this one"
            ),
            Self::HostCompiler(toolchain, reason) => write!(
                f,
                "{toolchain} cannot use the host C++ compiler ({reason}): install one that it \
                 supports and name it in NVCC_CCBIN, as in NVCC_CCBIN=g++-12"
            ),
            Self::Compile { toolchain, source, log } => {
                write!(f, "{toolchain} failed on {}:\n{}", source.display(), log.trim_end())
            }
            Self::CannotLink(toolchain) => write!(
                f,
                "{toolchain} compiles only device code, so it cannot build a program: name a \
                 toolkit that has nvcc (`scripts/with-cuda --install VERSION` has it from 12.0)"
            ),
            Self::NvrtcNotServed => {
                write!(
                    f,
                    "to compile with NVRTC, call cuda_toolchains::serve_nvrtc() first in main"
                )
            }
            Self::Io(path, error) => write!(f, "{}: {error}", path.display()),
        }
    }
}

impl std::error::Error for Error {}
