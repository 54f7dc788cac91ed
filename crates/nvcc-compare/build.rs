//! Builds the library that records a program's launches, so that `--run` needs no compiler.

use std::path::PathBuf;
use std::{env, fs};

const TRACER: &str = "src/read/run/tracer.c";

fn main() {
    // `include_dir!` does not notice a kernel that is added or removed.
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-changed={TRACER}");
    let library = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it")).join("tracer.so");
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        let mut compiler = cc::Build::new().get_compiler().to_command();
        let status = compiler.args(["-shared", TRACER, "-ldl", "-o"]).arg(&library).status();
        assert!(status.is_ok_and(|status| status.success()), "the C compiler failed on {TRACER}");
    } else {
        fs::write(library, []).expect("a writable OUT_DIR");
    }
}
