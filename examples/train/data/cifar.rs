//! CIFAR-10's binary files: for each image a label, then its red, green and blue planes.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use super::{Images, MOST_BYTES};

const SHAPE: [usize; 3] = [3, 32, 32];
const RECORD: usize = 1 + SHAPE[0] * SHAPE[1] * SHAPE[2];
const CLASSES: u8 = 10;
const TRAINING_FILES: usize = 5;

/// The training images and the test images, or `None` if `path` does not look like CIFAR-10.
pub fn load(path: &Path) -> Option<Result<[Images; 2]>> {
    // The published archives unpack into these folders.
    let folders =
        [path.into(), path.join("cifar-10-batches-bin"), path.join("cifar-10-batches-py")];
    let holding =
        |names: [&str; 2]| folders.iter().find(|f| names.iter().any(|n| f.join(n).exists()));
    let Some(folder) = holding(["data_batch_1.bin", "test_batch.bin"]) else {
        let pickled = holding(["data_batch_1", "test_batch"])?.display();
        return Some(Err(anyhow!(
            "{pickled} holds CIFAR-10's Python version, expected its binary version"
        )));
    };
    let train = read(folder, (1..=TRAINING_FILES).map(|number| format!("data_batch_{number}.bin")));
    Some(train.and_then(|train| Ok([train, read(folder, ["test_batch.bin".into()])?])))
}

fn read(folder: &Path, names: impl IntoIterator<Item = String>) -> Result<Images> {
    let mut images =
        Images { shape: SHAPE, white: u8::MAX, pixels: Vec::new(), labels: Vec::new() };
    for path in names.into_iter().map(|name| folder.join(name)) {
        append(&path, &mut images).with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(images)
}

fn append(path: &Path, images: &mut Images) -> Result<()> {
    let size = fs::metadata(path)?.len();
    ensure!(
        (1..=MOST_BYTES as u64).contains(&size) && size.is_multiple_of(RECORD as u64),
        "it has {size} bytes, expected whole images of {RECORD} bytes, up to {MOST_BYTES} in all"
    );
    for (number, record) in fs::read(path)?.chunks_exact(RECORD).enumerate() {
        let label = record[0];
        ensure!(
            label < CLASSES,
            "image {number} has the label {label}, expected one under {CLASSES}"
        );
        images.labels.push(label);
        images.pixels.extend(&record[1..]);
    }
    Ok(())
}
