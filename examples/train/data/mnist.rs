//! The MNIST family's four files, under the names that each member is published with.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::idx::{self, Array};
use super::{Images, MOST_CHANNELS};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    TrainImages,
    TrainLabels,
    TestImages,
    TestLabels,
}

const PARTS: [(&str, Part); 6] = [
    ("train-images", Part::TrainImages),
    ("train-labels", Part::TrainLabels),
    ("t10k-images", Part::TestImages),
    ("t10k-labels", Part::TestLabels),
    ("test-images", Part::TestImages),
    ("test-labels", Part::TestLabels),
];

type Files = BTreeMap<Part, PathBuf>;

/// From `emnist-letters-train-images-idx3-ubyte.gz`, the set `emnist-letters` and its part.
fn identify(name: &str) -> Option<(&str, Part)> {
    let name = name.strip_suffix(".gz").unwrap_or(name);
    let (stem, format) = name.rsplit_once("idx")?;
    // Some unpackers write `.idx` for `-idx`.
    let stem = stem.strip_suffix(['-', '.'])?;
    let is_known = ["1-ubyte", "2-int", "3-ubyte", "4-ubyte"].contains(&format);
    let (set, part) =
        PARTS.iter().find_map(|(end, part)| Some((stem.strip_suffix(end)?, *part)))?;
    // macOS keeps a file's attributes beside it, under a name that starts with a dot.
    (is_known && !name.starts_with('.')).then(|| (set.trim_end_matches(['-', '_']), part))
}

/// `path` is a folder, or a folder joined with the name of one of the sets in it.
fn find(path: &Path) -> Result<Files> {
    let (folder, wanted) = match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if !path.exists() => {
            (Path::new(".").join(parent), name.to_str())
        }
        _ => (path.into(), None),
    };
    ensure!(folder.is_dir(), "--data is {}, expected a folder", path.display());
    let listing =
        fs::read_dir(&folder).and_then(|files| files.map(|file| Ok(file?.path())).collect());
    let mut files: Vec<PathBuf> = listing.with_context(|| format!("--data {}", path.display()))?;
    // Of a file and its packed copy, the unpacked one comes first.
    files.sort();
    let mut sets: BTreeMap<&str, Files> = BTreeMap::new();
    for file in files.iter().filter(|file| file.is_file()) {
        if let Some((set, part)) = file.file_name().and_then(|name| identify(name.to_str()?)) {
            sets.entry(set).or_default().entry(part).or_insert_with(|| file.clone());
        }
    }
    let names: Vec<_> = sets.keys().copied().collect();
    let name = match (wanted, &names[..]) {
        (Some(name), _) if names.contains(&name) => name,
        (Some(_), []) => bail!("--data is {}, expected a folder", path.display()),
        (None, []) => return Ok(Files::new()),
        (None, [name] | [name @ "", ..]) => name,
        (_, [.., last]) => bail!(
            "--data is {}, expected one of the sets {names:?}, as in --data {}",
            path.display(),
            folder.join(last).components().collect::<PathBuf>().display()
        ),
    };
    Ok(sets.remove(name).unwrap_or_default())
}

pub fn is_at(path: &Path) -> bool {
    find(path).is_ok_and(|files| !files.is_empty())
}

/// The training images and the test images.
pub fn load(path: &Path) -> Result<[Images; 2]> {
    let files = find(path)?;
    let file = |part: Part, name: &str| {
        files.get(&part).with_context(|| {
            format!(
                "{} has neither {name} nor {name}.gz, with or without a set's name in front, and \
                 no CIFAR-10 files",
                path.display()
            )
        })
    };
    let train = read(
        file(Part::TrainImages, "train-images-idx3-ubyte")?,
        file(Part::TrainLabels, "train-labels-idx1-ubyte")?,
    )?;
    let test = read(
        file(Part::TestImages, "t10k-images-idx3-ubyte")?,
        file(Part::TestLabels, "t10k-labels-idx1-ubyte")?,
    )?;
    ensure!(
        train.shape == test.shape,
        "the test images are {:?}, expected {:?} like the training images",
        test.shape,
        train.shape
    );
    Ok([train, test])
}

fn read(images_file: &Path, labels_file: &Path) -> Result<Images> {
    let context = |path: &Path| format!("cannot read {}", path.display());
    let labels = idx::read(labels_file, &idx::LABELS).and_then(classes);
    let labels = labels.with_context(|| context(labels_file))?;
    let images = idx::read(images_file, &idx::IMAGES).and_then(planes);
    let ([count, shape @ ..], pixels) = images.with_context(|| context(images_file))?;
    ensure!(
        count == labels.len(),
        "{} has {count} images, but {} has {} labels",
        images_file.display(),
        labels_file.display(),
        labels.len()
    );
    Ok(Images { shape, white: u8::MAX, pixels, labels })
}

/// A byte for each image, or QMNIST's row of integers, of which the first is the class.
fn classes(Array { sizes, bytes }: Array) -> Result<Vec<u8>> {
    if sizes.len() == 1 {
        return Ok(bytes);
    }
    let class = |(number, row): (usize, &[u8])| {
        let class = i32::from_be_bytes([row[0], row[1], row[2], row[3]]);
        class
            .try_into()
            .ok()
            .with_context(|| format!("label {number} is {class}, expected 0 to 255"))
    };
    bytes.chunks(bytes.len() / sizes[0]).enumerate().map(class).collect()
}

/// Puts the channels first. A file does not say which axis they are, so their number must tell.
fn planes(Array { sizes, bytes }: Array) -> Result<([usize; 4], Vec<u8>)> {
    let is_channels = |size: usize| size <= MOST_CHANNELS;
    match sizes[..] {
        [count, height, width] => Ok(([count, 1, height, width], bytes)),
        [count, channels, height, width] if is_channels(channels) && !is_channels(width) => {
            Ok(([count, channels, height, width], bytes))
        }
        [count, height, width, channels] if is_channels(channels) && !is_channels(height) => {
            let images = bytes.chunks(height * width * channels);
            let planes = images.flat_map(|image| (0..channels).map(move |first| &image[first..]));
            let pixels = planes.flat_map(|plane| plane.iter().step_by(channels));
            Ok(([count, channels, height, width], pixels.copied().collect()))
        }
        _ => bail!(
            "its sizes are {sizes:?}, expected [N, H, W, C] or [N, C, H, W] with at most \
             {MOST_CHANNELS} channels and larger sides"
        ),
    }
}
