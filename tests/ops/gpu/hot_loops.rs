//! The cycle model sees only a kernel's hot loop, and no bank conflicts. These counts, of PTX
//! instructions in one block of the `wide` shape, keep those blind spots small.

use candle_core::DType;
use candle_logsumexp_bound::cuda::variants;

use super::*;

/// Prints its counts under `--nocapture`.
#[emulator_test]
fn most_of_a_block_is_its_hot_loop_and_has_no_bank_conflicts() {
    let traced = Traced::open();
    traced.gpu.run_only_block(Some(100));
    let ones = |rows| Var::ones((rows, 5120), DType::F32, &traced.device).unwrap().into_inner();
    let arguments = [512, 512, 5120, 5120].map(ones);
    for &variant in variants() {
        for deterministic in [false, true] {
            let options = Options::default().variant(variant).deterministic(deterministic);
            let calls = traced.calls(|| step(&arguments, false, &options));
            let tiled: Vec<_> =
                our_launches(&calls).filter(|l| l.kernel.contains("tiles")).collect();
            assert_eq!(tiled.len(), 2);
            for Launch { kernel, counts, .. } in tiled {
                let outside = 100.0
                    - 100.0 * counts.hot_loop_instructions as f64 / counts.instructions as f64;
                println!(
                    "{variant}, {kernel}, deterministic {deterministic}: {outside:.1}% outside, {counts:?}"
                );
                assert!(outside < 20.0 && counts.hot_loop_bank_conflicts == 0);
            }
        }
    }
}
