//! The error of the kernels' exponentials over every f32 of their range, on which
//! `docs/rounding.md` rests. `--nocapture` prints it.

use cuda_toolchains::{Job, find_default, serve_nvrtc};
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use crate::gpu::*;

const THREADS: u32 = 1 << 20;

/// The kernel, its range, and the relative error that the proof allows it.
const SWEEPS: [(&str, [f32; 2], f64); 2] = [
    ("hardware", [-126.0, 128f32.next_down()], 2.0 * f32::EPSILON as f64),
    ("polynomial", [-120.0, 120.0], 4.1e-6),
];

/// NVRTC compiles in a copy of this program, which runs this test alone.
#[test]
fn nvrtc_worker() {
    serve_nvrtc();
}

#[gpu_test]
fn each_is_within_its_limit_for_every_f32() -> anyhow::Result<()> {
    serve_nvrtc();
    let gpu = CudaContext::new(0)?;
    let (major, minor) = gpu.compute_capability()?;
    let job = Job::new("tests/ops/gpu/hardware/exponentials.cu").include("kernels");
    let output = find_default()?.compile(&job.arch(format!("sm_{major}{minor}").parse()?))?;
    let (module, stream) = (gpu.load_module(Ptx::from_binary(output.cubin))?, gpu.new_stream()?);
    for (name, [least, most], limit) in SWEEPS {
        let kernel = module.load_function(name)?;
        let mut results = stream.alloc_zeros::<f64>(2 * THREADS as usize)?;
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(&least).arg(&most).arg(&mut results);
        let (grid_dim, block_dim) = ((THREADS / 256, 1, 1), (256, 1, 1));
        // SAFETY: these are the kernel's arguments, and each thread has two results.
        unsafe { launch.launch(LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 }) }?;

        let results = stream.clone_dtoh(&results)?;
        let count: f64 = results.iter().step_by(2).sum();
        let worst = results.iter().skip(1).step_by(2).copied().fold(0.0, f64::max);
        println!("{}, {name}: {worst:.3e} over {count} floats from {least} to {most}", gpu.name()?);
        assert_eq!(count, f64::from(least.abs().to_bits()) + f64::from(most.to_bits()) + 2.0);
        assert!(0.0 < worst && worst <= limit, "{name}: {worst:e}, expected at most {limit:e}");
    }
    Ok(())
}
