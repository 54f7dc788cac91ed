//! Several threads, streams and devices at once.

use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use super::*;

#[test]
fn threads_with_their_own_streams_get_right_results() {
    let shared = Device::new_cuda(0).unwrap();
    let own = [0; 2].map(|ordinal| Device::new_cuda_with_stream(ordinal).unwrap());
    thread::scope(|scope| {
        // A `Device::new_cuda` has a stream for each thread that uses it.
        for (seed, device) in own.into_iter().chain([shared.clone(), shared]).enumerate() {
            let backend =
                Backend { name: format!("thread {seed}"), device, options: Options::default() };
            let case = Recipe { seed: seed as u64, ..Recipe::dense(20, 40, 17) }.case();
            scope.spawn(move || {
                (0..3).for_each(|_| drop(assert_matches_reference(&case, &backend)))
            });
        }
    });
}

/// Whether two threads that each call the op are ever inside `cuLaunchKernel` together.
fn launches_overlap(traced: &Traced, lock: Option<&Mutex<()>>, patience: Duration) -> bool {
    #[derive(Default)]
    struct Meeting {
        inside: usize,
        met: bool,
    }
    let case = Recipe::dense(2, 3, 2).case();
    let devices = [0; 2].map(|_| Device::new_cuda_with_stream(traced.gpu.ordinal()).unwrap());
    let arguments = devices.map(|device| case.tensors(&device).unwrap());
    let meeting = Arc::new((Mutex::new(Meeting::default()), Condvar::new()));
    let hook = meeting.clone();
    traced.gpu.on_launch(move || {
        let mut state = hook.0.lock().unwrap();
        state.inside += 1;
        state.met |= state.inside == 2;
        hook.1.notify_all();
        hook.1.wait_timeout_while(state, patience, |state| !state.met).unwrap().0.inside -= 1;
    });
    thread::scope(|scope| {
        for [x, _, weight, bias] in &arguments {
            scope.spawn(move || {
                let _held = lock.map(|lock| lock.lock().unwrap());
                logsumexp(x, weight, bias, &Options::default()).unwrap()
            });
        }
    });
    traced.gpu.on_launch(|| ());
    meeting.0.lock().unwrap().met
}

#[emulator_test]
fn no_lock_is_held_across_a_launch() {
    let traced = Traced::open();
    assert!(launches_overlap(&traced, None, Duration::from_secs(60)));
    assert!(!launches_overlap(&traced, Some(&Mutex::new(())), Duration::from_millis(50)));
}

#[emulator_test]
fn two_devices_work_side_by_side_and_do_not_mix() {
    let (first, second) = (Traced::open(), Traced::open());
    let case = Recipe::dense(20, 20, 20).case();
    for (active, idle) in [(&first, &second), (&second, &first), (&first, &second)] {
        let stray =
            idle.calls(|| Ok(assert_matches_reference(&case, &active.backend(Options::default()))));
        assert_ne!(our_launches(&active.gpu.take_calls()).count(), 0);
        assert_eq!(our_launches(&stray).count(), 0);
    }
    let ([x, ..], [_, _, weight, bias]) =
        (variables(&case, &first.device), variables(&case, &second.device));
    crate::errors::assert_refused(
        logsumexp(&x, &weight, &bias, &Options::default()),
        "weight is on device",
    );
}
