use std::fs;
use std::io::Write;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::GzEncoder;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

use super::*;

const IMAGES: &str = "train-images-idx3-ubyte";

fn idx_file(sizes: &[u32], bytes: &[u8]) -> Vec<u8> {
    let header = [0x800 + sizes.len() as u32].into_iter().chain(sizes.iter().copied());
    header.flat_map(u32::to_be_bytes).chain(bytes.iter().copied()).collect()
}

fn images() -> Vec<u8> {
    idx_file(&[3, 1, 2], &[0, 255, 51, 102, 7, 9])
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// A good set, but for the training images, which have this name and these contents.
fn load_with(name: &str, contents: &[u8], validation: usize) -> Result<Dataset> {
    let folder = TempDir::new()?;
    fs::write(folder.path().join(name), contents)?;
    fs::write(folder.path().join("train-labels-idx1-ubyte"), idx_file(&[3], &[1, 0, 2]))?;
    fs::write(folder.path().join("t10k-images-idx3-ubyte"), idx_file(&[1, 1, 2], &[5, 6]))?;
    fs::write(folder.path().join("t10k-labels-idx1-ubyte"), idx_file(&[1], &[3]))?;
    Dataset::load(Some(folder.path()), validation)
}

#[test]
fn files_load_packed_or_not_under_each_usual_name() -> Result<()> {
    let packed = [gzip(&images()), [gzip(&images()[..9]), gzip(&images()[9..])].concat()];
    for name in [IMAGES, "train-images-idx3-ubyte.gz", "train-images.idx3-ubyte"] {
        for contents in packed.iter().chain([&images()]) {
            let data = load_with(name, contents, 0)?;
            assert_eq!((data.train.len(), data.held_out.len(), data.classes), (3, 1, 4));
            let (pixels, labels) = data.train.batches(1, &Device::Cpu)?.remove(0);
            assert_eq!(pixels.flatten_all()?.to_vec1::<f32>()?, [0.0, 1.0]);
            assert_eq!(labels.to_vec1::<u32>()?, [1]);
        }
    }
    let validated = load_with(IMAGES, &images(), 1)?;
    assert_eq!((validated.train.len(), validated.held_out.pixels), (2, vec![7, 9]));
    Ok(())
}

#[test]
fn a_bad_file_is_named_with_its_fault() {
    let packed = gzip(&images());
    let mut corrupt = packed.clone();
    corrupt[packed.len() - 6] ^= 1;
    for (contents, expected) in [
        (vec![], "truncated within its header"),
        (images()[..20].to_vec(), "4 bytes follow a header that claims 6"),
        (packed[..packed.len() - 3].to_vec(), "its gzip stream ends early"),
        (corrupt, "checksum"),
        ([images(), vec![0]].concat(), "longer than the 6 bytes"),
        (idx_file(&[3], &[1, 0, 2]), "magic number is 0x00000801, expected 0x00000803"),
        (idx_file(&[2, 1, 2], &[0; 4]), "has 2 images, but"),
        (idx_file(&[60_000, 2800, 28], &[0; 9]), "or 4704000000 bytes"),
        (gzip(&idx_file(&[u32::MAX; 3], &[])), "its header claims"),
        (idx_file(&[3, 0, 2], &[]), "or 0 bytes"),
        (idx_file(&[u32::MAX; 4], &[]), "its header claims"),
        (idx_file(&[3, 2, 1, 2], &[0; 12]), "expected [N, H, W, C] or [N, C, H, W]"),
    ] {
        let message = format!("{:#}", load_with(IMAGES, &contents, 0).err().unwrap());
        assert!(message.contains(IMAGES) && message.contains(expected), "{message}");
    }
    for (result, expected) in [
        (load_with("other", &[], 0), "has neither train-images-idx3-ubyte nor"),
        (load_with(IMAGES, &idx_file(&[3, 2, 1], &[0; 6]), 0), "are [1, 1, 2], expected [1, 2, 1]"),
        (load_with(IMAGES, &images(), 3), "--validation is 3, expected under the 3"),
    ] {
        assert!(result.err().unwrap().to_string().contains(expected), "{expected}");
    }
}

fn refusal(path: &Path) -> String {
    format!("{:#}", Dataset::load(Some(path), 0).err().unwrap())
}

/// Writes the same images and labels as the training set and the test set.
fn write_set(folder: &Path, prefix: &str, [images, labels]: [(&str, &[u8]); 2]) -> Result<()> {
    for set in ["train", "test"] {
        fs::write(folder.join(format!("{prefix}{set}-images-{}", images.0)), images.1)?;
        fs::write(folder.join(format!("{prefix}{set}-labels-{}", labels.0)), labels.1)?;
    }
    Ok(())
}

#[test]
fn emnists_sets_are_found_alone_or_picked_by_name() -> Result<()> {
    let (folder, images) = (TempDir::new()?, gzip(&images()));
    let write = |prefix, labels: &[u8]| {
        let labels = gzip(&idx_file(&[3], labels));
        write_set(folder.path(), prefix, [("idx3-ubyte.gz", &images), ("idx1-ubyte.gz", &labels)])
    };
    write("emnist-letters-", &[1, 26, 2])?;
    write("._emnist-letters-", &[0, 0, 0])?;
    assert_eq!(Dataset::load(Some(folder.path()), 0)?.classes, 27);

    write("emnist-digits-", &[0, 9, 2])?;
    assert_eq!(Dataset::load(Some(&folder.path().join("emnist-digits")), 0)?.classes, 10);
    for path in [folder.path(), &folder.path().join("emnist-byclass")] {
        assert!(refusal(path).contains(r#"one of the sets ["emnist-digits", "emnist-letters"]"#));
    }
    Ok(())
}

#[test]
fn qmnists_class_is_the_first_integer_of_each_row() -> Result<()> {
    let folder = TempDir::new()?;
    let write = |rows: [i32; 6]| {
        let labels: Vec<_> =
            [0xc02, 3, 2].iter().chain(&rows).flat_map(|n| n.to_be_bytes()).collect();
        write_set(folder.path(), "qmnist-", [("idx3-ubyte", &images()), ("idx2-int", &labels)])
    };
    write([7, 4000, 0, -1, 3, 70_000])?;
    assert_eq!(Dataset::load(Some(folder.path()), 0)?.train.labels, [7, 0, 3]);
    write([7, 0, 256, 0, 3, 0])?;
    assert!(refusal(folder.path()).contains("label 1 is 256, expected 0 to 255"));
    Ok(())
}

#[test]
fn channels_may_come_first_or_last() -> Result<()> {
    let planes: Vec<u8> = (0..2 * 3 * 30).map(|at| at as u8).collect();
    let interleaved: Vec<_> =
        (0..180).map(|at| planes[at / 90 * 90 + at % 3 * 30 + at % 90 / 3]).collect();
    for images in [idx_file(&[2, 3, 5, 6], &planes), idx_file(&[2, 5, 6, 3], &interleaved)] {
        let (folder, labels) = (TempDir::new()?, idx_file(&[2], &[0, 1]));
        write_set(folder.path(), "", [("idx4-ubyte", &images), ("idx1-ubyte", &labels)])?;
        let train = Dataset::load(Some(folder.path()), 0)?.train;
        assert_eq!((train.shape, &train.pixels), ([3, 5, 6], &planes));
        let means: Vec<_> =
            train.summary(2).moments().iter().map(|(mean, _)| (510.0 * mean).round()).collect();
        assert_eq!(means, [119.0, 179.0, 239.0]);
    }
    Ok(())
}

#[test]
fn cifars_binary_files_load_from_their_folder_or_the_one_above() -> Result<()> {
    let above = TempDir::new()?;
    let folder = above.path().join("cifar-10-batches-bin");
    fs::create_dir(&folder)?;
    let record = |label: u8| [vec![label], vec![10; 1024], vec![20; 1024], vec![30; 1024]].concat();
    for number in 1..=5 {
        fs::write(folder.join(format!("data_batch_{number}.bin")), record(number).repeat(2))?;
    }
    assert!(refusal(&folder).contains("test_batch.bin"));
    for (contents, expected) in
        [(record(10), "has the label 10"), (vec![0; 3072], "it has 3072 bytes")]
    {
        fs::write(folder.join("test_batch.bin"), contents)?;
        assert!(refusal(&folder).contains(expected), "{expected}");
    }
    fs::write(folder.join("test_batch.bin"), record(9))?;
    for path in [above.path(), &folder] {
        let data = Dataset::load(Some(path), 0)?;
        assert_eq!((data.train.labels, data.classes), (vec![1, 1, 2, 2, 3, 3, 4, 4, 5, 5], 10));
        assert_eq!(
            (data.held_out.shape, &data.held_out.pixels[..]),
            ([3, 32, 32], &record(9)[1..])
        );
    }

    let pickled = TempDir::new()?;
    fs::write(pickled.path().join("data_batch_1"), [0x80, 2])?;
    assert!(refusal(pickled.path()).contains("expected its binary version"));
    let labels = idx_file(&[3], &[1, 0, 2]);
    write_set(pickled.path(), "", [("idx3-ubyte", &images()), ("idx1-ubyte", &labels)])?;
    assert_eq!(Dataset::load(Some(pickled.path()), 0)?.classes, 3, "IDX files come first");
    Ok(())
}

/// Damages good files at random. What the parser accepts must be as long as it says.
fn fuzz(goes_on: impl Fn(u64) -> bool) {
    let (seeds, mut accepted) = ([images(), gzip(&images())], 0);
    let cases = (0..).take_while(|&case| goes_on(case)).inspect(|&case| {
        let mut rng = StdRng::seed_from_u64(case);
        let mut bytes = seeds[usize::from(rng.random_bool(0.3))].clone();
        for _ in 0..rng.random_range(1..4) {
            let at = rng.random_range(0..=bytes.len());
            let end = rng.random_range(at..=bytes.len().min(at + 2));
            let byte = [0, 1, 2, 3, 0x7f, 0xff, rng.random()][rng.random_range(0..7)];
            bytes.splice(at..end, vec![byte; rng.random_range(0..3)]);
        }
        if rng.random_bool(0.02) {
            bytes = gzip(&bytes);
        }
        if let Ok(idx::Array { sizes, bytes: pixels }) = idx::parse(&bytes[..], &idx::IMAGES) {
            assert_eq!(sizes.iter().product::<usize>(), pixels.len(), "case {case}");
            accepted += 1;
        }
    });
    let cases = cases.count();
    println!("{cases} cases, {accepted} accepted");
    assert!(0 < accepted && accepted < cases);
}

#[test]
fn damaged_files_never_panic() {
    fuzz(|case| case < 3000);
}

#[test]
#[ignore = "takes three minutes"]
fn damaged_files_never_panic_in_a_long_run() {
    let start = Instant::now();
    fuzz(|_| start.elapsed() < Duration::from_secs(180));
}
