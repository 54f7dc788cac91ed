//! Stream capture and graph replay. A graph is the work of one stream, in order.

use super::call::{Out, put, traced, untraced};
use super::device::Device;
use super::handles::{self, Handle, Handles};
use super::node::Node;
use super::stream::{Stream, thread_number};
use crate::fault::{Result, Status, bail, ensure, fault};
use crate::memory;
use cuda_emulator_control::{Kind, Stream as StreamId};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

const CAPTURE_MODE_RELAXED: u32 = 2;
const AUTO_FREE_ON_LAUNCH: u64 = 1;

#[derive(Clone)]
pub struct Graph {
    device: &'static Device,
    pub work: Vec<Arc<dyn Fn() -> Result + Send + Sync>>,
    /// What the queries in `node.rs` tell of each piece of work.
    pub nodes: Vec<Handle>,
    /// Addresses that its nodes allocate, which are the same at each replay.
    pub allocations: Vec<u64>,
}

pub struct Capture {
    id: Handle,
    /// The thread that must end it and may not make unsafe calls; `None` in relaxed mode.
    pub thread: Option<u64>,
    is_invalidated: bool,
    graph: Graph,
}

/// The captures in progress on one device.
#[derive(Default)]
pub struct Captures(Mutex<HashMap<StreamId, Capture>>);

impl Captures {
    /// Fails, and invalidates them, if there are captures that `what` conflicts with.
    pub fn forbid(&self, conflicts: impl Fn(StreamId, &Capture) -> bool, what: &str) -> Result {
        let mut found = false;
        for (&stream, capture) in self.0.lock().unwrap().iter_mut() {
            if conflicts(stream, capture) {
                (capture.is_invalidated, found) = (true, true);
            }
        }
        ensure!(!found, CaptureUnsupported, "{what} cannot be captured in a graph");
        Ok(())
    }

    /// Unless its capture is relaxed, a thread may not wait for anything, on any stream.
    pub fn forbid_on_this_thread(&self, what: &str) -> Result {
        self.forbid(|_, capture| capture.thread == Some(thread_number()), what)
    }

    pub fn invalidate(&self, id: Handle) {
        let mut captures = self.0.lock().unwrap();
        captures.values_mut().filter(|capture| capture.id == id).for_each(|capture| {
            capture.is_invalidated = true;
        });
    }
}

impl Stream {
    fn with_capture<T>(self, action: impl FnOnce(&mut Capture) -> T) -> Option<T> {
        self.device.captures.0.lock().unwrap().get_mut(&self.id).map(action)
    }

    pub fn capture_id(self) -> Option<Handle> {
        self.with_capture(|capture| capture.id)
    }

    pub fn invalidate_capture(self) {
        self.with_capture(|capture| capture.is_invalidated = true);
    }

    pub fn forbid_in_capture(self, what: &str) -> Result {
        self.device.captures.forbid(|stream, _| stream == self.id, what)
    }

    /// Gives `change` the graph that is being captured, if there is one.
    pub fn extend_graph<T>(self, change: impl FnOnce(&mut Graph) -> T) -> Result<Option<T>> {
        let changed = self.with_capture(|capture| {
            ensure!(
                !capture.is_invalidated,
                CaptureInvalidated,
                "an earlier call invalidated the capture"
            );
            Ok(change(&mut capture.graph))
        });
        changed.transpose()
    }

    pub fn abandon_capture(self) -> Option<Capture> {
        self.device.captures.0.lock().unwrap().remove(&self.id)
    }
}

pub static GRAPHS: Handles<Graph> = Handles::new("graph");
/// Each with the flags that it was instantiated with.
static EXECUTABLES: Handles<(Graph, u64)> = Handles::new("executable graph");

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    traced("cuStreamBeginCapture", Kind::Other, |entry| {
        let stream @ Stream { device, id } = entry.stream(stream)?;
        ensure!(id != StreamId::Legacy, CaptureUnsupported, "the legacy stream cannot be captured");
        ensure!(
            stream.capture_id().is_none(),
            IllegalState,
            "the stream is already being captured"
        );
        let capture = Capture {
            id: handles::unique(),
            thread: (mode != CAPTURE_MODE_RELAXED).then(thread_number),
            is_invalidated: false,
            graph: Graph { device, work: Vec::new(), nodes: Vec::new(), allocations: Vec::new() },
        };
        device.captures.0.lock().unwrap().insert(id, capture);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamEndCapture(stream: Handle, mut graph: Out<Handle>) -> Status {
    traced("cuStreamEndCapture", Kind::Other, |entry| {
        put(graph.as_deref_mut(), 0)?;
        let capture = entry.stream(stream)?.abandon_capture();
        let capture =
            capture.ok_or_else(|| fault!(IllegalState, "the stream is not being captured"))?;
        ensure!(
            capture.thread.is_none_or(|thread| thread == thread_number()),
            CaptureWrongThread,
            "another thread began the capture"
        );
        ensure!(
            !capture.is_invalidated,
            CaptureInvalidated,
            "an earlier call invalidated the capture"
        );
        put(graph, GRAPHS.insert(capture.graph))
    })
}

/// The status is 0 for no capture, 1 for an active one and 2 for an invalidated one.
#[unsafe(no_mangle)]
pub extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) -> Status {
    traced("cuStreamIsCapturing", Kind::Other, |entry| {
        put(
            status,
            entry
                .stream(stream)?
                .with_capture(|capture| 1 + u32::from(capture.is_invalidated))
                .unwrap_or(0),
        )
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphInstantiateWithFlags(
    executable: Out<Handle>,
    graph: Handle,
    flags: u64,
) -> Status {
    traced("cuGraphInstantiateWithFlags", Kind::Other, |entry| {
        let graph = GRAPHS.get(graph)?;
        entry.on(graph.device)?;
        put(executable, EXECUTABLES.insert((graph, flags)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphUpload(executable: Handle, stream: Handle) -> Status {
    traced("cuGraphUpload", Kind::Other, |entry| {
        entry.stream(stream)?.device.check_owns("the graph", EXECUTABLES.get(executable)?.0.device)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    traced("cuGraphLaunch", Kind::GraphLaunch, |entry| {
        let (stream, (graph, flags)) = (entry.stream(stream)?, EXECUTABLES.get(executable)?);
        stream.device.check_owns("the graph", graph.device)?;
        stream.forbid_in_capture("a graph launch")?;
        for &address in graph.allocations.iter().filter(|&&address| memory::is_live(address)) {
            if flags & AUTO_FREE_ON_LAUNCH == 0 {
                bail!(InvalidValue, "{address:#x} is still allocated from the graph's last launch");
            }
            memory::free(address)?;
        }
        graph.work.iter().try_for_each(|work| work())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    untraced("cuGraphDestroy", || {
        GRAPHS.remove(graph)?.nodes.into_iter().try_for_each(Node::forget)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    untraced("cuGraphExecDestroy", || EXECUTABLES.remove(executable).map(drop))
}
