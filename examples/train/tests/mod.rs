mod arguments;
mod checkpoints;
mod runs;

use std::fs;

use candle_core::Tensor;
use tempfile::TempDir;

use super::*;

/// Has a layer of every kind.
const EVERY_LAYER: &str = "conv4k3,bn,prelu,res(conv4k3,norm,relu),max2,3c3,avg2s1,conv1d_4k3s2,\
                           relu,drop0.1,linear12,relu,12";

fn cli(arguments: &str) -> Result<Cli, clap::Error> {
    Cli::try_parse_from(["train"].into_iter().chain(arguments.split_whitespace()))
}

fn digits(arguments: &str) -> (Settings, Dataset) {
    let data = Dataset::load(None, 0).unwrap();
    (cli(arguments).unwrap().settings(&data), data)
}

fn trainer(settings: &Settings, data: &Dataset, device: &Device) -> Result<Trainer> {
    Trainer::new(settings.clone(), &data.train, device, true)
}

fn train_in(folder: &TempDir, settings: &Settings, data: &Dataset) -> Result<Checkpoint> {
    train(
        trainer(settings, data, &Device::Cpu)?,
        settings,
        &Folder::open(folder.path().into(), false)?,
    )
}

fn values(tensor: &Tensor) -> Vec<f64> {
    let tensor = tensor.to_device(&Device::Cpu).unwrap().to_dtype(candle_core::DType::F64);
    tensor.unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
fn assert_same_tensors(first: &Checkpoint, second: &Checkpoint) {
    assert_eq!(first.tensors.len(), second.tensors.len());
    for (name, tensor) in &first.tensors {
        assert_eq!(values(tensor), values(&second.tensors[name]), "{name}");
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, expected: &str) {
    let message = format!("{:#}", result.err().expect(expected));
    assert!(message.contains(expected), "{message}");
}
