use super::*;

/// Ten inputs, their labels, and the exact radius of each under [`linear_model`], which is
/// negative for the three that get a wrong label.
fn samples(device: &Device) -> Result<(Tensor, Tensor, Vec<f64>)> {
    let (model, inputs) = (linear_model(device), wave(&[10, 6], 5, DType::F32, device));
    let (logits, weights) = (values(&model.forward(&inputs)?), values(model.weight()));
    let (mut labels, mut radii) = (Vec::new(), Vec::new());
    for (sample, logits) in logits.chunks(3).enumerate() {
        let best = (0..3).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
        let label = (best + usize::from(sample % 4 == 0)) % 3;
        let distance = |k: usize| {
            (0..6).map(|i| (weights[6 * k + i] - weights[6 * label + i]).abs()).sum::<f64>()
        };
        let others = (0..3).filter(|&k| k != label);
        radii.push(others.map(|k| (logits[label] - logits[k]) / distance(k)).fold(INF, f64::min));
        labels.push(label as i32);
    }
    Ok((inputs, Tensor::new(labels, device)?, radii))
}

#[test]
fn counts_and_radii_are_those_of_the_exact_solution() -> Result<()> {
    for device in devices() {
        let model = nn::Classifier::new(nn::seq(), linear_model(&device))?;
        let (inputs, labels, exact) = samples(&device)?;
        let evaluation = Evaluation::default().batch(6).attack(Pgd::default().steps(10));

        let safe: Vec<_> = exact.iter().map(|&radius| radius > 0.15).collect();
        let count = safe.iter().filter(|&&safe| safe).count();
        assert!((1..7).contains(&count), "{exact:?}");
        assert_eq!(evaluation.certified(&model, &inputs, &labels, 0.15)?, safe);
        let found = evaluation.accuracy(&model, &inputs, &labels, 0.15)?;
        let counts = [found.samples, found.clean, found.attacked, found.certified, found.broken];
        assert_eq!(counts, [10, 7, count, count, 0]);

        for (found, exact) in
            evaluation.radii(&model, &inputs, &labels, 0.2)?.into_iter().zip(exact)
        {
            let exact = exact.clamp(0.0, 0.2);
            assert!(exact - 2e-5 <= found && found <= exact + 1e-6, "{found}, expected {exact}");
        }
    }
    Ok(())
}

/// Claims that its output is always the centre's.
struct Unsound;

impl Module for Unsound {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.clone())
    }
}

impl nn::IntervalModule for Unsound {
    fn forward_interval(&self, x: &Interval, _: nn::Mode) -> Result<Interval> {
        Interval::around(&((x.lower() + x.upper())? * 0.5)?, 0.0)
    }
}

#[test]
fn an_unsound_layer_shows_as_broken_certificates() -> Result<()> {
    let model = nn::Classifier::new(nn::seq().push(Unsound), linear_model(&Device::Cpu))?;
    let (inputs, labels, _) = samples(&Device::Cpu)?;
    let found = Evaluation::default().accuracy(&model, &inputs, &labels, 10.0)?;
    assert_eq!((found.certified, found.attacked, found.broken), (7, 0, 7));
    Ok(())
}

#[test]
fn a_nan_logit_is_never_right() -> Result<()> {
    for device in devices() {
        let bias = Tensor::new(&[9f32, f32::NAN, 0.], &device)?;
        let head = Linear::new(linear_model(&device).weight().clone(), Some(bias));
        let model = nn::Classifier::new(nn::seq(), head)?;
        let (inputs, labels) =
            (wave(&[2, 6], 5, DType::F32, &device), Tensor::new(&[0u8, 1], &device)?);
        let evaluation = Evaluation::default().attack(Pgd::default().steps(1));
        let found = evaluation.accuracy(&model, &inputs, &labels, 0.0)?;
        assert_eq!((found.samples, found.clean, found.attacked, found.certified), (2, 0, 0, 0));
    }
    Ok(())
}

#[test]
fn no_samples_count_as_none_and_bad_arguments_are_named() -> Result<()> {
    for device in devices() {
        let model = nn::Classifier::new(nn::seq(), linear_model(&device))?;
        let ((inputs, labels, _), plain) = (samples(&device)?, Evaluation::default());
        let none =
            plain.accuracy(&model, &inputs.narrow(0, 0, 0)?, &labels.narrow(0, 0, 0)?, 0.1)?;
        assert_eq!(none, Accuracy::default());
        for (evaluation, epsilon, expected) in [
            (plain, -0.1, "epsilon is -0.1"),
            (plain, f64::NAN, "epsilon is NaN"),
            (plain, 1e308, "epsilon is 1e308"),
            (plain.batch(0), 0.1, "batch is 0"),
            (plain.range(1.0, 0.0), 0.1, "the range is 1 to 0"),
            (plain.range(0.0, 1.0), 0.1, "sample 0 has a value outside the range"),
        ] {
            assert_refused(evaluation.accuracy(&model, &inputs, &labels, epsilon), expected);
        }
        assert_refused(plain.radii(&model, &inputs, &labels, INF), "limit is inf");
        let threes = Tensor::new(&[3u32; 10], &device)?;
        assert_refused(plain.certified(&model, &inputs, &threes, 0.1), "labels[0] is 3");
    }
    Ok(())
}
