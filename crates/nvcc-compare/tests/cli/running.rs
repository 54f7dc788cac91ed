//! `--run`, against a mock of the driver and of CUPTI. None of these times is a GPU's.
#![cfg(target_os = "linux")]

use std::fs;
use std::process::Command;
use std::sync::OnceLock;

use serde_json::Value;

use crate::compiling::newest_nvcc;
use crate::{FIXTURES, Outcome, Scratch, assert_says, run_with, stdout};

const FLUSH: &str = "-ftz=true -DFLUSH=1";

/// The mock, and the program with and without [`FLUSH`], built once.
fn folder() -> Option<&'static str> {
    static FOLDER: OnceLock<Option<String>> = OnceLock::new();
    let build = || {
        let (nvcc, folder) = (
            newest_nvcc()?.version().to_string(),
            concat!(env!("CARGO_TARGET_TMPDIR"), "/mock-gpu"),
        );
        let arguments = ["--run", "mock_program.cu", "-t", &nvcc, "--arch", "90", "--flags", FLUSH];
        stdout(&[&arguments[..], &["--build-into", folder]].concat());
        let (source, library) =
            (format!("{FIXTURES}/mock_gpu.c"), format!("{folder}/libcuda.so.1"));
        let status =
            Command::new("cc").args(["-shared", "-fPIC", &source, "-ldl", "-o", &library]).status();
        assert!(status.unwrap().success());
        Some(folder.to_owned())
    };
    FOLDER.get_or_init(build).as_deref()
}

fn run_mocked(folder: &str, variables: &[(&str, &str)], arguments: &[&str]) -> Outcome {
    let library = format!("{folder}/libcuda.so.1");
    let mock = [("LD_LIBRARY_PATH", folder), ("NVCC_COMPARE_CUPTI", &library)];
    run_with(&[&mock, variables].concat(), &[&["--run", "--runs", "3"], arguments].concat())
}

#[test]
fn each_size_is_timed_and_the_difference_explained() {
    let Some(folder) = folder() else { return };
    let scratch = Scratch::new();
    let saved = scratch.path("saved.json");
    let outcome = run_mocked(folder, &[], &[folder, "--max-slowdown", "0", "--json", &saved]);
    assert_eq!(outcome.status, 0, "{outcome:?}");
    let overview = outcome.stdout.split_once("Measured on a mock").unwrap().1;
    for words in [
        "-DFLUSH=1 is 1.40× faster than",
        "Denormal guard:",
        "-ftz=true removes the guard",
        "Never launched, so only modelled: unused.",
        "The builds print the same steady output. Lines that vary between runs of one build were \
         not compared: 1.",
    ] {
        assert_says(overview, words);
    }
    let report: Value = serde_json::from_slice(&fs::read(&saved).unwrap()).unwrap();
    let sizes = report["timings"]["kernels"].as_array().unwrap().iter().map(|timed| {
        let time = &timed["results"][0];
        format!(
            "{} {} {:.0}",
            timed["launch"],
            time["launches"],
            time["median"].as_f64().unwrap() * 1e6
        )
    });
    assert_eq!(
        sizes.collect::<Vec<_>>(),
        [
            r#""<<<4096, 128>>>" 1.0 14000"#,
            r#""<<<1, 128>>> workload 1 of 2" 1.0 200"#,
            r#""<<<1, 128>>> workload 2 of 2" 9.0 2"#
        ]
    );
    assert_eq!(report["kernels"][0]["results"][0]["threads"], 128);
    for format in ["--markdown", "--svg", "--html"] {
        assert!(stdout(&[&saved, format, "-"]).contains("on a mock"), "{format}");
    }
    let again = run_mocked(folder, &[], &[&saved, folder, "--max-slowdown", "0"]);
    assert_eq!(again.status, 0, "{again:?}");
    assert_says(&again.stdout, "is level with saved");
}

#[test]
fn limits_apply_to_the_measured_times() {
    let Some(folder) = folder() else { return };
    let scratch = Scratch::new();
    let [plain, flushing] = [1, 2].map(|number| format!("{folder}/program-{number}"));
    for (arguments, status, words) in [
        (
            &[&flushing, &plain, "--max-slowdown", "30"][..],
            1,
            "program-1 is +40.0% on program-2 at <<<4096, 128>>>",
        ),
        (&[folder, "--max-slowdown", "5", "--", "rare"], 1, "is +50.0% on"),
        (
            &[folder, "--max-spread", "5", "--", "noisy", &scratch.path("count")],
            2,
            "within the noise",
        ),
    ] {
        let outcome = run_mocked(folder, &[], arguments);
        assert!(outcome.status == status && outcome.stderr.contains(words), "{outcome:?}");
    }
}

#[test]
fn what_goes_wrong_in_a_run_is_said() {
    let Some(folder) = folder() else { return };
    let differs = run_mocked(folder, &[], &[folder, "--", "differs"]);
    assert_says(&differs.stdout, r#"-DFLUSH=1 prints "result 1" and"#);
    for (mode, words) in [
        ("fails", r#"-DFLUSH=1: it failed with exit status: 3, saying "out of luck""#),
        ("hangs", "it hung, and was stopped after 2 s"),
        ("refused", "cuLaunchKernel failed with CUDA error 1"),
        ("quits", "its launches were lost"),
        ("idle", "it launched no kernel"),
    ] {
        let timeout = if mode == "hangs" { "2" } else { "100" };
        let outcome = run_mocked(folder, &[], &[folder, "--timeout", timeout, "--", mode]);
        assert!(outcome.status == 2 && outcome.stderr.contains(words), "{outcome:?}");
    }
    let outcome = run_mocked(folder, &[("MOCK_NO_DEVICE", "1")], &["mock_program.cu"]);
    assert!(outcome.status == 2 && outcome.stderr.contains("found no GPU"), "{outcome:?}");
}

#[test]
fn with_no_file_the_checkouts_benchmark_gives_the_times() {
    let Some(folder) = folder() else { return };
    let checkout = Scratch::new();
    for folder in ["benches/gpu", "kernels"] {
        fs::create_dir_all(checkout.path(folder)).unwrap();
    }
    checkout.write("benches/gpu/main.rs", "");
    let source = format!("#define UNROLL 1\n#include <{FIXTURES}/hinted.cu>");
    checkout.write("kernels/baseline.cu", source);
    fs::copy(format!("{FIXTURES}/measured.json"), checkout.path("measured.json")).unwrap();
    // With `sh` for Cargo, this is what `cargo bench` runs.
    checkout.write("bench", "while [ \"$1\" != --out ]; do shift; done; cp measured.json \"$2\"");

    let release = newest_nvcc().unwrap().version().to_string();
    let mut command = Command::new(env!("CARGO_BIN_EXE_nvcc-compare"));
    command.args(["--run", "-t", &release]).env("LD_LIBRARY_PATH", folder).env("CARGO", "sh");
    let output = command.current_dir(checkout.path("kernels")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    assert_says(&text, "forward 11.6 2.000 1.900 to 2.200");
    assert_says(&text, "series term 6.0");
}
