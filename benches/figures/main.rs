//! `cargo bench --bench figures` makes the tables and charts of `docs/gpu-performance.md` from
//! `docs/gpu-results.json`. `cargo test --bench figures` fails if they are out of date.

#[path = "../common/chart.rs"]
mod chart;
#[path = "../gpu/results.rs"]
mod results;
mod tables;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use results::{Peer, Results};

const RESULTS: &str = "docs/gpu-results.json";
const PAGE: &str = "docs/gpu-performance.md";
const IMAGES: &str = "docs/img";
/// A table stands between `<!-- table: NAME -->` and this.
const END: &str = "<!-- end -->";

fn fill_in(page: &str, results: &Results) -> Result<String> {
    let mut page = page.to_owned();
    for (name, table) in tables::all(results)? {
        let start = format!("<!-- table: {name} -->");
        let parts = page.split_once(&start).and_then(|(before, rest)| {
            rest.split_once(END).map(|(_, after)| format!("{before}{start}\n{table}{END}{after}"))
        });
        page = parts.with_context(|| format!("{PAGE} lacks {start} or its {END}"))?;
    }
    Ok(page)
}

/// Returns the files' names.
fn draw(results: &Results, folder: &Path) -> Result<[&'static str; 2]> {
    let names = ["gpu-floor.svg", "gpu-peers.svg"];
    let shapes = tables::of_set(results, "shapes");
    let labels: Vec<&str> = shapes.iter().map(|shape| &*shape.case).collect();
    let floors = |pass| shapes.iter().map(|of| results.card.multiple_of_floor(of, pass)).collect();
    let panels =
        [("forward, times the floor", floors(0)), ("backward, times the floor", floors(1))];
    chart::draw(&folder.join(names[0]), &labels, labels.len(), &panels)?;

    let peers: Vec<&Peer> = results.peers.iter().filter(|peer| peer.case == "medium").collect();
    let labels: Vec<&str> = peers.iter().map(|peer| &*peer.name).collect();
    let column = |value: fn(&Peer) -> f64| peers.iter().copied().map(value).collect();
    let panels = [
        ("forward, ms", column(|peer| peer.milliseconds[0])),
        ("with backward, ms", column(|peer| peer.milliseconds[1])),
        ("peak memory with backward, MB", column(|peer| peer.peak_bytes[1] as f64 / 1e6)),
    ];
    chart::draw(&folder.join(names[1]), &labels, 1, &panels)?;
    Ok(names)
}

fn main() -> Result<()> {
    let read = |path: &Path| fs::read_to_string(path).with_context(|| path.display().to_string());
    let results: Results = serde_json::from_str(&read(RESULTS.as_ref())?).context(RESULTS)?;
    let (found, known) = (results.version, results::VERSION);
    ensure!(found == known, "{RESULTS} has version {found}, expected {known}");
    let page = read(PAGE.as_ref())?;
    let filled = fill_in(&page, &results)?;
    if std::env::args().any(|argument| argument == "--bench") {
        draw(&results, IMAGES.as_ref())?;
        return Ok(fs::write(PAGE, filled)?);
    }

    let remedy = "is out of date: run `cargo bench --profile dev --bench figures`";
    ensure!(filled.lines().eq(page.lines()), "{PAGE} {remedy}");
    let folder = tempfile::tempdir()?;
    for name in draw(&results, folder.path())? {
        let (drawn, kept) =
            (read(&folder.path().join(name))?, read(&Path::new(IMAGES).join(name))?);
        ensure!(drawn.lines().eq(kept.lines()), "{IMAGES}/{name} {remedy}");
    }
    Ok(())
}
