//! Seeded mutation fuzzing of every parser, and of all that runs on what it accepts.
//!
//! `cargo test -p nvcc-compare --bin nvcc-compare -- --ignored` goes on for minutes.

use std::panic::catch_unwind;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::analyse::profiles;
use crate::analyse::tests::{build, compared};
use crate::read::Selection;
use crate::read::cubin::Cubin;
use crate::read::profile::Profile;
use crate::read::sass::tests::{assemble, listing, parse};
use crate::report::Report;
use crate::report::gate::{self, Limits};
use crate::{render, text};

const QUICK_CASES: u64 = 300;
const LONG_RUN: Duration = Duration::from_secs(150);

const TOKENS: [&str; 24] = [
    "\n",
    "\"",
    ",",
    ";",
    ".",
    " ",
    "\t",
    "-",
    "0",
    "9e99",
    "1e-320",
    "4294967295",
    "null",
    "[]",
    "é",
    "\0",
    "%",
    "/",
    "*/",
    "--- --- ---\n",
    "Section:",
    ".L_x_0",
    "@P0 ",
    "EXIT",
];

const PROGRAM: &str = "
    S2R R9, SR_TID.X\nMOV R10, RZ
    .L_x_0:
    LEA R11, R9, UR4, 0x2\nLDS.128 R4, [R11.X4+0x10]
    IADD3 R10, R10, 0x4, RZ\nISETP.NE.AND P2, PT, R10, 0x10, PT
    LDL.64 R2, [R1+0x8] ; write=1\nBAR.SYNC 0x0\n@P1 BRA `(.L_x_2)
    .L_x_1:
    FSETP.GEU.AND P6, PT, R2, -126, PT ; stall=13 wait=1\n@!P6 FMUL R2, R2, 0.5 ; stall=4
    MUFU.EX2 R2, R2 ; write=0 read=2\nDEPBAR.LE SB0, 0x1\n@P0 BRA `(.L_x_1)
    .L_x_2:
    HMMA.16816.F32 R4, R8, R12, R4\nSTL [R1+0x8], R2\n@P2 CALL.REL.NOINC `(.L_x_3)\nBRA `(.L_x_0)
    .L_x_3:
    EXIT";

/// Returns whether the input was accepted.
type Target = fn(&[u8]) -> bool;

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn targets() -> [(&'static str, Target, Vec<Vec<u8>>); 4] {
    let raw_page =
        b"ID,Kernel Name,gpu__time_duration.sum,a__b\n,,us,%\n0,k,1.5,2\n1,j,\"1,000\",3\n";
    [
        ("profile", profile, vec![fixture("before.txt"), fixture("after.csv"), raw_page.into()]),
        ("disassembly", disassembly, vec![listing(PROGRAM).into()]),
        ("cubin", |bytes| Cubin::parse(bytes).is_ok(), vec![fixture("hinted.cubin")]),
        ("saved report", saved_report, vec![fixture("report-v1.json")]),
    ]
}

fn show(report: &Report) {
    assert!(!render::terminal(report, true).contains('\x1b'));
    assert!(!render::html(report).contains('\0'));
    let limits = Limits { max_spread: Some(5.0), min_occupancy: Some(50.0), ..Limits::default() };
    let _ = (render::markdown(report), render::svg(report), gate::check(report, &limits));
}

fn profile(bytes: &[u8]) -> bool {
    let parse = |bytes: &[u8]| Profile::parse("report".into(), &text::decode(bytes));
    let compare =
        |mutated| profiles::compare(&[mutated, parse(b"Duration ms 1")?], &Selection::default());
    parse(bytes)
        .and_then(compare)
        .map(|profiles| show(&Report { profiles, ..Report::new() }))
        .is_ok()
}

fn disassembly(bytes: &[u8]) -> bool {
    let Ok(code) = parse(&String::from_utf8_lossy(bytes)) else { return false };
    let builds = vec![build("old", code), build("new", assemble(PROGRAM))];
    let mut report = Report { kernels: compared(&builds), ..Report::new() };
    let cycles = report.kernels[0].results[0].cycles().unwrap();
    assert!(cycles.is_finite() && cycles > 0.0);
    report.set_builds(builds);
    show(&report);
    true
}

fn saved_report(bytes: &[u8]) -> bool {
    Report::from_json(&text::decode(bytes)).map(|report| show(&report)).is_ok()
}

fn mutate(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let at = rng.usize(..=bytes.len());
    let end = bytes.len().min(at + rng.usize(..12));
    // Whole lines and single digits change the meaning and keep the syntax.
    let line_start =
        |from: usize| bytes[..from].iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
    let lines = line_start(at)..line_start(bytes.len().min(at + rng.usize(..200)));
    let elsewhere = line_start(rng.usize(..=bytes.len()));
    let (replaced, with) = match rng.u8(..16) {
        0 => (at..bytes.len(), Vec::new()),
        1..=2 => (lines, Vec::new()),
        3..=4 => (elsewhere..elsewhere, bytes[lines].to_vec()),
        5..=7 => (at..end, TOKENS[rng.usize(..TOKENS.len())].into()),
        8..=10 => (at..end, (at..end).map(|_| [0, 0xff, rng.u8(..)][rng.usize(..3)]).collect()),
        _ => {
            let digit = bytes[at..]
                .iter()
                .position(u8::is_ascii_digit)
                .map_or(at..at, |ahead| at + ahead..at + ahead + 1);
            (digit, vec![rng.u8(b'0'..=b'9')])
        }
    };
    bytes.splice(replaced, with);
}

/// Runs each target's cases from 0 on, while `goes_on` says so.
fn fuzz(goes_on: impl Fn(u64, Duration) -> bool) {
    for (name, target, seeds) in targets() {
        let (start, mut cases, mut accepted) = (Instant::now(), 0, 0);
        while goes_on(cases, start.elapsed()) {
            let mut rng = Rng::with_seed(cases);
            let mut bytes = seeds[rng.usize(..seeds.len())].clone();
            (0..rng.u8(1..=6)).for_each(|_| mutate(&mut bytes, &mut rng));
            let outcome = catch_unwind(|| target(&bytes));
            accepted += u64::from(
                outcome
                    .unwrap_or_else(|_| panic!("{name}, case {cases}: {}", bytes.escape_ascii())),
            );
            cases += 1;
        }
        println!("{name}: {cases} cases, {accepted} accepted");
        assert!(0 < accepted && accepted < cases, "{name} must see both good and bad input");
    }
}

#[test]
fn damaged_input_never_panics() {
    fuzz(|cases, _| cases < QUICK_CASES);
}

#[test]
#[ignore = "takes minutes for each parser"]
fn damaged_input_never_panics_in_a_long_run() {
    fuzz(|_, elapsed| elapsed < LONG_RUN);
}
