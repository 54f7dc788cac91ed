//! Reads what `tracer.c` wrote.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use crate::read::build::Block;

#[derive(Clone, Debug)]
pub struct Launch {
    pub symbol: Arc<str>,
    pub device: u32,
    pub grid: [u32; 3],
    pub block: Block,
    pub seconds: f64,
}

/// The launches of all the processes that wrote to `folder`.
pub fn read(folder: &Path) -> Result<Vec<Launch>> {
    let mut files =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.sort();
    let mut launches = Vec::new();
    for file in files {
        launches.extend(parse(BufReader::new(File::open(file)?))?);
    }
    ensure!(!launches.is_empty(), "it launched no kernel");
    Ok(launches)
}

fn parse(trace: impl BufRead) -> Result<Vec<Launch>> {
    let (mut launches, mut is_whole) = (Vec::new(), false);
    let mut symbols = std::collections::HashSet::<Arc<str>>::new();
    for line in trace.lines() {
        let line = line?;
        match line.split('\t').collect::<Vec<_>>()[..] {
            ["launch", device, grid, block, dynamic_shared, nanoseconds, symbol] => {
                let symbol = symbols.get(symbol).cloned().unwrap_or_else(|| symbol.into());
                symbols.insert(symbol.clone());
                let nanoseconds: u64 = nanoseconds.parse()?;
                ensure!(
                    nanoseconds > 0,
                    "it ended before {symbol} did; synchronise before leaving main"
                );
                let block =
                    Block { shape: triple(block)?, dynamic_shared: dynamic_shared.parse()? };
                ensure!(
                    (1..=1024).contains(&block.threads()),
                    "the trace has a block of {:?}",
                    block.shape
                );
                let (device, grid) = (device.parse()?, triple(grid)?);
                launches.push(Launch {
                    symbol,
                    device,
                    grid,
                    block,
                    seconds: nanoseconds as f64 * 1e-9,
                });
            }
            ["failed", call, code] => {
                bail!("{call} failed with CUDA error {code}{}", meaning(code))
            }
            ["error", reason] => bail!("it could not be timed: {reason}"),
            ["end"] => is_whole = true,
            _ => bail!("its trace has the damaged line {line:?}"),
        }
    }
    ensure!(is_whole, "it ended without running its exit handlers, so its launches were lost");
    Ok(launches)
}

fn triple(text: &str) -> Result<[u32; 3]> {
    let sides = text.split(',').map(str::parse).collect::<Result<Vec<u32>, _>>()?;
    sides.try_into().ok().with_context(|| format!("the trace has the size {text:?}"))
}

/// The errors that a change of compiler or flags is likely to cause.
fn meaning(code: &str) -> &'static str {
    match code {
        "1" => " (invalid argument)",
        "2" => " (out of memory)",
        "9" => " (invalid launch configuration)",
        "35" => " (the driver is older than the toolkit)",
        "209" => " (no code for this GPU)",
        "222" => " (PTX newer than the driver)",
        "700" => " (illegal address)",
        "701" => " (too many registers for the block)",
        "710" => " (failed assertion)",
        "716" => " (misaligned address)",
        _ => "",
    }
}
