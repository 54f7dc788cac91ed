//! Events. They are complete as soon as they are recorded, and carry no time.

use super::call::{Entry, Out, put, traced};
use super::device::Device;
use super::handles::{Handle, Handles};
use crate::fault::{Result, Status, bail};
use cuda_emulator_control::Kind;

#[derive(Clone, Copy)]
struct Event {
    device: &'static Device,
    is_recorded: bool,
    /// The capture that it was last recorded in.
    capture: Option<Handle>,
}

static EVENTS: Handles<Event> = Handles::new("event");

#[unsafe(no_mangle)]
pub extern "C" fn cuEventCreate(event: Out<Handle>, _flags: u32) -> Status {
    traced("cuEventCreate", Kind::Other, |entry| {
        put(
            event,
            EVENTS.insert(Event { device: entry.context()?, is_recorded: false, capture: None }),
        )
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    traced("cuEventDestroy", Kind::Other, |entry| entry.on(EVENTS.remove(event)?.device).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    traced("cuEventRecord", Kind::Other, |entry| {
        let stream = entry.stream(stream)?;
        stream.device.check_owns("the event", EVENTS.get(event)?.device)?;
        let capture = stream.capture_id();
        entry.record.captured = capture.is_some();
        EVENTS.update(event, |event| (event.is_recorded, event.capture) = (true, capture))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) -> Status {
    traced("cuStreamWaitEvent", Kind::Other, |entry| {
        let (stream, event) = (entry.stream(stream)?, EVENTS.get(event)?);
        if !event.is_recorded || event.capture == stream.capture_id() {
            return Ok(());
        }
        stream.forbid_in_capture("a wait for an event from outside the capture").map_err(
            |mut fault| {
                fault.status = Status::CaptureIsolation;
                fault
            },
        )?;
        bail!(
            NotSupported,
            "the event was recorded in a capture, and the emulator captures one stream at a time"
        )
    })
}

fn check_is_complete(entry: &mut Entry, event: Handle) -> Result {
    let event = EVENTS.get(event)?;
    let captures = &entry.on(event.device)?.captures;
    if let Some(capture) = event.capture {
        captures.invalidate(capture);
        bail!(CapturedEvent, "the event was recorded in a capture");
    }
    captures.forbid_on_this_thread("a look at an event")
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventQuery(event: Handle) -> Status {
    traced("cuEventQuery", Kind::Other, |entry| check_is_complete(entry, event))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    traced("cuEventSynchronize", Kind::Synchronize, |entry| {
        entry.record.blocks = true;
        check_is_complete(entry, event)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventElapsedTime(
    _milliseconds: Out<f32>,
    _start: Handle,
    _end: Handle,
) -> Status {
    traced("cuEventElapsedTime", Kind::Other, |_| {
        bail!(NotSupported, "the emulator has no GPU times")
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventElapsedTime_v2(
    milliseconds: Out<f32>,
    start: Handle,
    end: Handle,
) -> Status {
    cuEventElapsedTime(milliseconds, start, end)
}
