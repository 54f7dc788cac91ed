//! Marks a test as needing the CUDA emulator, or a real GPU, so that elsewhere it is reported as
//! ignored.
//!
//! Rust's test harness cannot skip a test once it runs. These decide while it compiles, from the
//! variable `CUDA_EMULATOR`, which `scripts/with-cuda` sets when it uses the emulator.

use proc_macro::TokenStream;

const VARIABLE: &str = "CUDA_EMULATOR";

/// `#[test]`, for a test that configures the emulator or reads its trace.
#[proc_macro_attribute]
pub fn emulator_test(_: TokenStream, function: TokenStream) -> TokenStream {
    test_if(is_emulated(), "needs the emulator: scripts/with-cuda --emulator", function)
}

/// `#[test]`, for a test that is too large for the emulator, or that measures the hardware.
#[proc_macro_attribute]
pub fn gpu_test(_: TokenStream, function: TokenStream) -> TokenStream {
    test_if(!is_emulated(), "needs a real GPU", function)
}

fn is_emulated() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

fn test_if(can_run: bool, reason: &str, function: TokenStream) -> TokenStream {
    let ignore = if can_run { String::new() } else { format!("#[ignore = {reason:?}]") };
    // `option_env!` makes cargo compile the tests again when the variable changes.
    let head = format!("const _: Option<&str> = option_env!({VARIABLE:?}); #[test] {ignore}");
    head.parse::<TokenStream>().expect("valid Rust").into_iter().chain(function).collect()
}
