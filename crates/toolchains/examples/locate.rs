//! Lists this machine's toolchains for a script, one to a line: `own` for the user's nvcc or `other`
//! for the rest, then the release, then the path.
//!
//! `scripts/with-cuda` reads this, so that it finds the same toolkit as the build does.

use std::process::ExitCode;

use cuda_toolchains::{Compiler, Error, Toolchain, find_all, find_default};

fn main() -> ExitCode {
    let own = match find_default() {
        Ok(toolchain) => Some(toolchain).filter(|own| own.compiler() == Compiler::Nvcc),
        Err(Error::NoCompiler) => None,
        Err(error) => {
            eprintln!("{error}");
            return ExitCode::FAILURE;
        }
    };
    let role =
        |toolchain: &Toolchain| if own.as_ref() == Some(toolchain) { "own" } else { "other" };
    for toolchain in find_all() {
        println!("{} {} {}", role(&toolchain), toolchain.version(), toolchain.path().display());
    }
    ExitCode::SUCCESS
}
