//! Moves a convolution's taps between images and tiles, for one block and a chunk of inputs at a time.
//!
//! The tiles are in a thread's cache-sized workspace, so the patches are never in memory.

use std::ops::Range;

use super::block::{Block, Strides};
use super::call::Call;
use super::real::Real;
use super::runs::{add_run, copy_run, read_run};
use super::simd::vectorised;
use super::source::Source;
use super::vector::Vector;
use crate::problem::Window;

/// Reads `inputs` of `group` into `tiles`, padded with zeros. `stage` is working memory.
pub(super) fn pack<V: Vector>(
    call: &Call<V>,
    window: &Window,
    block: &Block,
    (group, inputs): (usize, &Range<usize>),
    stage: &mut [V::Real],
    (tiles, strides): (&mut [V::Real], Strides),
) {
    let (problem, span) = (call.problem, block.span.len());
    let sample_len = problem.channels_in() * window.pixels();
    let padding = block.columns()..block.tiles * V::TILE / problem.ends;
    vectorised(
        call.isa,
        #[inline(always)]
        || {
            for (k, input) in inputs.clone().enumerate() {
                let (channel, tap) = Tap::of(window, group * problem.inputs + input, &block.span);
                for (end, source) in call.arguments.x[..problem.ends].iter().enumerate() {
                    let tiles = &mut tiles[k * strides.channel..];
                    let mut line =
                        Line::<V> { isa: call.isa, block, tiles, strides, end, first: 0 };
                    line.clear(padding.clone());
                    for sample in block.samples.clone() {
                        tap.read(
                            source,
                            sample * sample_len + channel * window.pixels(),
                            stage,
                            &mut line,
                        );
                        line.first += span;
                    }
                }
            }
        },
    );
}

/// The adjoint of [`pack`], col2im: adds each tap in `tiles` to the pixel that it read. It overwrites
/// some taps that read the padding.
///
/// `images` is `[end][sample of the block][channel][pixel]`, and `inputs` count from its first channel.
pub(super) fn add_to_images<V: Vector>(
    call: &Call<V>,
    window: &Window,
    block: &Block,
    inputs: &Range<usize>,
    stage: &mut [V::Real],
    (tiles, strides): (&mut [V::Real], Strides),
    images: &mut [V::Real],
) {
    let (ends, samples) = (call.problem.ends, block.samples.len());
    let sample_len = images.len() / ends / samples;
    vectorised(
        call.isa,
        #[inline(always)]
        || {
            for (k, input) in inputs.clone().enumerate() {
                let (channel, tap) = Tap::of(window, input, &block.span);
                for end in 0..ends {
                    let tiles = &mut tiles[k * strides.channel..];
                    let mut line =
                        Line::<V> { isa: call.isa, block, tiles, strides, end, first: 0 };
                    for sample in end * samples..(end + 1) * samples {
                        let start = sample * sample_len + channel * window.pixels();
                        tap.add(&mut line, stage, &mut images[start..][..window.pixels()]);
                        line.first += block.span.len();
                    }
                }
            }
        },
    );
}

/// One end of one input in the tiles, by position within a sample's span.
struct Line<'a, V: Vector> {
    isa: V::Isa,
    block: &'a Block,
    tiles: &'a mut [V::Real],
    strides: Strides,
    end: usize,
    /// The block's column at which the sample starts.
    first: usize,
}

impl<V: Vector> Line<'_, V> {
    const HALF: usize = V::TILE / 2;

    /// The `len` elements from `position` on, which lie within half a tile.
    #[inline(always)]
    fn piece(&mut self, position: usize, len: usize) -> &mut [V::Real] {
        let column = self.first + position;
        let half = self.block.start_of::<V>(self.end, column / Self::HALF, self.strides);
        &mut self.tiles[half + column % Self::HALF..][..len]
    }

    /// Cuts `positions` at the tiles' halves. `visit` gets each piece, and how many came before it.
    /// Whole halves have their own loop, where the compiler knows their length.
    #[inline(always)]
    fn for_each_piece(
        &mut self,
        positions: Range<usize>,
        mut visit: impl FnMut(&mut [V::Real], usize),
    ) {
        let (start, len) = (positions.start, positions.len());
        let mut done = len.min((self.first + start).wrapping_neg() % Self::HALF);
        if done > 0 {
            visit(self.piece(start, done), 0);
        }
        while done + Self::HALF <= len {
            visit(self.piece(start + done, Self::HALF), done);
            done += Self::HALF;
        }
        if done < len {
            visit(self.piece(start + done, len - done), done);
        }
    }

    #[inline(always)]
    fn clear(&mut self, positions: Range<usize>) {
        self.for_each_piece(
            positions,
            #[inline(always)]
            |piece, _| clear(piece),
        );
    }

    /// Copies the start of `values` to `positions`.
    #[inline(always)]
    fn copy_from(&mut self, positions: Range<usize>, values: &[V::Real]) {
        self.for_each_piece(
            positions,
            #[inline(always)]
            |piece, done| copy_run(&values[done..][..piece.len()], piece),
        );
    }
}

/// Most runs of padding have one element or none.
#[inline(always)]
fn clear<F: Real>(values: &mut [F]) {
    match values {
        [] => {}
        [one] => *one = F::zero(),
        _ => values.fill(F::zero()),
    }
}

/// Where one tap falls on an image, for a span of output positions.
struct Tap<'a> {
    window: &'a Window,
    /// The tap's distance from the window's corner, in pixels down and across.
    reach: [usize; 2],
    /// The output rows that the span touches and at which the tap is inside the image.
    rows: Range<usize>,
    /// The output columns at which it is.
    columns: Range<usize>,
    span: &'a Range<usize>,
}

impl<'a> Tap<'a> {
    /// The channel that `input` reads, and its tap.
    #[inline(always)]
    fn of(window: &'a Window, input: usize, span: &'a Range<usize>) -> (usize, Self) {
        let Window { kernel, output, stride, padding, dilation, .. } = *window;
        let (channel, tap) = (input / window.taps(), input % window.taps());
        let reach = [tap / kernel[1] * dilation, tap % kernel[1] * dilation];
        let inside = |axis: usize| {
            let reaching = |at: usize| at.saturating_sub(reach[axis]).div_ceil(stride);
            reaching(padding)..reaching(padding + window.input[axis]).min(output[axis])
        };
        let (rows, columns) = (inside(0), inside(1));
        let rows =
            rows.start.max(span.start / output[1])..rows.end.min(span.end.div_ceil(output[1]));
        let rows = if columns.is_empty() { 0..0 } else { rows };
        (channel, Self { window, reach, rows, columns, span })
    }

    /// The taps from output row `first` to row `last`: their place in the span, and the first's pixel.
    #[inline(always)]
    fn run(&self, first: usize, last: usize) -> Option<(Range<usize>, usize)> {
        let Window { input, output, stride, padding, .. } = *self.window;
        let start = (first * output[1] + self.columns.start).max(self.span.start);
        let end = (last * output[1] + self.columns.end).min(self.span.end);
        if start >= end {
            return None;
        }
        let y = first * stride + self.reach[0] - padding;
        let x = (start - first * output[1]) * stride + self.reach[1] - padding;
        Some((start - self.span.start..end - self.span.start, y * input[1] + x))
    }

    /// The run of all rows, if neighbouring positions read neighbouring pixels even from row to row, as
    /// they do when the convolution keeps the image's width. It has gaps to clear.
    #[inline(always)]
    fn single_run(&self) -> Option<(Range<usize>, usize)> {
        let Window { input, output, stride, .. } = *self.window;
        let is_one = stride == 1 && input[1] == output[1] && !self.rows.is_empty();
        if is_one { self.run(self.rows.start, self.rows.end - 1) } else { None }
    }

    /// Zeroes the positions between the rows of one run, where the tap is in the padding.
    #[inline(always)]
    fn clear_gaps<V: Vector>(&self, line: &mut Line<V>) {
        let width = self.window.output[1];
        if self.rows.len() < 2 {
            return;
        }
        for gap in self.columns.end..width + self.columns.start {
            for row in self.rows.start..self.rows.end - 1 {
                if self.span.contains(&(row * width + gap)) {
                    line.piece(row * width + gap - self.span.start, 1)[0] = V::Real::of(0.0);
                }
            }
        }
    }

    /// Fills the span's positions from the image that starts at element `image`.
    #[inline(always)]
    fn read<V: Vector>(
        &self,
        source: &Source,
        image: usize,
        stage: &mut [V::Real],
        line: &mut Line<V>,
    ) {
        let len = self.span.len();
        if let Some((run, pixel)) = self.single_run() {
            line.clear(0..run.start);
            line.clear(run.end..len);
            let values = match source.in_place().get(image + pixel..) {
                Some(values @ [_, ..]) => values,
                _ => {
                    source.read(image + pixel, &mut stage[..run.len()]);
                    stage
                }
            };
            line.copy_from(run, values);
            return self.clear_gaps(line);
        }
        // In this order, what a row writes past its end is overwritten.
        let mut filled = 0;
        for row in self.rows.clone() {
            if let Some((run, pixel)) = self.run(row, row) {
                clear(&mut stage[filled..run.start]);
                read_run::<V>(
                    line.isa,
                    source,
                    (image + pixel, self.window.stride, run.len()),
                    &mut stage[run.start..],
                );
                filled = run.end;
            }
        }
        clear(&mut stage[filled..len]);
        line.copy_from(0..len, stage);
    }

    /// The adjoint of [`read`](Self::read).
    #[inline(always)]
    fn add<V: Vector>(&self, line: &mut Line<V>, stage: &mut [V::Real], image: &mut [V::Real]) {
        if let Some((run, pixel)) = self.single_run() {
            self.clear_gaps(line);
            return line.for_each_piece(
                run,
                #[inline(always)]
                |piece, done| add_run(piece, 1, &mut image[pixel + done..]),
            );
        }
        line.for_each_piece(
            0..self.span.len(),
            #[inline(always)]
            |piece, done| copy_run(piece, &mut stage[done..][..piece.len()]),
        );
        for row in self.rows.clone() {
            if let Some((run, pixel)) = self.run(row, row) {
                add_run(&stage[run], self.window.stride, &mut image[pixel..]);
            }
        }
    }
}
