//! What only a step on a GPU does: replays, and refusals of what a replay would get wrong.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use candle_nn::AdamW;
use cudarc::driver::{result, sys};

use super::*;

/// Runs `body` until it is refused, and checks that the device still works afterwards.
#[track_caller]
fn assert_not_captured(
    device: &Device,
    expected: &str,
    body: impl Fn(&[Tensor; 1]) -> Result<Tensor> + Sync,
) {
    let x = Tensor::new(&[1f32, 2.], device).unwrap();
    let mut step = CapturedStep::new(device, body).unwrap();
    step.run([&x]).unwrap();
    assert_refused(step.run([&x]), expected);
    assert_eq!(values(&(x * 2.0).unwrap()), [2.0, 4.0]);
}

#[test]
fn replays_do_not_call_the_function() -> Result<()> {
    let (device, calls) = (Device::new_cuda(0)?, AtomicU32::new(0));
    let mut step = CapturedStep::new(&device, |[x]| {
        calls.fetch_add(1, Relaxed);
        x.t()?.matmul(x)? + 1.0
    })?;
    for number in 0..15u8 {
        let x = Tensor::new(&[[f32::from(number)], [0.]], &device)?;
        assert_eq!(values(&step.run([&x])?), [f64::from(number * number + 1)]);
    }
    // The first run, the recording, and the checks at runs 2, 4 and 8.
    assert_eq!(calls.load(Relaxed), 5);
    Ok(())
}

#[test]
fn host_work_is_refused_by_name() -> Result<()> {
    let (device, count) = (Device::new_cuda(0)?, AtomicU32::new(0));
    let next = || count.fetch_add(1, Relaxed);
    assert_not_captured(&device, "to_cpu_storage", |[x]| x * read_sum(x)?);
    assert_not_captured(&device, "CAPTURE_UNSUPPORTED", |[x]| {
        device.synchronize().map(|()| x.clone())
    });
    assert_not_captured(&device, "missing cached host data", |_| Tensor::new(next(), &device));
    assert_not_captured(&device, "of the kernel `affine_f32` was", |[x]| x * f64::from(next()));
    // This copy goes round candle, whose own check would refuse it.
    let stream = device.as_cuda_device()?.cuda_stream();
    assert_not_captured(&device, "cannot be captured", |[x]| {
        stream.clone_htod(&[1f32]).map(|_| x.clone()).map_err(candle_core::Error::wrap)
    });
    let rows = wave(&[2, 2], 1, DType::F32, &device);
    assert_not_captured(&device, "of the kernel `badd_f32` was", |[x]| {
        x + rows.get(next() as usize % 2)?
    });
    assert_not_captured(
        &device,
        "in its place",
        |[x]| if next() % 2 == 0 { x.sin() } else { x.cos() },
    );
    Ok(())
}

fn read_sum(x: &Tensor) -> Result<f64> {
    Ok(x.sum_all()?.to_scalar::<f32>()?.into())
}

#[test]
fn candles_adamw_is_refused() -> Result<()> {
    let device = Device::new_cuda(0)?;
    let weight = variable(&[2], 1, DType::F32, &device);
    let optimiser = Mutex::new(AdamW::new_lr(vec![weight.clone()], 0.1)?);
    assert_not_captured(&device, "use `training::Adam`", |[x]| {
        let loss = (x * weight.as_tensor())?.sum_all()?;
        optimiser.lock().unwrap().backward_step(&loss).map(|()| loss)
    });
    Ok(())
}

#[test]
fn a_value_changed_behind_a_lock_is_found_at_the_next_check() -> Result<()> {
    let (device, factor) = (Device::new_cuda(0)?, Mutex::new(2.0));
    let x = Tensor::new(&[1f32], &device)?;
    let mut step = CapturedStep::new(&device, |[x]| x * *factor.lock().unwrap())?;
    (0..3).try_for_each(|_| step.run([&x]).map(drop))?;
    *factor.lock().unwrap() = 3.0;
    assert_refused(step.run([&x]), "(2.0 as an f32), then 0x40400000 (3.0 as an f32)");
    Ok(())
}

#[test]
fn a_tensor_that_outlives_the_step_is_refused() -> Result<()> {
    assert_not_captured(&Device::new_cuda(0)?, "keeps a tensor of 8 bytes", |[x]| {
        std::mem::forget(x.sqr()?);
        Ok(x.clone())
    });
    Ok(())
}

#[test]
fn random_numbers_are_fresh_or_refused() -> Result<()> {
    let device = Device::new_cuda(0)?;
    for count in [6, 4096] {
        let mut step = CapturedStep::new(&device, |[]| Tensor::rand(0f32, 1., count, &device))?;
        match (0..3).map(|_| Ok(values(&step.run([])?))).collect::<Result<Vec<_>>>() {
            Ok(draws) => assert_ne!(draws[1], draws[2]),
            refused => assert_refused(refused, "cannot be captured"),
        }
    }
    Ok(())
}

#[test]
fn a_panic_while_recording_leaves_the_device_usable() -> Result<()> {
    let (device, calls) = (Device::new_cuda(0)?, AtomicU32::new(0));
    let x = Tensor::new(&[3f32], &device)?;
    let mut step = CapturedStep::new(&device, |[x]| {
        let square = x.sqr();
        assert_ne!(calls.fetch_add(1, Relaxed), 1, "this panic is on purpose");
        square
    })?;
    step.run([&x])?;
    assert!(catch_unwind(AssertUnwindSafe(|| step.run([&x]))).is_err());
    assert_eq!(values(&step.run([&x])?), [9.0]);
    Ok(())
}

#[test]
fn a_device_that_tracks_events_names_the_remedy() -> Result<()> {
    let device = Device::new_cuda_with_stream(0)?;
    assert_refused(CapturedStep::new(&device, |[x]| x.sqr()), "`Device::new_cuda`");
    Ok(())
}

#[test]
fn keeping_freed_memory_raises_the_pools_threshold() -> Result<()> {
    let device = Device::new_cuda(0)?;
    keep_freed_memory(&device)?;
    let (gpu, mut threshold) = (device.as_cuda_device()?.cuda_stream().context().cu_device(), 0u64);
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the device is open, and this attribute's value is a 64-bit integer.
    unsafe {
        let pool = result::device::get_mem_pool(gpu).unwrap();
        result::mem_pool::get_attribute(pool, attribute, (&raw mut threshold).cast()).unwrap();
    }
    assert_eq!(threshold, u64::MAX);
    Ok(())
}
