//! Drives the NVRTC library, in a copy of the current program.
//!
//! NVRTC opens its builtins library by name, so that library's folder must be on the loader's
//! path when the process starts. A process per compilation also keeps releases apart.

use std::ffi::{CString, OsString, c_char, c_int, c_void};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs, io, ptr};

use libloading::Library;

use crate::toolchain::{CUBIN_FILE, PTX_FILE};
use crate::{Compiler, Error, Job, Toolchain, Version};

/// Set in the child, to its scratch folder.
const WORKER_VARIABLE: &str = "CUDA_TOOLCHAINS_NVRTC_WORKER";
/// Holds the library, the source and the options, each ended by a NUL.
const REQUEST_FILE: &str = "request";

static SERVED: AtomicBool = AtomicBool::new(false);

/// Lets this program compile with NVRTC. Call it first in `main`.
///
/// [`Toolchain::compile`] starts a copy of the program, in which this function does the work and
/// exits. Otherwise it returns at once. In a test binary, call it from each test that compiles,
/// and from a test named `nvrtc_worker`: the copy runs only that one.
pub fn serve_nvrtc() {
    SERVED.store(true, Ordering::Relaxed);
    if let Some(scratch) = env::var_os(WORKER_VARIABLE) {
        let (log, status) = match serve(Path::new(&scratch)) {
            Ok(warnings) => (warnings, 0),
            Err(error) => (error.to_string(), 1),
        };
        // Not `eprint!`, which a test harness would capture.
        let _ = io::stderr().write_all(log.as_bytes());
        process::exit(status);
    }
}

/// The NVRTC in `dir`. The builtins library's name gives the release, which NVRTC's own does not.
pub(crate) fn probe(dir: &Path) -> Option<Toolchain> {
    let names: Vec<_> =
        fs::read_dir(dir).ok()?.filter_map(|e| e.ok()?.file_name().into_string().ok()).collect();
    let version = names
        .iter()
        .filter_map(|name| Version::parse(name.strip_prefix("libnvrtc-builtins.so.")?))
        .max()?;
    let of_release = format!("libnvrtc.so.{}", version.major);
    let library = names.iter().filter(|name| name.starts_with(&of_release)).max()?;
    let path = dir.join(library).canonicalize().ok()?;
    Some(Toolchain { compiler: Compiler::Nvrtc, version, path })
}

/// Compiles `job` in a child process, leaving the results in `scratch`.
pub(crate) fn compile(library: &Path, job: &Job, scratch: &Path) -> Result<process::Output, Error> {
    if !SERVED.load(Ordering::Relaxed) {
        return Err(Error::NvrtcNotServed);
    }
    let library_dir = library.parent().unwrap_or(library);
    let source = std::path::absolute(&job.source).map_err(Error::io(&job.source))?;
    let mut job = job.clone().include(source.parent().unwrap_or(&source));
    let toolkit_headers = library_dir.with_file_name("include");
    if toolkit_headers.join("cuda_fp16.h").exists() {
        job = job.include(toolkit_headers);
    }

    let mut request = Vec::new();
    for field in [library.into(), OsString::from(&source)].into_iter().chain(job.arguments()) {
        request.extend(field.as_encoded_bytes());
        request.push(0);
    }
    let request_path = scratch.join(REQUEST_FILE);
    fs::write(&request_path, request).map_err(Error::io(&request_path))?;

    let mut loader_path = OsString::from(library_dir);
    if let Some(inherited) = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty()) {
        loader_path.push(":");
        loader_path.push(inherited);
    }
    let program = env::current_exe().map_err(Error::io(Path::new("the current program")))?;
    Command::new(&program)
        .arg("nvrtc_worker")
        .env(WORKER_VARIABLE, scratch)
        .env("LD_LIBRARY_PATH", loader_path)
        .env("TMPDIR", scratch)
        // Recent releases otherwise keep a cache under the home folder.
        .env("CUDA_CACHE_DISABLE", "1")
        .output()
        .map_err(Error::io(&program))
}

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

/// The child's side. Returns the compiler's warnings.
fn serve(scratch: &Path) -> Fallible<String> {
    let request = fs::read_to_string(scratch.join(REQUEST_FILE))?;
    let fields: Vec<&str> = request.split_terminator('\0').collect();
    let [library, source, options @ ..] = &fields[..] else {
        return Err("the request is cut short".into());
    };
    let text = fs::read(source)?;
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
    let text = CString::new(text).map_err(|_| "not a text file: it holds a NUL byte")?;

    let program = Program::new(library.into(), &CString::new(*source)?, &text)?;
    let compiled = program.compile(options)?;
    let log = program.read("ProgramLog")?;
    let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
    if !compiled {
        return Err(log.into());
    }
    fs::write(scratch.join(PTX_FILE), program.read("PTX")?)?;
    if options.iter().any(|option| option.starts_with("--gpu-architecture=sm_")) {
        fs::write(scratch.join(CUBIN_FILE), program.read("CUBIN")?)?;
    }
    Ok(log)
}

type Handle = *mut c_void;
type Strings = *const *const c_char;

/// An `nvrtcProgram`. The process ends with it, so it is never destroyed.
struct Program {
    library: Library,
    handle: Handle,
}

impl Program {
    fn new(library: PathBuf, name: &CString, text: &CString) -> Fallible<Self> {
        type Create = unsafe extern "C" fn(
            *mut Handle,
            *const c_char,
            *const c_char,
            c_int,
            Strings,
            Strings,
        ) -> c_int;
        // SAFETY: the library is NVRTC, whose initialisers ask nothing of the caller.
        let library = unsafe { Library::new(&library) }.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            format!("cannot load {}: {cause}", library.display())
        })?;
        let mut handle = ptr::null_mut();
        // SAFETY: the signature is nvrtc.h's, both strings end in NUL, and there are no headers.
        let status = unsafe {
            let create = library.get::<Create>("nvrtcCreateProgram")?;
            create(&mut handle, text.as_ptr(), name.as_ptr(), 0, ptr::null(), ptr::null())
        };
        check("nvrtcCreateProgram", status)?;
        Ok(Self { library, handle })
    }

    /// Whether the program compiled. If not, the log says why.
    fn compile(&self, options: &[&str]) -> Fallible<bool> {
        type Compile = unsafe extern "C" fn(Handle, c_int, Strings) -> c_int;
        let options = options.iter().map(|o| CString::new(*o)).collect::<Result<Vec<_>, _>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the signature is nvrtc.h's, and `options` outlives the call.
        let status = unsafe {
            let compile = self.library.get::<Compile>("nvrtcCompileProgram")?;
            compile(self.handle, pointers.len().try_into()?, pointers.as_ptr())
        };
        Ok(status == 0)
    }

    /// Calls `nvrtcGet{what}Size`, then `nvrtcGet{what}`.
    fn read(&self, what: &str) -> Fallible<Vec<u8>> {
        type Size = unsafe extern "C" fn(Handle, *mut usize) -> c_int;
        type Get = unsafe extern "C" fn(Handle, *mut u8) -> c_int;
        let (get, get_size) = (format!("nvrtcGet{what}"), format!("nvrtcGet{what}Size"));
        let missing = |_| format!("this NVRTC has no {get}: use CUDA 11.1 or later");
        let mut size = 0;
        // SAFETY: every such pair in nvrtc.h has these signatures, and the buffer has the size
        // that the first call asked for.
        unsafe {
            let function = self.library.get::<Size>(&get_size).map_err(missing)?;
            check(&get_size, function(self.handle, &mut size))?;
            let mut bytes = vec![0; size];
            check(&get, self.library.get::<Get>(&get)?(self.handle, bytes.as_mut_ptr()))?;
            Ok(bytes)
        }
    }
}

fn check(function: &str, status: c_int) -> Fallible<()> {
    match status {
        0 => Ok(()),
        _ => Err(format!("{function} failed with status {status}").into()),
    }
}
