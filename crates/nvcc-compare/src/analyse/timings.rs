//! Turns the launches that `--run` recorded into a time for each kernel, size and build.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::launches::{Launch, line_up};
use super::matching::{display_name, match_kernels};
use crate::read::Selection;
use crate::read::build::{Block, Build};
use crate::read::name::Name;
use crate::read::run::{Gpu, Runs};

#[derive(Debug, Deserialize, Serialize)]
pub struct Timings {
    pub gpu: Gpu,
    /// What the programs were given.
    pub arguments: Vec<String>,
    /// One kernel's sizes follow each other, the longest first.
    pub kernels: Vec<Timed>,
}

/// One kernel at one size.
#[derive(Debug, Deserialize, Serialize)]
pub struct Timed {
    pub name: String,
    /// The grid and the block.
    pub launch: String,
    /// For each toolchain that launched it.
    pub results: Vec<Time>,
}

/// Of one launch, in seconds.
#[derive(Debug, Deserialize, Serialize)]
pub struct Time {
    pub toolchain: String,
    pub symbol: String,
    /// In a run, on average.
    pub launches: f64,
    pub median: f64,
    pub p10: f64,
    pub p90: f64,
    /// Each run's own median.
    pub run_medians: Vec<f64>,
    /// Each run's sum over these launches.
    pub run_totals: Vec<f64>,
}

/// A time, and the range that repeating the measurement may put it in.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    pub fn exact(value: f64) -> Self {
        Self { value, low: value, high: value }
    }

    /// The median of runs, with its 95% confidence interval from their order. For fewer than eight
    /// runs that is their whole range.
    pub fn from_runs(runs: &[f64]) -> Self {
        let sorted = sorted(runs.iter().copied());
        let count = sorted.len() as f64;
        let trimmed = (count / 2.0 - count.sqrt()).max(0.0) as usize;
        let at = |index: usize| sorted.get(index).copied().unwrap_or(f64::NAN);
        Self {
            value: percentile(&sorted, 0.5),
            low: at(trimmed),
            high: at(sorted.len().wrapping_sub(trimmed + 1)),
        }
    }

    pub fn is_within_noise_of(&self, other: &Self) -> bool {
        self.low <= other.high && other.low <= self.high
    }
}

impl Time {
    pub fn estimate(&self) -> Estimate {
        Estimate { value: self.median, ..Estimate::from_runs(&self.run_medians) }
    }
}

impl Timed {
    pub fn under(&self, toolchain: &str) -> Option<&Time> {
        self.results.iter().find(|time| time.toolchain == toolchain)
    }

    pub fn title(&self) -> String {
        format!("{} {}", self.name, self.launch)
    }
}

/// Each time with the number of its run.
type Samples = Vec<(usize, f64)>;

/// `runs` has an entry for each build. Also returns the names that `selection` left out.
pub fn summarise(
    builds: &[Build],
    runs: &[Runs],
    selection: &Selection,
) -> (Vec<Timed>, Vec<String>) {
    let mut kernels: Vec<Vec<_>> = runs.iter().map(by_kernel).collect();
    let left_out = |own: &mut Vec<(Name, _, _)>| -> Vec<_> {
        own.extract_if(.., |(name, ..)| !selection.includes(&name.short))
            .map(|(name, ..)| name.short)
            .collect()
    };
    let skipped = kernels.iter_mut().flat_map(left_out).collect();
    let (names, symbols, mut launches): (Vec<Vec<_>>, Vec<Vec<_>>, Vec<Vec<_>>) = kernels
        .into_iter()
        .map(|own| own.into_iter().collect::<(Vec<_>, Vec<_>, Vec<_>)>())
        .collect();
    let rows = match_kernels(&names.iter().map(|own| own.iter().collect()).collect::<Vec<_>>());
    let first_name = |row: &Vec<Option<usize>>| {
        row.iter().zip(&names).find_map(|(index, own)| own.get((*index)?))
    };
    let firsts: Vec<_> = rows.iter().filter_map(first_name).collect();

    let mut timed = Vec::new();
    for (row, name) in rows.iter().zip(&firsts) {
        let take = |(index, own): (&Option<usize>, &mut Vec<_>)| {
            index.map(|index| std::mem::take(&mut own[index]))
        };
        let own = row.iter().zip(&mut launches).map(take).map(Option::unwrap_or_default);
        for group in line_up(own.collect()) {
            let result = |(column, samples): (usize, &Vec<Samples>)| {
                let symbol = symbols[column][row[column].filter(|_| !samples.is_empty())?];
                Some(time(&builds[column].name, symbol, &samples.concat(), runs[column].runs.len()))
            };
            let results = group.launches.iter().enumerate().filter_map(result).collect();
            timed.push(Timed {
                name: display_name(name, &firsts).into(),
                launch: group.size,
                results,
            });
        }
    }
    timed.sort_by(|a, b| a.name.cmp(&b.name));
    (timed, skipped)
}

fn by_kernel(runs: &Runs) -> Vec<(Name, &str, Vec<Launch<Samples>>)> {
    // For each symbol and size, each run's times in order.
    let mut all: BTreeMap<&str, BTreeMap<_, Vec<Vec<f64>>>> = BTreeMap::new();
    for (number, run) in runs.runs.iter().enumerate() {
        for launch in &run.launches {
            let sizes = all.entry(&launch.symbol).or_default();
            let times = sizes
                .entry((launch.grid, launch.block))
                .or_insert_with(|| vec![Vec::new(); runs.runs.len()]);
            times[number].push(launch.seconds);
        }
    }
    let launches = |((grid, block), times): (([u32; 3], Block), Vec<Vec<f64>>)| {
        let of_run = |(run, times): (usize, &Vec<f64>)| {
            times.iter().map(|&time| (run, time)).collect::<Vec<_>>()
        };
        let nth = |index: usize| {
            times.iter().enumerate().map(|(run, times)| (run, times[index])).collect()
        };
        // A run's nth launch is every run's nth, unless their number varies.
        let repeats: Vec<Samples> = match times.iter().all(|run| run.len() == times[0].len()) {
            true => (0..times[0].len()).map(nth).collect(),
            false => vec![times.iter().enumerate().flat_map(of_run).collect()],
        };
        let size = size(grid, block);
        repeats.into_iter().map(move |item| Launch {
            size: size.clone(),
            time: median(item.iter().map(|&(_, time)| time)),
            item,
        })
    };
    let kernel = |(symbol, sizes): (_, BTreeMap<_, _>)| {
        (Name::demangle(symbol), symbol, sizes.into_iter().flat_map(launches).collect())
    };
    all.into_iter().map(kernel).collect()
}

/// As a launch is written in the source.
fn size(grid: [u32; 3], Block { shape, dynamic_shared }: Block) -> String {
    let sides = |sides: [u32; 3]| match sides {
        [x, 1, 1] => x.to_string(),
        [x, y, 1] => format!("{x}×{y}"),
        [x, y, z] => format!("{x}×{y}×{z}"),
    };
    let shared = if dynamic_shared > 0 { format!(", {dynamic_shared}") } else { String::new() };
    format!("<<<{}, {}{shared}>>>", sides(grid), sides(shape))
}

fn time(toolchain: &str, symbol: &str, samples: &[(usize, f64)], runs: usize) -> Time {
    let all = sorted(samples.iter().map(|&(_, time)| time));
    let of_run =
        |run: usize| samples.iter().filter(move |&&(own, _)| own == run).map(|&(_, time)| time);
    Time {
        toolchain: toolchain.into(),
        symbol: symbol.into(),
        launches: all.len() as f64 / runs as f64,
        median: percentile(&all, 0.5),
        p10: percentile(&all, 0.1),
        p90: percentile(&all, 0.9),
        run_medians: (0..runs)
            .map(|run| median(of_run(run)))
            .filter(|median| !median.is_nan())
            .collect(),
        run_totals: (0..runs).map(|run| of_run(run).sum()).collect(),
    }
}

/// Tells each kernel the block of its longest launch, for the model.
pub fn adopt_launches(build: &mut Build, runs: &Runs) {
    let Some(run) = runs.runs.first() else { return };
    for kernel in &mut build.kernels {
        let own = run.launches.iter().filter(|launch| *launch.symbol == kernel.entry.symbol);
        kernel.launch =
            own.max_by(|a, b| a.seconds.total_cmp(&b.seconds)).map(|launch| launch.block);
    }
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    percentile(&sorted(values), 0.5)
}

/// Interpolates between neighbours. NaN for no values.
fn percentile(sorted: &[f64], share: f64) -> f64 {
    let place = share * sorted.len().saturating_sub(1) as f64;
    let at = |place: f64| sorted.get(place as usize).copied().unwrap_or(f64::NAN);
    at(place) + (at(place.ceil()) - at(place)) * place.fract()
}
