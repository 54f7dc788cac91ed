//! Dropout's mask.

use candle_core::{Result, Storage, Tensor};

use super::{kernel, threads};
use crate::cuda::driver::{Stream, arguments};
use crate::problem::layers::Mask;

arguments! {
    Arguments { seed: u64, scale: f64, len: u32, threshold: u32 }
}

pub(crate) fn mask(like: &Tensor, p: &Mask, draws: &Tensor, mask: &mut Storage) -> Result<()> {
    let (stream, Mask { seed, threshold, scale }) = (Stream::of(like, None)?, *p);
    let (borrows, len) = (stream.borrows(), like.elem_count());
    let p = Arguments { seed, scale, len: len as u32, threshold };
    let arguments = (p, borrows.read_tensor(draws)?, borrows.write(mask)?);
    // SAFETY: `draws` holds one u32, and `mask` has `len` elements.
    unsafe { stream.launch(kernel!(layer_dropout::dropout_mask, like), threads(len), arguments) }
}
