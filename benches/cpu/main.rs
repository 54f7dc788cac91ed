//! `cargo bench --bench cpu -- [CASE...]`: the CPU kernels through the candle ops, in slots.
//!
//! A slot is the machine's peak of multiply-adds a second, divided by terms a second. A shared
//! machine slows both at random, so the cases take turns, the peak is measured between them, and
//! each figure is the best of its runs.

mod cases;
#[path = "../common/composed.rs"]
mod composed;
#[path = "../common/memory.rs"]
mod memory;
mod peak;
mod reading;
#[path = "../common/shapes.rs"]
mod shapes;

use std::time::Duration;

use anyhow::{Context, Result};
use candle_logsumexp_bound::Simd;
use cases::{Case, Op, YARDSTICK};
use clap::Parser;
use reading::{Method, Pass, Reading};

/// A larger case is loaded alone, and gets a tenth of the turns.
const MOST_TERMS_IN_TURNS: usize = 1 << 31;
/// A smaller case runs three times in a turn, since its first run finds another's data in the caches.
const MOST_TERMS_REPEATED: usize = 1 << 27;

/// Times the CPU kernels. RAYON_NUM_THREADS sets the threads.
#[derive(Parser)]
struct Cli {
    /// Names of cases, prefixes such as 'small-*', or shapes such as 64x512x512 [default: all]
    cases: Vec<String>,
    /// The instruction set: avx512, avx2, neon or portable [default: the widest]
    #[arg(long)]
    simd: Option<String>,
    /// How many times each case is timed
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..))]
    turns: u16,
    /// Time only the op's own work
    #[arg(long)]
    no_autograd: bool,
    /// Count CPU time, for one thread on a machine too busy for the wall clock
    #[arg(long)]
    cpu_time: bool,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

/// The yardstick comes first, whether or not it was asked for.
fn chosen(names: &[String]) -> Result<Vec<Case>> {
    let all = cases::all();
    if names.is_empty() {
        return Ok(all);
    }
    let mut chosen = vec![all[0].clone()];
    for name in names.iter().filter(|name| *name != YARDSTICK) {
        let matches = |case: &&Case| match name.strip_suffix('*') {
            Some(prefix) => case.name.starts_with(prefix),
            None => case.name == *name,
        };
        if all.iter().any(|case| matches(&case)) {
            chosen.extend(all[1..].iter().filter(matches).cloned());
        } else {
            let known = || all.iter().map(|case| &*case.name).collect::<Vec<_>>().join(", ");
            let shape = name.parse().with_context(|| format!("'{name}' is none of {}", known()))?;
            chosen.push(Case::new(name, shape));
        }
    }
    Ok(chosen)
}

fn print_table(readings: &[Reading], simd: Simd) {
    let peak_rate = readings.iter().map(|reading| reading.peak_rate).fold(0.0, f64::max);
    let threads = rayon::current_num_threads();
    println!("{threads} × {simd}, at a peak of {:.0} G multiply-adds a second\n", peak_rate / 1e9);
    println!(
        "| case | forward | slots | × {YARDSTICK} | own step | slots | × {YARDSTICK} | with autograd | slots \
         | × {YARDSTICK} | own memory |\n|---{}|",
        "|--:".repeat(10)
    );
    let slots = |reading: &Reading, pass: usize| {
        peak_rate * reading.seconds[pass] / reading.case.shape.terms() as f64
    };
    for reading in readings {
        print!("| {} |", reading.case.name);
        for (pass, &seconds) in reading.seconds.iter().enumerate() {
            let (slots, yardstick) = (slots(reading, pass), slots(&readings[0], pass));
            match Duration::try_from_secs_f64(seconds) {
                Ok(time) => print!(" {time:.2?} | {slots:.1} | {:.2} |", slots / yardstick),
                Err(_) => print!(" | | |"),
            }
        }
        println!(
            " {} |",
            reading.extra_bytes.map_or(String::new(), |bytes| format!("{:.0} MB", bytes / 1e6))
        );
    }
}

fn main() -> Result<()> {
    let cli = Cli::parse();
    let available = Simd::available();
    let simd = available
        .iter()
        .find(|simd| cli.simd.as_ref().is_none_or(|name| *name == simd.to_string()));
    let names: Vec<String> = available.iter().map(Simd::to_string).collect();
    let simd =
        *simd.with_context(|| format!("--simd is {:?}, expected one of {names:?}", cli.simd))?;
    let passes = &[Pass::Forward, Pass::Own, Pass::Autograd][..3 - usize::from(cli.no_autograd)];
    let method = Method { simd, passes, cpu_time: cli.cpu_time };

    let mut readings: Vec<Reading> = chosen(&cli.cases)?.into_iter().map(Reading::new).collect();
    let (mut in_turns, mut alone) = (Vec::new(), Vec::new());
    for reading in &mut readings {
        let cost =
            if reading.case.op == Op::Composed { 100 } else { 1 } * reading.case.shape.terms();
        if cost > MOST_TERMS_IN_TURNS {
            alone.push(reading);
        } else {
            in_turns.push((
                reading.load(simd)?,
                if cost > MOST_TERMS_REPEATED { 1 } else { 3 },
                reading,
            ));
        }
    }
    for _ in 0..cli.turns {
        for (loaded, repeats, reading) in &mut in_turns {
            reading.take_turn(loaded, method, *repeats)?;
        }
    }
    drop(in_turns);
    for reading in alone {
        reading.take_turn(&reading.load(simd)?, method, cli.turns.div_ceil(10).into())?;
    }
    print_table(&readings, simd);
    Ok(())
}
