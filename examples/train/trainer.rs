//! The training loop. An epoch uploads its plan, replays one captured step, and reads back once.

use std::collections::{BTreeMap, HashMap};
use std::f64::consts::PI;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor, Var};
use candle_logsumexp_bound::training::{Adam, AdamConfig, CapturedStep};
use candle_logsumexp_bound::{Interval, nn};
use candle_nn::{Optimizer, VarMap};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use crate::augment::Augmentation;
use crate::checkpoint::{Checkpoint, Epoch};
use crate::data::Images;
use crate::model::Model;
use crate::settings::Settings;

/// After the warm-up, the radius rises over this share of the steps.
const RADIUS_RAMP: f64 = 0.3;
/// The loss's exponent `q` rises over this share of the steps, to this value.
const EXPONENT_RAMP: f64 = 0.8;
const EXPONENT: f64 = 0.9;
/// Running statistics lag behind the weights, so a run ends with these steps at a rate of 0.
const SETTLING_STEPS: usize = 40;

/// What a step reads and updates, all on the device.
struct State {
    classifier: nn::Classifier,
    adam: Adam,
    /// `[N, C·H·W]` of u8.
    images: Tensor,
    views: Tensor,
    shape: [usize; 3],
    white: f64,
    /// The range of a pixel, as two tensors that broadcast.
    limits: [Tensor; 2],
}

impl State {
    /// `batch` is `[3, B]`: images, views and labels. `schedule` is the radius, the loss's exponent
    /// and the learning rate's decay. Returns the loss, and then each image's largest worst-case
    /// logit, which is 0 if it is certified at this step's radius.
    fn step(&self, [batch, schedule]: &[Tensor; 2]) -> candle_core::Result<Tensor> {
        let (images, views, labels) = (batch.get(0)?, batch.get(1)?, batch.get(2)?);
        let (radius, exponent, decay) = (schedule.get(0)?, schedule.get(1)?, schedule.get(2)?);
        let ([channels, height, width], [black, white]) = (self.shape, &self.limits);

        let sources = self.views.index_select(&views, 0)?;
        let pixels = self.images.index_select(&images, 0)?.gather(&sources, 1)?;
        let pixels =
            (pixels.to_dtype(DType::F32)? / self.white)?.reshape(((), channels, height, width))?;
        let lower = pixels.broadcast_sub(&radius)?.broadcast_maximum(black)?;
        let x = Interval::new(lower, pixels.broadcast_add(&radius)?.broadcast_minimum(white)?)?;

        let worst = self.classifier.worst_case_logits(&x, &labels, nn::Mode::Train)?;
        let loss = nn::generalised_cross_entropy(&worst, &exponent)?;
        self.adam.update(&loss.backward()?, Some(&decay))?;
        Tensor::cat(&[loss.detach().reshape(1)?, worst.detach().max(1)?], 0)
    }
}

pub struct Trainer {
    settings: Settings,
    state: Arc<State>,
    step: CapturedStep<'static, 2>,
    variables: BTreeMap<String, Var>,
    augmentation: Augmentation,
    labels: Vec<u8>,
    batch: usize,
    radius: nn::EpsilonSchedule,
    history: Vec<Epoch>,
}

impl Trainer {
    pub fn new(
        settings: Settings,
        images: &Images,
        device: &Device,
        capture: bool,
    ) -> Result<Self> {
        settings.check()?;
        let map = VarMap::new();
        let model = Model::build(&settings, &nn::seeded(&map, settings.seed, DType::F32, device))?;
        let variables: BTreeMap<_, _> =
            map.data().lock().expect("no other thread").clone().into_iter().collect();
        // Most terms have a tiny share, and so a tiny gradient, which a larger ε would drown.
        let config = AdamConfig::default().learning_rate(1.0).betas(0.9, 0.99).epsilon(1e-10);
        let mut adam = Adam::empty(config)?;
        for (name, variable) in &variables {
            adam.add_group(vec![variable.clone()], model.rate(name))?;
        }

        let augmentation = Augmentation::new(&settings);
        let state = Arc::new(State {
            classifier: model.classifier,
            adam,
            images: images.bytes(device)?,
            views: augmentation.views(images.shape, device)?,
            shape: images.shape,
            white: images.white.into(),
            limits: [Tensor::new(0f32, device)?, Tensor::new(1f32, device)?],
        });
        let shared = state.clone();
        let body = move |arguments: &[Tensor; 2]| shared.step(arguments);
        let step = match capture {
            true => CapturedStep::new(device, body)?,
            false => CapturedStep::uncaptured(device, body),
        };

        let batch = settings.recipe.batch.min(images.len());
        let steps = (settings.epochs * (images.len() / batch)) as f64;
        let target = settings.recipe.excess * settings.epsilon;
        let mut radius = nn::EpsilonSchedule::new(target, (RADIUS_RAMP * steps) as usize)?;
        if settings.recipe.warm_up > 0.0 {
            radius = radius.warm_up((settings.recipe.warm_up * steps) as usize).smooth();
        }
        let (labels, history) = (images.labels.clone(), Vec::new());
        Ok(Self { settings, state, step, variables, augmentation, labels, batch, radius, history })
    }

    pub fn history(&self) -> &[Epoch] {
        &self.history
    }

    pub fn is_captured(&self) -> bool {
        self.step.is_captured()
    }

    /// The few images that do not fill a batch sit out the epoch.
    pub fn steps_per_epoch(&self) -> usize {
        self.labels.len() / self.batch
    }

    pub fn total_steps(&self) -> usize {
        self.settings.epochs * self.steps_per_epoch()
    }

    /// Those of the finished epochs.
    pub fn steps_taken(&self) -> usize {
        self.history.len() * self.steps_per_epoch()
    }

    /// The arguments of the next epoch's steps, one row each.
    pub fn plan(&self) -> Result<[Tensor; 2]> {
        // Seeded by the epoch, so that a checkpoint needs no generator's state.
        let epoch = self.history.len() as u64 + 1;
        let mut rng = StdRng::seed_from_u64(self.settings.seed ^ epoch.rotate_right(24));
        let mut order: Vec<u32> = (0..self.labels.len() as u32).collect();
        order.shuffle(&mut rng);

        let (mut batches, mut schedules) = (Vec::new(), Vec::new());
        for (step, images) in (self.steps_taken()..).zip(order.chunks_exact(self.batch)) {
            batches.extend(images);
            batches.extend(
                (0..self.batch).map(|at| self.augmentation.choose(at, self.batch, &mut rng)),
            );
            batches.extend(images.iter().map(|&image| u32::from(self.labels[image as usize])));

            let progress = step as f64 / self.total_steps() as f64;
            let exponent = EXPONENT * (progress / EXPONENT_RAMP).clamp(1e-3, 1.0);
            let decay = (1.0 + (PI * progress).cos()) / 2.0;
            schedules.extend([self.radius.at(step), exponent, decay].map(|value| value as f32));
        }
        let (steps, device) = (self.steps_per_epoch(), self.state.images.device());
        Ok([
            Tensor::from_vec(batches, (steps, 3, self.batch), device)?,
            Tensor::from_vec(schedules, (steps, 3), device)?,
        ])
    }

    /// Takes step `number` of `plan`, and returns what [`State::step`] does.
    pub fn step(&mut self, [batches, schedules]: &[Tensor; 2], number: usize) -> Result<Tensor> {
        Ok(self.step.run([&batches.get(number)?, &schedules.get(number)?])?)
    }

    pub fn run_epoch(&mut self, after_step: impl Fn()) -> Result<Epoch> {
        let (start, steps, plan) = (Instant::now(), self.steps_per_epoch(), self.plan()?);
        let results = Tensor::zeros((steps, 1 + self.batch), DType::F32, plan[0].device())?;
        for number in 0..steps {
            results.slice_set(&self.step(&plan, number)?.unsqueeze(0)?, 0, number)?;
            after_step();
        }
        if self.history.len() + 1 == self.settings.epochs {
            self.settle(&plan)?;
        }
        let results = results.to_vec2::<f32>()?;
        let loss = results.iter().map(|step| f64::from(step[0])).sum::<f64>() / steps as f64;
        ensure!(loss.is_finite(), "the loss is {loss} in epoch {}", self.history.len() + 1);
        let certified = results.iter().flat_map(|step| &step[1..]).filter(|&&worst| worst <= 0.0);

        let epoch = Epoch {
            loss,
            certified: certified.count() as f64 / (steps * self.batch) as f64,
            epsilon: self.radius.at(self.steps_taken() + steps - 1),
            seconds: start.elapsed().as_secs_f64(),
        };
        self.history.push(epoch);
        Ok(epoch)
    }

    fn settle(&mut self, [batches, _]: &[Tensor; 2]) -> Result<()> {
        let last = [self.radius.at(self.total_steps() - 1), EXPONENT, 0.0];
        let schedule = Tensor::new(&last.map(|value| value as f32), batches.device())?;
        for number in (0..self.steps_per_epoch()).cycle().take(SETTLING_STEPS) {
            self.step.run([&batches.get(number)?, &schedule])?;
        }
        Ok(())
    }

    /// The model's variables and Adam's sums, under their names in a checkpoint.
    fn saved_variables(&self) -> Vec<(String, &Var)> {
        let mut saved = Vec::new();
        for (name, variable) in &self.variables {
            saved.push((name.clone(), variable));
            if let Some([sum, squares, _]) = self.state.adam.state(variable) {
                saved
                    .extend([(format!("adam.1.{name}"), sum), (format!("adam.2.{name}"), squares)]);
            }
        }
        saved
    }

    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let mut tensors = HashMap::new();
        for (name, variable) in self.saved_variables() {
            tensors.insert(name, variable.as_detached_tensor().copy()?);
        }
        Ok(Checkpoint { settings: self.settings.clone(), history: self.history.clone(), tensors })
    }

    pub fn restore(&mut self, saved: &Checkpoint) -> Result<()> {
        if let Some(difference) = saved.settings.difference_from(&self.settings) {
            bail!("it was trained with {difference}");
        }
        self.history.clone_from(&saved.history);
        for (name, variable) in self.saved_variables() {
            let tensor =
                saved.tensors.get(&name).with_context(|| format!("it has no tensor {name}"))?;
            let (found, expected) =
                ((tensor.dtype(), tensor.dims()), (variable.dtype(), variable.dims()));
            ensure!(found == expected, "its tensor {name} is {found:?}, expected {expected:?}");
            variable.set(&tensor.to_device(variable.device())?)?;
        }
        let taken = u32::try_from(self.steps_taken()).unwrap_or(u32::MAX);
        for [.., steps] in self.variables.values().filter_map(|v| self.state.adam.state(v)) {
            steps.set(&Tensor::new(taken, steps.device())?)?;
        }
        Ok(())
    }
}
