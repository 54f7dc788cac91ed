//! Streams. Their work is done by the time it has been submitted, unless it is being captured.

use super::call::{Entry, Out, put, traced};
use super::device::Device;
use super::handles::{self, Handle, Handles};
use super::node::Node;
use crate::fault::{Result, Status};
use cuda_emulator_control::{Kind, Stream as StreamId};
use std::cell::Cell;
use std::sync::Arc;

pub const LEGACY: Handle = 1;
pub const PER_THREAD: Handle = 2;

static STREAMS: Handles<&Device> = Handles::new("stream");

/// A number for the calling thread, which still works while the thread's destructors run.
pub fn thread_number() -> u64 {
    thread_local!(static NUMBER: Cell<u64> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(handles::unique() as u64);
    }
    NUMBER.get()
}

#[derive(Clone, Copy)]
pub struct Stream {
    pub device: &'static Device,
    pub id: StreamId,
}

impl Entry {
    /// The stream that this call is on. The default streams are those of the current context.
    pub fn stream(&mut self, handle: Handle) -> Result<Stream> {
        let (device, id) = match handle {
            0 | LEGACY => (self.context()?, StreamId::Legacy),
            PER_THREAD => (self.context()?, StreamId::PerThread(thread_number())),
            _ => (self.on(STREAMS.get(handle)?)?, StreamId::Created(handle as u64)),
        };
        self.record.stream = Some(id);
        Ok(Stream { device, id })
    }

    /// [`Self::submit_as`] for a library's work, of which a graph tells nothing.
    pub fn submit<T>(
        &mut self,
        stream: Stream,
        work: impl Fn() -> Result<T> + Send + Sync + 'static,
    ) -> Result<Option<T>> {
        self.submit_as(stream, Node::Library { argument: 0 }, work)
    }

    /// Does `work` and returns its result, or adds it to the graph that `stream` is capturing.
    pub fn submit_as<T>(
        &mut self,
        stream: Stream,
        node: Node,
        work: impl Fn() -> Result<T> + Send + Sync + 'static,
    ) -> Result<Option<T>> {
        self.record.captured = stream.capture_id().is_some();
        if !self.record.captured {
            return work().map(Some);
        }
        stream.extend_graph(|graph| {
            graph.work.push(Arc::new(move || work().map(drop)));
            graph.nodes.push(node.register());
        })?;
        Ok(None)
    }
}

fn create(function: &str, stream: Out<Handle>) -> Status {
    traced(function, Kind::Other, |entry| put(stream, STREAMS.insert(entry.context()?)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreate(stream: Out<Handle>, _flags: u32) -> Status {
    create("cuStreamCreate", stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreateWithPriority(
    stream: Out<Handle>,
    _flags: u32,
    _priority: i32,
) -> Status {
    create("cuStreamCreateWithPriority", stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamDestroy_v2(handle: Handle) -> Status {
    traced("cuStreamDestroy", Kind::Other, |entry| {
        entry.stream(handle)?.abandon_capture();
        STREAMS.remove(handle).map(drop)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    traced("cuStreamSynchronize", Kind::Synchronize, |entry| {
        entry.record.blocks = true;
        let stream = entry.stream(stream)?;
        stream.forbid_in_capture("a wait for the stream")?;
        stream.device.captures.forbid_on_this_thread("a wait for another stream")
    })
}
