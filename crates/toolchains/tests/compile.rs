//! Compiles with every toolchain on this machine.

use std::path::PathBuf;
use std::{env, fs};

use cuda_toolchains::{Arch, Compiler, Error, Job, Toolchain, find_all, select, serve_nvrtc};
use tempfile::TempDir;

const KERNEL: &str = "extern \"C\" __global__ void scale(float* x) { x[threadIdx.x] *= 2; }\n";

#[test]
fn nvrtc_worker() {
    serve_nvrtc();
}

fn toolchains() -> Vec<Toolchain> {
    serve_nvrtc();
    let found = find_all();
    if found.is_empty() {
        assert!(env::var_os("CI").is_none(), "CI has no CUDA toolchain");
        eprintln!("skipped: no CUDA toolchain (scripts/with-cuda installs them)");
    }
    found
}

fn write(dir: &TempDir, name: &str, text: &str) -> PathBuf {
    let path = dir.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, text).unwrap();
    path
}

#[test]
fn honours_includes_defines_and_architecture() {
    let dir = TempDir::new().unwrap();
    write(&dir, "my source/beside.cuh", "constexpr int BESIDE = 1000;\n");
    write(&dir, "my headers/apart.cuh", "constexpr int APART = 200;\n");
    let source = write(
        &dir,
        "my source/sum.cu",
        "#include \"beside.cuh\"\n#include \"apart.cuh\"\n\
         constexpr __device__ int add(int a, int b) { return a + b; }\n\
         extern \"C\" __global__ void sum(int* x) { *x = BESIDE + APART + REST; }\n",
    );
    let scratch = TempDir::new().unwrap();
    let job = Job::new(source)
        .include(dir.path().join("my headers"))
        .define("REST=add(30,4)")
        .arch(Arch::new(80))
        .scratch_in(scratch.path());
    for toolchain in toolchains() {
        let output = toolchain.compile(&job).unwrap_or_else(|error| panic!("{error}"));
        assert!(output.cubin.starts_with(b"\x7fELF"), "{toolchain}");
        let release = format!("release {}", toolchain.version());
        for expected in [".target sm_80", "1234;", &release] {
            assert!(output.ptx.contains(expected), "{toolchain}: no {expected} in {}", output.ptx);
        }
        assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0, "{toolchain} left files");
    }
}

#[test]
fn a_file_name_stays_text() {
    let dir = TempDir::new().unwrap();
    let job = Job::new(write(&dir, "a $b `c` \"d\", e.txt", KERNEL)).ptx_only();
    for toolchain in toolchains() {
        let output = toolchain.compile(&job).unwrap_or_else(|error| panic!("{error}"));
        assert!(output.cubin.is_empty() && output.ptx.contains(".entry scale"), "{toolchain}");
    }
}

#[test]
fn faults_are_told_apart() {
    let dir = TempDir::new().unwrap();
    let good = write(&dir, "good.cu", KERNEL);
    let bad = write(&dir, "bad.cu", "\n__global__ void f() { undeclared(); }\n");
    for toolchain in toolchains() {
        let error = |job: Job| toolchain.compile(&job).unwrap_err();
        let message = error(Job::new(&bad)).to_string();
        assert!(message.contains("bad.cu(2)") && message.contains("undeclared"), "{message}");
        let unknown = error(Job::new(&good).arch(Arch::new(990)));
        assert!(matches!(unknown, Error::UnsupportedArch(..)), "{unknown}");
        for not_a_file in [dir.path().join("absent.cu"), dir.path().into()] {
            assert!(matches!(error(Job::new(not_a_file)), Error::Io(..)));
        }
    }
}

#[test]
fn nvcc_links_a_program_and_nvrtc_says_that_it_cannot() {
    let dir = TempDir::new().unwrap();
    let main = "int main() { int v = 0; cudaRuntimeGetVersion(&v); return v / 1000; }";
    let job = Job::new(write(&dir, "main.cu", &format!("{KERNEL}{main}")));
    let (all, program) = (toolchains(), dir.path().join("a $program"));
    let newest = |compiler| all.iter().rfind(|toolchain| toolchain.compiler() == compiler);
    if let Some(nvcc) = newest(Compiler::Nvcc) {
        nvcc.link(&job, &program).unwrap_or_else(|error| panic!("{error}"));
        let bytes = fs::read(&program).unwrap();
        assert!(bytes.starts_with(b"\x7fELF") && bytes.windows(10).any(|w| w == b".nv_fatbin"));
    }
    if let Some(nvrtc) = newest(Compiler::Nvrtc) {
        assert!(matches!(nvrtc.link(&job, &program), Err(Error::CannotLink(_))));
    }
}

#[test]
fn every_toolchain_has_the_half_precision_header() {
    let dir = TempDir::new().unwrap();
    let source = "#include <cuda_fp16.h>\n__global__ void f(half* x) { *x = __hmul(*x, *x); }\n";
    let job = Job::new(write(&dir, "half.cu", source)).ptx_only();
    for toolchain in toolchains() {
        let output = toolchain.compile(&job).unwrap_or_else(|error| panic!("{error}"));
        assert!(output.ptx.contains("mul.f16"), "{toolchain}");
    }
}

#[test]
fn selects_by_version_and_by_path() {
    let all = toolchains();
    for toolchain in &all {
        let (version, path) = (toolchain.version(), toolchain.path().display());
        let selected = select(&format!("{version}, {path},")).unwrap();
        assert_eq!(selected, std::slice::from_ref(toolchain));
        let newest = &select(&version.major.to_string()).unwrap()[0];
        assert!(newest.version().major == version.major && newest.version() >= version);
        assert_eq!(toolchain.compiler() == Compiler::Nvrtc, path.to_string().contains("libnvrtc"));
        assert_eq!(select(&format!("all,{version}")).unwrap(), all);
    }
}

#[test]
fn a_toolchain_that_is_asked_for_must_exist() {
    for wanted in ["1.0", "99", "/no/such/folder", "twelve", ""] {
        let message = select(wanted).unwrap_err().to_string();
        assert!(message.starts_with(&format!("no CUDA toolchain {wanted:?}")), "{message}");
    }
}
