//! Which variant a device gets, and how often it is loaded.

use candle_core::Error;
use candle_logsumexp_bound::cuda::{LoadError, Variant, default_variant, variants};
use cuda_emulator_control::Kind;
use cudarc::nvrtc::Ptx;

use super::*;
use crate::errors::assert_refused;

fn forward(device: &Device, options: Options) -> Result<Tensor> {
    let [x, _, weight, bias] = Recipe::dense(2, 3, 2).case().tensors(device)?;
    logsumexp(&x, &weight, &bias, &options)
}

fn loads(calls: &[Call]) -> usize {
    calls.iter().filter(|call| call.kind == Kind::ModuleLoad).count()
}

#[emulator_test]
fn a_module_loads_once_per_gpu_however_many_threads_and_devices_ask() {
    let traced = Traced::open();
    let run =
        || forward(&Device::new_cuda(traced.gpu.ordinal()).unwrap(), Options::default()).unwrap();
    let calls = traced.calls(|| {
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(run))));
        Ok(run())
    });
    let fresh = Traced::open();
    assert_eq!(loads(&calls), loads(&fresh.calls(|| forward(&fresh.device, Options::default()))));
    assert!(loads(&calls) > 0);

    // The fault: loading it again.
    let stream = traced.device.as_cuda_device().unwrap().cuda_stream();
    let ptx = Ptx::from_src(variants()[0].ptx("baseline").unwrap());
    assert_eq!(loads(&traced.calls(|| Ok(stream.context().load_module(ptx).unwrap()))), 1);
}

#[emulator_test]
fn the_default_is_the_newest_variant_that_the_driver_can_load() {
    for major in 11..=13 {
        let settings = Settings { driver_version: 1000 * major + 90, ..Settings::default() };
        let traced = Traced::open_with(settings);
        let loadable = |variant: &&Variant| variant.version().0 <= major as u32;
        if let Some(&newest) = variants().iter().rfind(loadable) {
            assert_eq!(default_variant(&traced.device).unwrap(), newest, "under CUDA {major}");
            forward(&traced.device, Options::default()).unwrap();
            let by_name = || forward(&traced.device, Options::default().variant(newest));
            assert_eq!(loads(&traced.calls(by_name)), 0, "the ops should have loaded {newest}");
        }
        for &variant in variants().iter().filter(|variant| !loadable(variant)) {
            let refusal = variant.code_on(&traced.device);
            assert!(matches!(refusal, Err(LoadError::DriverTooOld { .. })), "{refusal:?}");
            let error = forward(&traced.device, Options::default().variant(variant)).unwrap_err();
            assert!(matches!(&error, Error::Cuda(inner) if inner.is::<LoadError>()), "{error}");
        }
    }
}

#[emulator_test]
fn a_driver_or_a_gpu_too_old_for_every_variant_is_named_with_the_remedy() {
    let plain = Settings::default();
    for (settings, expected) in [
        (Settings { driver_version: 10020, ..plain }, "which supports CUDA 10.2, is too old"),
        (Settings { compute_capability: (6, 1), ..plain }, "rebuild with CUDA_COMPUTE_CAP=61"),
    ] {
        let traced = Traced::open_with(settings);
        assert_refused(forward(&traced.device, Options::default()), expected);
    }
}

fn emulated(arch: u32) -> Traced {
    let compute_capability = (arch as i32 / 10, arch as i32 % 10);
    Traced::open_with(Settings { compute_capability, ..Settings::default() })
}

#[emulator_test]
fn a_gpu_gets_its_own_cubin_and_a_later_one_the_newest_ptx() {
    for &variant in variants() {
        let code = |variant: Variant, arch| {
            let code = variant.code_on(&emulated(arch).device).unwrap();
            (code.arch, code.jit)
        };
        assert_eq!(code(variant, 990), (variant.archs().max().unwrap(), true));
        for arch in variant.archs() {
            assert_eq!(code(variant, arch), (arch, false));
            assert_eq!(code(variant.via_ptx(), arch), (arch, true));
        }
    }
}

#[emulator_test]
fn the_ptx_is_right_on_a_later_gpu() {
    let traced = emulated(990);
    let backend = traced.backend(Options::default());
    assert_matches_reference(&Recipe::dense(20, 20, 20).case(), &backend);
}

/// candle's own kernels need sm_86 here, so older code runs on that GPU, through the JIT. Its
/// launches must still fit the GPU that it is for.
#[emulator_test]
fn the_code_for_each_architecture_is_right() {
    let newest = *variants().last().unwrap();
    if std::env::var_os("CI").is_some() {
        assert!([75, 90].iter().all(|&arch| newest.for_arch(arch).is_some()), "CI builds these");
    }
    for arch in newest.archs() {
        let traced = emulated(arch.max(86));
        let backend = traced.backend(Options::default().variant(newest.for_arch(arch).unwrap()));
        for point in [false, true] {
            for recipe in
                [Recipe::dense(70, 67, 35), Recipe::dense(15, 41, 130), Recipe::dense(1, 5, 2)]
            {
                assert_matches_reference(&Recipe { point, ..recipe }.case(), &backend);
            }
        }
        let calls = traced.gpu.take_calls();
        let launches = calls.iter().filter_map(|call| call.launch.as_ref());
        let most_shared = launches.map(|launch| launch.shared_bytes).max().unwrap();
        assert!(arch != 75 || most_shared <= 64 << 10, "sm_75 has no {most_shared} shared bytes");
    }
}
