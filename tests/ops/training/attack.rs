use super::*;

#[test]
fn it_finds_the_worst_corner_for_a_linear_model() -> Result<()> {
    for device in devices() {
        let weight = wave(&[2, 6], 1, DType::F32, &device);
        let (model, centres) =
            (Linear::new(weight.clone(), None), wave(&[2, 6], 3, DType::F32, &device));
        let x = Interval::around(&centres, 0.25)?;
        let towards_1 = ((weight.get(1)? - weight.get(0)?)?.sign()? * 0.25)?;
        let expected = (centres + Tensor::stack(&[&towards_1, &towards_1.neg()?], 0)?)?;
        for dtype in [DType::U8, DType::U32, DType::I32, DType::I64] {
            let labels =
                Tensor::new(&[0u8, 1], &Device::Cpu)?.to_dtype(dtype)?.to_device(&device)?;
            assert_near(
                "points",
                &Pgd::default().steps(8).attack(&model, &x, &labels)?,
                &expected,
                1e-6,
            );
        }
    }
    Ok(())
}

#[test]
fn it_returns_the_worst_point_met_and_not_the_last() -> Result<()> {
    // The margin is |x|. The steps go from 0.55 to 0.05, and then overshoot to −0.2.
    let model = |x: &Tensor| Tensor::cat(&[&x.abs()?, &x.zeros_like()?], 1);
    let (start, labels) =
        (Tensor::new(&[[0.55f32]], &Device::Cpu)?, Tensor::new(&[0u32], &Device::Cpu)?);
    let x = Interval::around(&start.zeros_like()?, 1.0)?;
    let worst = Pgd::default().steps(2).attack_from(&model, &x, &labels, &start)?;
    assert_near("point", &worst, &(start - 0.5)?, 1e-6);
    Ok(())
}

#[test]
fn the_seed_decides_the_start_on_every_device() -> Result<()> {
    let start = |seed, device: &Device| {
        let x = Interval::around(&wave(&[2, 6], 3, DType::F32, device), 0.5)?;
        let labels = Tensor::new(&[0u32, 2], device)?;
        // With no gradient to follow, the attack stays at its start.
        let model = |x: &Tensor| linear_model(device).forward(&x.detach());
        Pgd::default().seed(seed).attack(&model, &x, &labels)
    };
    let expected = start(1, &Device::Cpu)?;
    assert_ne!(values(&expected), values(&start(2, &Device::Cpu)?));
    for device in devices() {
        assert_near("start", &start(1, &device)?, &expected, 1e-6);
    }
    Ok(())
}

#[test]
fn bad_arguments_are_named() -> Result<()> {
    let (model, pgd) = (linear_model(&Device::Cpu), Pgd::default());
    let x = Interval::around(&wave(&[2, 6], 3, DType::F32, &Device::Cpu), 0.1)?;
    let labels = |labels: &[u32]| Tensor::new(labels, &Device::Cpu).unwrap();
    assert_refused(pgd.attack(&model, &x, &labels(&[0])), "labels are U32 [1]");
    assert_refused(pgd.attack(&model, &x, &labels(&[0, 3])), "labels[1] is 3");
    assert_refused(pgd.attack(&|x: &Tensor| x.sum(1), &x, &labels(&[0, 1])), "output is [2]");
    assert_refused(
        pgd.attack_from(&model, &x, &labels(&[0, 1]), model.weight()),
        "start is F32 [3, 6]",
    );
    let half_open = Interval::new(x.lower().clone(), (x.upper() + INF)?)?;
    assert_refused(pgd.attack(&model, &half_open, &labels(&[0, 1])), "infinite width at [0, 0]");
    Ok(())
}
