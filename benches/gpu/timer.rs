//! Times launches on a real GPU, from a cold L2 and with the host's latency hidden.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use candle_core::Device;
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use crate::results::{Card, Timing};

pub type Work<'a> = dyn Fn() -> candle_core::Result<()> + 'a;

const SHORTEST_HOLD: Duration = Duration::from_micros(200);
/// A run in which the clock is under this share of the card's is throttled.
const FULL_SPEED: f64 = 0.97;
const MOST_RUNS: usize = 31;
const COPY_BYTES: usize = 1 << 29;
/// 256 threads of `read_zeros`.
const BLOCK_BYTES: usize = 4096;

pub struct Timer {
    stream: Arc<CudaStream>,
    hold: CudaFunction,
    read_zeros: CudaFunction,
    /// Twice the size of L2.
    zeros: CudaSlice<u8>,
    /// What `hold` writes.
    passed: CudaSlice<u64>,
    /// How long to go on repeating one piece of work.
    budget: Duration,
    pub card: Card,
}

struct Run {
    milliseconds: f64,
    clock_mhz: f64,
}

impl Timer {
    /// Also measures the card's clock and its rate of copying.
    pub fn new(device: &Device, card: Card, budget: Duration) -> Result<Self> {
        let stream = device.as_cuda_device()?.cuda_stream();
        let gpu = stream.context();
        let module = gpu.load_module(Ptx::from_src(include_str!("instruments.ptx")))?;
        let cache = gpu.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize;
        let mut timer = Self {
            hold: module.load_function("hold")?,
            read_zeros: module.load_function("read_zeros")?,
            zeros: stream.alloc_zeros((2 * cache).next_multiple_of(BLOCK_BYTES))?,
            passed: stream.alloc_zeros(2)?,
            stream,
            budget,
            card,
        };
        // An idle card lowers its clock, so this first waits for it to rise.
        let idle = || Ok(());
        timer.run(&idle, &mut Duration::from_millis(100))?;
        timer.card.clock_mhz = timer.run(&idle, &mut Duration::from_millis(5))?.clock_mhz;

        let from = candle_core::Tensor::rand(0f32, 1., COPY_BYTES / 4, device)?;
        let copy = timer.launches(&[&|| from.copy().map(drop)])?[0];
        timer.card.copy_bytes_per_second = 2e3 * COPY_BYTES as f64 / copy.median_ms;
        Ok(timer)
    }

    /// The GPU's time for each piece of work. They take turns, so that heat slows all alike.
    pub fn launches(&self, works: &[&Work]) -> Result<Vec<Timing>> {
        let mut holds = vec![SHORTEST_HOLD; works.len()];
        let mut longest = 0f64;
        for (work, hold) in works.iter().zip(&mut holds) {
            longest = longest.max(self.run(work, hold)?.milliseconds + hold.as_secs_f64() * 1e3);
        }
        let mut runs: Vec<Vec<Run>> = works.iter().map(|_| Vec::new()).collect();
        for _ in 0..self.repeats(longest) {
            for ((work, hold), runs) in works.iter().zip(&mut holds).zip(&mut runs) {
                runs.push(self.run(work, hold)?);
            }
        }
        Ok(runs.into_iter().map(|runs| self.summarise(runs)).collect())
    }

    /// Milliseconds a call on the host's clock, as a loop that never waits would see them.
    pub fn wall_ms(&self, work: &Work) -> Result<f64> {
        let mean = |calls: usize| -> Result<f64> {
            self.stream.synchronize()?;
            let start = Instant::now();
            (0..calls).try_for_each(|_| work())?;
            self.stream.synchronize()?;
            Ok(start.elapsed().as_secs_f64() * 1e3 / calls as f64)
        };
        let once = mean(1)?;
        match self.repeats(once) {
            1 => Ok(once),
            calls => mean(calls),
        }
    }

    /// Three at least, unless that would overrun the budget twenty times.
    fn repeats(&self, milliseconds: f64) -> usize {
        let fitting = self.budget.as_secs_f64() * 1e3 / milliseconds;
        if fitting < 3.0 / 20.0 { 1 } else { (fitting as usize).clamp(3, MOST_RUNS) }
    }

    /// Queues the work behind a kernel that holds the stream, so that the GPU never waits for the
    /// host between the two events. If the hold ends too soon, tries again with a longer one.
    fn run(&self, work: &Work, hold: &mut Duration) -> Result<Run> {
        let mark = || self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        for _ in 0..6 {
            let began = Instant::now();
            self.flush_cache()?;
            self.hold_stream(*hold)?;
            let start = mark()?;
            work()?;
            let end = mark()?;
            let (is_late, queueing) = (start.try_is_complete()?, began.elapsed());
            let milliseconds = start.elapsed_ms(&end)?.into();
            if !is_late {
                let passed = self.stream.clone_dtoh(&self.passed)?;
                let clock_mhz = 1e3 * passed[0] as f64 / passed[1] as f64;
                return Ok(Run { milliseconds, clock_mhz });
            }
            // A first call may be slow for once, so one miss lengthens the hold only so far.
            *hold = (queueing * 3 / 2).clamp(*hold * 3 / 2, *hold * 16);
        }
        bail!("the host could not queue the launches in {hold:?}: does the work wait for the GPU?")
    }

    /// Reading, unlike a memset, leaves no dirty lines for the timed work to write back.
    pub fn flush_cache(&self) -> Result<()> {
        let mut launch = self.stream.launch_builder(&self.read_zeros);
        // SAFETY: that is the kernel's one argument, and the grid covers it exactly.
        unsafe { launch.arg(&self.zeros).launch(grid(self.zeros.len() / BLOCK_BYTES, 256)) }?;
        Ok(())
    }

    fn hold_stream(&self, hold: Duration) -> Result<()> {
        let nanoseconds = hold.as_nanos() as u64;
        let mut launch = self.stream.launch_builder(&self.hold);
        // SAFETY: these are the kernel's arguments, and it writes the two words of `passed`.
        unsafe { launch.arg(&nanoseconds).arg(&self.passed).launch(grid(1, 1)) }?;
        Ok(())
    }

    /// Drops the throttled runs, unless all are.
    fn summarise(&self, mut runs: Vec<Run>) -> Timing {
        let is_at_speed = |run: &Run| run.clock_mhz >= FULL_SPEED * self.card.clock_mhz;
        let throttled = !runs.iter().any(is_at_speed);
        runs.retain(|run| throttled || is_at_speed(run));
        runs.sort_by(|a, b| a.milliseconds.total_cmp(&b.milliseconds));
        let percentile = |percent: usize| runs[runs.len() * percent / 100].milliseconds;
        Timing {
            median_ms: percentile(50),
            p10_ms: percentile(10),
            p90_ms: percentile(90),
            runs: runs.len(),
            throttled,
        }
    }
}

fn grid(blocks: usize, threads: u32) -> LaunchConfig {
    LaunchConfig {
        grid_dim: (blocks as u32, 1, 1),
        block_dim: (threads, 1, 1),
        shared_mem_bytes: 0,
    }
}
