//! Moves a convolution's taps between images and tiles, for one block and a chunk of inputs at a time.
//!
//! The tiles are in a thread's cache-sized workspace, so the patches are never in memory.

use std::ops::Range;

use super::block::{Block, Strides};
use super::call::Call;
use super::real::Real;
use super::runs::{add_run, copy_run, read_evens};
use super::simd::vectorised;
use super::source::Source;
use super::vector::Vector;
use crate::problem::Window;

/// Reads `inputs` of `group` into `tiles`, padded with zeros.
pub(super) fn pack<V: Vector>(
    call: &Call<V>,
    window: &Window,
    block: &Block,
    (group, inputs): (usize, &Range<usize>),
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
                        tap.add(&mut line, &mut images[start..][..window.pixels()]);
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
            |piece, _| match piece {
                [one] => *one = V::Real::of(0.0),
                _ => piece.fill(V::Real::of(0.0)),
            },
        );
    }

    /// Fills `positions` with every `stride`th element of `source` from `start` on.
    #[inline(always)]
    fn read(&mut self, positions: Range<usize>, source: &Source, start: usize, stride: usize) {
        let in_place: &[V::Real] = source.in_place().get(start..).unwrap_or_default();
        let isa = self.isa;

        if in_place.is_empty() || stride > 2 {
            return self.for_each_piece(
                positions,
                #[inline(always)]
                |piece, done| source.read_strided(start + done * stride, stride, piece),
            );
        }
        if stride == 1 {
            return self.for_each_piece(
                positions,
                #[inline(always)]
                |piece, done| copy_run(&in_place[done..][..piece.len()], piece),
            );
        }
        self.for_each_piece(
            positions,
            #[inline(always)]
            |piece, done| read_evens::<V>(isa, &in_place[2 * done..], piece),
        );
    }

    /// Adds `positions` to every `stride`th of `pixels`.
    #[inline(always)]
    fn add_to(&mut self, positions: Range<usize>, pixels: &mut [V::Real], stride: usize) {
        self.for_each_piece(
            positions,
            #[inline(always)]
            |piece, done| add_run(piece, stride, &mut pixels[done * stride..]),
        );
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

    /// Whether neighbouring positions read neighbouring pixels even from row to row, as they do when
    /// the convolution keeps the image's width. All rows are then one run, with gaps to clear.
    #[inline(always)]
    fn is_one_run(&self) -> bool {
        let Window { input, output, stride, .. } = *self.window;
        stride == 1 && input[1] == output[1] && !self.rows.is_empty()
    }

    /// Zeroes the positions between the rows of one run, where the tap is in the padding.
    #[inline(always)]
    fn clear_gaps<V: Vector>(&self, line: &mut Line<V>) {
        let width = self.window.output[1];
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
    fn read<V: Vector>(&self, source: &Source, image: usize, line: &mut Line<V>) {
        let mut filled = 0;
        for (first, last) in self.rows_of_runs() {
            if let Some((run, pixel)) = self.run(first, last) {
                line.clear(filled..run.start);
                filled = run.end;
                line.read(run, source, image + pixel, self.window.stride);
            }
        }
        line.clear(filled..self.span.len());
        if self.is_one_run() {
            self.clear_gaps(line);
        }
    }

    /// The adjoint of [`read`](Self::read).
    #[inline(always)]
    fn add<V: Vector>(&self, line: &mut Line<V>, image: &mut [V::Real]) {
        if self.is_one_run() {
            self.clear_gaps(line);
        }
        for (first, last) in self.rows_of_runs() {
            if let Some((run, pixel)) = self.run(first, last) {
                line.add_to(run, &mut image[pixel..], self.window.stride);
            }
        }
    }

    /// The first and the last output row of each run.
    #[inline(always)]
    fn rows_of_runs(&self) -> impl Iterator<Item = (usize, usize)> {
        let Range { start, end } = self.rows;
        let (firsts, more) =
            if self.is_one_run() { (start..start + 1, end - 1 - start) } else { (start..end, 0) };
        firsts.map(move |first| (first, first + more))
    }
}
