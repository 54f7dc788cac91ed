//! A convolution, as the dense op on its patches.

use candle_nn::Conv2dConfig;

use super::Case;

#[derive(Clone, Copy, Debug)]
pub struct Window {
    /// Height and width.
    pub kernel: [usize; 2],
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

impl Window {
    pub fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    /// The least height and width of an image that it fits.
    pub fn least_image(&self) -> [usize; 2] {
        self.spans().map(|span| span.saturating_sub(2 * self.padding).max(1))
    }

    pub fn output(&self, image: &[usize]) -> [usize; 2] {
        [0, 1].map(|axis| (image[axis] + 2 * self.padding - self.spans()[axis]) / self.stride + 1)
    }

    pub fn config(&self, groups: usize) -> Conv2dConfig {
        let Self { stride, padding, dilation, .. } = *self;
        Conv2dConfig { stride, padding, dilation, groups, ..Default::default() }
    }

    /// The dense case on the patches, and where in `x` each of their elements is; `None` is padding.
    pub fn unfold(&self, case: &Case) -> (Case, Vec<Option<usize>>) {
        let [batch, channels, height, width] = case.x_shape[..] else { panic!("x is not images") };
        let [rows, columns] = self.output(&[height, width]);
        let coordinate = |output: usize, tap: usize, side: usize| {
            let at = (output * self.stride + tap * self.dilation).checked_sub(self.padding);
            at.filter(|&at| at < side)
        };
        let source = |index: usize| {
            let (position, patch_row) = (index % (rows * columns), index / (rows * columns));
            let (tap, plane) = (patch_row % self.taps(), patch_row / self.taps());
            let row = coordinate(position / columns, tap / self.kernel[1], height)?;
            let column = coordinate(position % columns, tap % self.kernel[1], width)?;
            Some((plane * height + row) * width + column)
        };
        let x_shape = vec![batch, channels * self.taps(), rows, columns];
        let sources: Vec<_> = (0..x_shape.iter().product()).map(source).collect();
        let gather = |x: &[f64]| sources.iter().map(|at| at.map_or(0.0, |at| x[at])).collect();
        let (lower, upper) = (gather(&case.lower), gather(&case.upper));
        (Case { x_shape, window: None, lower, upper, ..case.clone() }, sources)
    }

    fn spans(&self) -> [usize; 2] {
        self.kernel.map(|taps| (taps - 1) * self.dilation + 1)
    }
}
