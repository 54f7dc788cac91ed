use candle_logsumexp_bound::training::Accuracy;
use candle_nn::ModuleT;

use super::*;

#[test]
fn the_default_run_learns_certifies_and_survives_the_attack() -> Result<()> {
    let ((settings, data), folder) = (digits(""), TempDir::new()?);
    let saved = train_in(&folder, &settings, &data)?;
    // The first epoch has almost no radius, and the fiftieth all of it.
    let [first, fiftieth, last] = [0, 49, 149].map(|epoch| saved.history[epoch].loss);
    assert!(last < fiftieth / 2.0 && fiftieth < first, "{first}, {fiftieth}, {last}");

    let report = Evaluator::new(&saved, &data.held_out, &Device::Cpu)?.report(0.1)?;
    let Accuracy { clean, attacked, certified, broken, .. } = report.counts;
    assert!(report.percent(certified) >= 78.0 && broken == 0, "{report}");
    assert!(certified <= attacked && attacked < clean, "{report}");
    assert!(report.curve.is_sorted_by(|a, b| a.1 >= b.1));
    assert_eq!([report.curve[0], report.curve[4]], [(0.0, clean), (0.1, certified)]);

    charts::draw(&Folder::open(folder.path().into(), false)?, &saved.history, &report)?;
    let mut files: Vec<_> = fs::read_dir(&folder)?.map(|file| file.unwrap().file_name()).collect();
    files.sort();
    assert_eq!(files, ["accuracy.svg", "checkpoint.safetensors", "training.svg"]);
    Ok(())
}

#[test]
fn a_short_run_is_evaluated_with_the_statistics_of_its_last_weights() -> Result<()> {
    let (settings, data) = digits("--layers 16 --epochs 4 --shift 0 --epsilon 0");
    let saved = train_in(&TempDir::new()?, &settings, &data)?;
    let (pixels, _) = data.train.batches(data.train.len(), &Device::Cpu)?.remove(0);
    let features = saved.model(&Device::Cpu)?.body().forward_t(&pixels, false)?;
    let means = values(&features.mean(0)?);
    assert!(means.iter().all(|mean| mean.abs() < 0.02), "{means:?}");
    Ok(())
}

#[test]
fn a_resumed_run_ends_bit_for_bit_as_an_unbroken_one() -> Result<()> {
    let flags =
        format!("--layers {EVERY_LAYER} --epochs 3 --batch 16 --crop 1 --flip 0.5 --warm-up 0.4");
    let ((settings, mut data), [whole, broken]) =
        (digits(&flags), [TempDir::new()?, TempDir::new()?]);
    data.train.split_off(100);
    let mut killed = trainer(&settings, &data, &Device::Cpu)?;
    let first = killed.run_epoch(|| ())?;
    assert_eq!(first.epsilon, 0.0, "the warm-up lasts longer than an epoch");
    killed.checkpoint()?.write(&broken.path().join("checkpoint.safetensors"))?;

    let resumed = train_in(&broken, &settings, &data)?;
    assert!((resumed.history[0].seconds - first.seconds).abs() < 1e-12, "it began again");
    assert_same_tensors(&train_in(&whole, &settings, &data)?, &resumed);
    Ok(())
}

#[test]
fn colour_images_train_and_their_predictions_are_exported() -> Result<()> {
    let folder = TempDir::new()?;
    // The class is the brightest channel.
    let record = |n: usize| {
        let pixel =
            move |at: usize| (if at / 1024 == n % 3 { 150 } else { 0 } + (at * n) % 90) as u8;
        [n as u8 % 3].into_iter().chain((0..3072).map(pixel))
    };
    for name in (1..=5).map(|n| format!("data_batch_{n}.bin")).chain(["test_batch.bin".into()]) {
        fs::write(folder.path().join(name), (0..6).flat_map(record).collect::<Vec<_>>())?;
    }
    let mut cli = cli("--layers avg8,8 --epsilon 8/255 --flip 0.5 --epochs 40 --export --out x")?;
    (cli.data, cli.out) = (Some(folder.path().into()), Some(folder.path().into()));
    run(&cli)?;
    let saved =
        candle_core::safetensors::load(folder.path().join(folder::PREDICTIONS), &Device::Cpu)?;
    assert_eq!(
        (saved["pixels"].dims(), saved["logits"].dims()),
        (&[6, 3, 32, 32][..], &[6, 3][..])
    );
    assert_eq!(values(&saved["certified"]), [1.0; 6]);
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn on_a_gpu_a_captured_run_resumes_exactly_and_an_epoch_reads_back_once() -> Result<()> {
    use cuda_emulator_control::{Emulator, Kind};

    let gpu = Emulator::find().map(|emulator| emulator.add_device(Default::default()));
    let device = Device::new_cuda(gpu.as_ref().map_or(0, |gpu| gpu.ordinal()))?;
    let (settings, mut data) =
        digits("--layers conv2k4s4,norm,relu,8 --epochs 3 --batch 8 --shift 0.5");
    data.train.split_off(24);
    let mut captured = trainer(&settings, &data, &device)?;
    let on_cpu = trainer(&settings, &data, &Device::Cpu)?.run_epoch(|| ())?;
    let difference = captured.run_epoch(|| ())?.loss - on_cpu.loss;
    assert!(captured.is_captured() && difference.abs() < 1e-2, "{difference}");

    let mut resumed = Trainer::new(settings, &data.train, &device, false)?;
    resumed.restore(&captured.checkpoint()?)?;
    resumed.run_epoch(|| ())?;
    gpu.as_ref().map(|gpu| gpu.take_calls());
    captured.run_epoch(|| ())?;
    let calls = gpu.as_ref().map(|gpu| gpu.take_calls());
    assert_same_tensors(&captured.checkpoint()?, &resumed.checkpoint()?);

    let Some(calls) = calls else {
        eprintln!("skipped in part: the copies are counted in the emulator's trace");
        return Ok(());
    };
    let count = |kind| calls.iter().filter(|call| call.kind == kind && !call.captured).count();
    assert_eq!([Kind::HostToDevice, Kind::GraphLaunch, Kind::DeviceToHost].map(count), [2, 3, 1]);
    Ok(())
}
