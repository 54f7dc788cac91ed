//! Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak (1998), from the UCI
//! Machine Learning Repository, as the smartcore crate ships it.

use super::Images;

pub const CREDIT: &str = "UCI handwritten digits (Alpaydin and Kaynak, 1998)";

/// The training images, and every fifth one to hold out.
pub fn load() -> [Images; 2] {
    let digits = smartcore::dataset::digits::load_dataset();
    let empty = Images { shape: [1, 8, 8], white: 16, pixels: Vec::new(), labels: Vec::new() };
    let mut sets = [empty.clone(), empty];
    for (number, (pixels, &label)) in digits.data.chunks(64).zip(&digits.target).enumerate() {
        let set = &mut sets[usize::from(number % 5 == 4)];
        set.pixels.extend(pixels.iter().map(|&pixel| pixel as u8));
        set.labels.push(label as u8);
    }
    sets
}
