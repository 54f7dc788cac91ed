//! Ranges that name the op's phases in a profile. Without the `nvtx` feature they compile away.

#[cfg(feature = "nvtx")]
mod tool;

use crate::problem::Problem;

pub(crate) enum Phase {
    Forward,
    Backward,
}

/// Ends its range when dropped, which must be on the thread that began it.
#[must_use]
pub(crate) struct Range {
    #[cfg(feature = "nvtx")]
    tool: Option<&'static tool::Tool>,
}

#[cfg(not(feature = "nvtx"))]
#[inline(always)]
pub(crate) fn range(_: Phase, _: &Problem) -> Range {
    Range {}
}

/// Begins a range whose fixed name a filter can select, and inside it one that gives the shape.
#[cfg(feature = "nvtx")]
pub(crate) fn range(phase: Phase, problem: &Problem) -> Range {
    let tool = tool::Tool::attached();
    if let Some(tool) = tool {
        tool.push(match phase {
            Phase::Forward => c"logsumexp_forward",
            Phase::Backward => c"logsumexp_backward",
        });
        // None of `/ , @ [ ] + *`, which mean something to `ncu --nvtx-include`.
        let shape = format!(
            "{} {} B={} CI={} CO={} G={} P={}",
            problem.op_name(),
            problem.dtype.as_str(),
            problem.batch,
            problem.channels_in(),
            problem.channels_out(),
            problem.groups,
            problem.positions,
        );
        tool.push(&std::ffi::CString::new(shape).unwrap_or_default());
    }
    Range { tool }
}

#[cfg(feature = "nvtx")]
impl Drop for Range {
    fn drop(&mut self) {
        if let Some(tool) = self.tool {
            tool.pop();
            tool.pop();
        }
    }
}
