use candle_nn::ModuleT;

use super::*;

/// Written by release 0.1.0, with `--layers 3c3s2,12 --epochs 40 --epsilon 0.05`. Never replace it.
const VERSION_1: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/digits-v1.safetensors");
/// Written with [`EVERY_LAYER`] and `--epochs 30 --epsilon 0.01 --batch 64`. Never replace it.
const VERSION_2: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/digits-v2.safetensors");

/// `logits` are the first held-out image's, and `counts` the clean and the certified images.
fn assert_same_outputs(path: &str, logits: [f64; 10], counts: [usize; 2]) -> Result<()> {
    let (saved, data) = (Checkpoint::read(path.as_ref())?, Dataset::load(None, 0)?);
    let (pixels, _) = data.held_out.batches(1, &Device::Cpu)?.remove(0);
    let found = values(&saved.model(&Device::Cpu)?.forward_t(&pixels, false)?);
    assert!(found.iter().zip(logits).all(|(a, b)| (a - b).abs() < 1e-3), "{found:?}");

    let report =
        Evaluator::new(&saved, &data.held_out, &Device::Cpu)?.report(saved.settings.epsilon)?;
    assert_eq!([report.counts.clean, report.counts.certified], counts);
    let mut resumed = trainer(&saved.settings, &data, &Device::Cpu)?;
    resumed.restore(&saved)?;
    assert_same_tensors(&saved, &resumed.checkpoint()?);
    Ok(())
}

#[test]
fn a_version_1_checkpoint_gives_the_same_outputs() -> Result<()> {
    let logits =
        [-7.2399, 0.7082, -6.7177, -8.7426, 6.7297, -11.3321, 3.8642, -1.0135, -3.8522, -14.6055];
    assert_same_outputs(VERSION_1, logits, [313, 264])
}

#[test]
fn a_version_2_checkpoint_gives_the_same_outputs() -> Result<()> {
    let logits =
        [-2.1553, -8.4767, 5.0384, -17.4137, 31.1373, -7.5577, 20.5207, 1.6925, -8.8853, -9.6328];
    assert_same_outputs(VERSION_2, logits, [250, 230])
}

#[test]
fn a_version_1_run_resumes_in_its_own_folder() -> Result<()> {
    let (settings, data) = digits("--layers 3c3s2,12 --epochs 40 --epsilon 0.05");
    assert_eq!(settings.fingerprint(), 0x9de1_1fa6);
    let (mut saved, folder) = (Checkpoint::read(VERSION_1.as_ref())?, TempDir::new()?);
    let (last, path) = (saved.history.pop().unwrap(), folder.path().join("checkpoint.safetensors"));
    saved.write(&path)?;
    let again = train_in(&folder, &settings, &data)?.history[39];
    assert!((again.loss - last.loss).abs() < 0.01, "{again}, expected {last}");
    assert!(String::from_utf8_lossy(&fs::read(path)?).contains(r#""version":"1""#));
    Ok(())
}

#[test]
fn another_runs_file_is_never_overwritten() -> Result<()> {
    let ((settings, data), folder) = (digits("--layers 3c3s2,12 --epsilon 0.05"), TempDir::new()?);
    let (path, fixture) = (folder.path().join("checkpoint.safetensors"), fs::read(VERSION_1)?);
    let at = fixture.windows(13).position(|bytes| bytes == br#""version":"1""#).unwrap();
    let newer = [&fixture[..at + 11], b"3", &fixture[at + 12..]].concat();
    for (contents, expected) in [
        (&fixture[..], "trained with --epochs 40, not 150"),
        (&fixture[..fixture.len() - 1], "not a whole safetensors file"),
        (&newer, "its version is \"3\""),
    ] {
        fs::write(&path, contents)?;
        assert_refused(train_in(&folder, &settings, &data), expected);
        assert_eq!(fs::read(&path)?, contents);
    }
    let flipped = digits("--layers 3c3s2,12 --epochs 40 --epsilon 0.05 --flip 0.5").0;
    fs::write(&path, fixture)?;
    assert_refused(train_in(&folder, &flipped, &data), "trained with --flip 0, not 0.5");
    Ok(())
}

#[test]
fn values_that_no_run_writes_are_refused() -> Result<()> {
    fn fill(saved: &mut Checkpoint, name: &str, value: f64) {
        let tensor = saved.tensors.get_mut(name).unwrap();
        *tensor = tensor.affine(0.0, value).unwrap();
    }
    type Damage = fn(&mut Checkpoint);
    let cases: [(Damage, _); 7] = [
        (|saved| fill(saved, "1.weight", f64::NAN), "its tensor 1.weight holds NaN"),
        (|saved| fill(saved, "head.bias", f64::INFINITY), "its tensor head.bias holds inf"),
        (|saved| fill(saved, "adam.2.0.bias", -1.0), "its tensor adam.2.0.bias holds -1"),
        (|saved| saved.settings.epsilon = 1e308, "--epsilon is 1e308, expected 0 to 1"),
        (|saved| saved.settings.shift = -1.0, "--shift is -1"),
        (|saved| saved.settings.epochs = 3, "its history has 40 epochs"),
        (|saved| saved.history[1].loss = 1e308, "epoch 2 of its history"),
    ];
    let file = tempfile::NamedTempFile::new()?;
    for (damage, expected) in cases {
        let mut saved = Checkpoint::read(VERSION_1.as_ref())?;
        damage(&mut saved);
        saved.write(file.path())?;
        assert_refused(Checkpoint::read(file.path()), expected);
    }
    Ok(())
}
