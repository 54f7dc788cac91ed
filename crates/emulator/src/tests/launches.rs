//! Launches past the limits, arguments that do not match, and misuse of devices and memory.

use super::*;
use crate::driver::module::{MAX_DYNAMIC_SHARED_BYTES, cuFuncSetAttribute};
use crate::driver::occupancy::cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags as occupancy;
use Status::{IllegalAddress, InvalidHandle, InvalidValue};

const NULL_POINTER: [*const u8; 1] = [(&0u64 as *const u64).cast()];

#[test]
fn shapes_past_the_limits() -> Result {
    open().run_only_block(Some(0));
    let kernel = kernel("")?;
    let launch = |grid, block| launch_shaped(kernel, grid, block, 0, &NULL_POINTER);
    launch([i32::MAX as u32, 65_535, 65_535], [4, 4, 64])?;
    for (grid, block, message) in [
        ([0, 1, 1], [1, 1, 1], "the grid is [0, 1, 1]"),
        ([1 << 31, 1, 1], [1, 1, 1], "the grid is"),
        ([1, 65_536, 1], [1, 1, 1], "the grid is"),
        ([1, 1, 65_536], [1, 1, 1], "the grid is"),
        ([1, 1, 1], [1, 1, 65], "the block is [1, 1, 65]"),
        ([1, 1, 1], [33, 32, 1], "1056 threads in a block, over the limit of 1024"),
    ] {
        assert_fails(launch(grid, block), InvalidValue, message);
    }
    Ok(())
}

#[test]
fn a_kernels_own_bounds() -> Result {
    open();
    for (signature, message) in [
        ("() .maxntid 32, 1, 1", "64 threads in a block, over the limit of 32"),
        ("() .reqntid 8, 8", "must be [8, 8, 1]"),
        ("(.param .b8 large[4097])", "4097 bytes of parameters"),
    ] {
        let kernel = kernel_of(load(format!("{HEADER}.entry k{signature} {{}}"))?)?;
        assert_fails(launch(kernel, 1, 0), InvalidValue, message);
    }
    Ok(())
}

#[test]
fn shared_memory_past_the_limits() -> Result {
    open();
    assert_fails(kernel(".shared .b8 more[49152];"), Status::InvalidPtx, "static shared memory");
    let body = "mov.u32 %r0, dynamic; mad.lo.u32 %r0, %t, 4, %r0; st.shared.u32 [%r0], 1;";
    let kernel = kernel_of(load(module_with(".extern .shared .b8 dynamic[];", body))?)?;
    let launch = |bytes| launch_shaped(kernel, [1; 3], [64, 1, 1], bytes, &NULL_POINTER);
    assert_fails(launch(252), IllegalAddress, "offset 252 of `dynamic` of 252 bytes");
    launch((48 << 10) - 256)?;
    assert_fails(launch(48 << 10), InvalidValue, "dynamic shared memory");
    let allow = |bytes| check(cuFuncSetAttribute(kernel, MAX_DYNAMIC_SHARED_BYTES, bytes));
    assert_fails(allow(99 << 10), InvalidValue, "over the limit");
    allow(98 << 10)?;
    launch(98 << 10)
}

#[test]
fn occupancy_follows_the_architecture() -> Result {
    // Blocks of 32 threads, of 256, and of 256 with 32 KB of shared memory.
    for (compute_capability, expected) in
        [((7, 5), [16, 4, 2]), ((8, 6), [16, 6, 3]), ((9, 0), [32, 8, 6])]
    {
        open_with(Settings { compute_capability, ..Settings::default() });
        let kernel =
            kernel_of(load(".version 7.1\n.target sm_75\n.address_size 64\n.entry k() {}")?)?;
        let blocks = |threads, bytes| get(|out| occupancy(out, kernel, threads, bytes, 0));
        assert_eq!([blocks(32, 0)?, blocks(256, 0)?, blocks(256, 32 << 10)?], expected);
        assert_eq!(blocks(256, 60 << 10)?, 0, "the kernel has not been allowed over 48 KB");
    }
    Ok(())
}

#[test]
fn arguments_that_do_not_match() -> Result {
    open();
    let source = format!(
        "{HEADER}.entry k(.param .u64 out, .param .u64 len, .param .u32 step) {{
            .reg .b64 %d<2>; ld.param.u64 %d0, [out]; cvta.to.global.u64 %d1, %d0;
        }}"
    );
    let kernel = kernel_of(load(source)?)?;
    let launch = |arguments: [*const u8; 3]| launch_shaped(kernel, [1; 3], [1; 3], 0, &arguments);
    let values = [zeros(1)?, 10, 1];
    let [out, len, step] = values.each_ref().map(|value| std::ptr::from_ref(value).cast::<u8>());
    launch([out, len, step])?;
    assert_fails(launch([out, len, null()]), InvalidValue, "argument 2 of 3 is missing");
    assert_fails(
        launch([len, out, step]),
        IllegalAddress,
        "the pointer in argument 0: 0xa is not a device address",
    );
    // A 32-bit length, on either half of a 64-bit word.
    assert_fails(
        launch([out, len.wrapping_add(4), out]),
        InvalidValue,
        "argument 1 is not aligned",
    );
    assert_fails(
        launch([out, len, len.wrapping_add(4)]),
        InvalidValue,
        "arguments 1 and 2 overlap",
    );

    let launch_packed = |size: usize| {
        let extra = [1, values.as_ptr() as usize, 2, &raw const size as usize, 0];
        // SAFETY: `extra` names a buffer and its size, and then ends.
        check(unsafe {
            cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, PER_THREAD, null(), extra.as_ptr().cast())
        })
    };
    assert_fails(
        launch_packed(16),
        InvalidValue,
        "16 bytes of arguments for 20 bytes of parameters",
    );
    launch_packed(20)
}

#[test]
fn two_devices_share_nothing() -> Result {
    let first = open();
    let (first_kernel, first_buffer) = (kernel("st.global.u32 [%mine], 5;")?, zeros(THREADS)?);
    launch(first_kernel, 1, first_buffer)?;
    let second = open();
    let buffer = allocate(THREADS)?;
    assert_fails(launch(first_kernel, 1, buffer), InvalidHandle, "the module belongs to device");
    assert_fails(launch(kernel("")?, 1, first_buffer), IllegalAddress, "belongs to another device");
    check(cuMemcpyPeerAsync(
        buffer,
        second.ordinal() + 1,
        first_buffer,
        first.ordinal() + 1,
        4,
        PER_THREAD,
    ))?;
    assert_eq!(download(buffer, 1)?, [5]);
    Ok(())
}

#[test]
fn work_needs_a_live_context() -> Result {
    let gpu = open();
    let unbound = std::thread::spawn(|| allocate(1)).join().unwrap();
    assert_fails(unbound, Status::InvalidContext, "no current context");
    check(cuDevicePrimaryCtxRelease_v2(gpu.ordinal() as i32))?;
    assert_fails(allocate(1), Status::InvalidContext, "has been released");
    Ok(())
}

#[test]
fn out_of_memory_leaves_the_device_usable() -> Result {
    open_with(Settings { memory_bytes: 1000, ..Settings::default() });
    let first = allocate(200)?;
    assert_fails(allocate(51), Status::OutOfMemory, "204 bytes asked for, 200 free");
    check(cuMemFreeAsync(first, PER_THREAD))?;
    assert_eq!(download(zeros(250)?, 250)?, [0; 250]);

    open_with(Settings { memory_bytes: usize::MAX, ..Settings::default() });
    assert_fails(allocate(1 << 60), Status::OutOfMemory, "the host cannot hold");
    Ok(())
}

#[test]
fn copies_and_fills_are_checked() -> Result {
    open();
    let buffer = zeros(4)?;
    assert_fails(download(buffer, 5), IllegalAddress, "out of bounds");
    assert_fails(
        check(cuMemsetD8Async(buffer + 1, 0, 16, PER_THREAD)),
        IllegalAddress,
        "out of bounds",
    );
    assert_fails(
        check(cuMemcpyDtoDAsync_v2(buffer + 4, buffer, 8, PER_THREAD)),
        InvalidValue,
        "overlap",
    );
    assert_fails(
        check(cuMemFreeAsync(buffer + 4, PER_THREAD)),
        InvalidValue,
        "does not start an allocation",
    );
    Ok(())
}

#[test]
fn unknown_call() {
    unsafe extern "C" {
        safe fn cuMemAllocManaged() -> Status;
    }
    assert_fails(
        check(cuMemAllocManaged()),
        Status::NotSupported,
        "cuMemAllocManaged: the emulator does not know",
    );
}
