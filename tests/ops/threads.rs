//! Results for any number of threads, and calls beside another thread's writes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

use candle_core::{DType, Device, Result, Var};
use candle_logsumexp_bound::{Interval, Options, logsumexp, logsumexp_bound};

use crate::cpu::convolution;
use crate::support::*;

#[test]
fn cpu_results_are_bit_identical_for_any_thread_count() {
    let recipes = [
        Recipe::dense(300, 150, 70),
        Recipe::dense(2, 1100, 90),
        Recipe { groups: 3, spatial: vec![5, 9], temperature: 0.01, ..Recipe::dense(7, 33, 40) },
        Recipe { dtype: DType::F64, point: true, masked: 0.5, ..Recipe::dense(270, 21, 140) },
        Recipe { temperature: 1e-7, ..Recipe::dense(300, 40, 20) },
        convolution([5, 16, 3], [17, 18], [3, 3], [1, 1, 1]),
        Recipe { groups: 6, ..convolution([9, 1, 1], [40, 41], [3, 3], [2, 1, 1]) },
        convolution([16, 3, 9], [35, 33], [3, 3], [1, 1, 1]),
    ];
    for backend in cpu_backends() {
        for case in recipes.iter().map(Recipe::case) {
            let bits = |threads| -> Vec<u64> {
                let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
                let Outcome { bounds, gradients } = pool.install(|| case.run(&backend));
                let all = bounds.iter().chain(gradients.iter().flatten()).flatten();
                all.inspect(|value| assert!(!value.is_nan())).map(|value| value.to_bits()).collect()
            };
            let alone = bits(1);
            for threads in [2, 3, 16] {
                assert!(bits(threads) == alone, "{} with {threads} threads", backend.name);
            }
        }
    }
}

/// A writer that starts to wait between two read locks of one storage blocks both threads for good.
#[test]
fn another_thread_may_set_a_variable_that_is_several_arguments() -> Result<()> {
    for device in devices() {
        let rounds = if device.is_cpu() { 5000 } else { 50 };
        let new = Recipe::dense(4, 4, 4).case().tensors(&Device::Cpu)?[0].to_device(&device)?;
        let shared = Var::from_tensor(&new)?;
        let is_done = Arc::new(AtomicBool::new(false));
        let writer = thread::spawn({
            let (shared, is_done) = (shared.clone(), is_done.clone());
            move || -> Result<()> {
                while !is_done.load(Ordering::Relaxed) {
                    shared.set(&new)?;
                    // Or a GPU's queue fills with copies, and the other thread starves.
                    if shared.device().is_cuda() {
                        thread::sleep(Duration::from_millis(1));
                    }
                }
                Ok(())
            }
        });
        let (sender, outcome) = channel();
        thread::spawn(move || {
            let (all, options) = (shared.as_tensor(), Options::default());
            let round = |_| {
                logsumexp(all, all, all, &options)?.backward()?;
                let x = Interval::new(all.clone(), all.clone())?;
                logsumexp_bound(&x, all, all, &options)?.lower().backward().map(drop)
            };
            // A busy writer can hold up each read for a millisecond, so the rounds stop in time.
            let start = Instant::now();
            let is_early = |_: &i32| start.elapsed() < Duration::from_secs(3);
            sender.send((0..rounds).take_while(is_early).try_for_each(round))
        });
        let outcome = outcome.recv_timeout(Duration::from_secs(60));
        is_done.store(true, Ordering::Relaxed);
        outcome.expect("a deadlock")?;
        writer.join().unwrap()?;
    }
    Ok(())
}
