//! Prints the report and writes the files that were asked for.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::cli::Cli;
use crate::read::files::{self, FOLDER_REPORT};
use crate::render;
use crate::report::Report;

type Render = fn(&Report) -> Result<String>;

fn destinations(cli: &Cli) -> impl Iterator<Item = (&'static str, &Path, Render)> {
    let all: [(_, _, Render); 4] = [
        ("--json", &cli.json, |report| Ok(serde_json::to_string_pretty(report)? + "\n")),
        ("--html", &cli.html, |report| Ok(render::html(report))),
        ("--markdown", &cli.markdown, |report| Ok(render::markdown(report))),
        ("--svg", &cli.svg, |report| {
            render::svg(report).context("there are no cycles or times to draw")
        }),
    ];
    all.into_iter().filter_map(|(flag, path, render)| Some((flag, path.as_deref()?, render)))
}

/// Refuses, before any compiling, a destination that is unusable or would destroy another file.
pub fn check_destinations(cli: &Cli) -> Result<()> {
    let in_folders = cli.files.iter().map(|folder| folder.join(FOLDER_REPORT));
    let named = cli
        .files
        .iter()
        .chain(&cli.measured)
        .cloned()
        .chain(cli.arguments.iter().map(PathBuf::from));
    let mut taken: Vec<_> =
        named.chain(in_folders).filter_map(|path| path.canonicalize().ok()).collect();
    if let Some(folder) = &cli.build_into {
        let is_free =
            fs::read_dir(folder).map_or(!folder.exists(), |mut entries| entries.next().is_none());
        let is_ours = folder.join(FOLDER_REPORT).is_file()
            && !taken
                .iter()
                .any(|input| folder.canonicalize().is_ok_and(|folder| input.starts_with(folder)));
        ensure!(
            is_free || is_ours,
            "--build-into {} holds other files; name a new folder",
            folder.display()
        );
        taken.extend(resolve(&folder.join(FOLDER_REPORT)));
    }
    for (flag, path, _) in destinations(cli).filter(|&(_, path, _)| !is_stdout(path)) {
        let shown = path.display();
        let real =
            resolve(path).with_context(|| format!("{flag} {shown}: cannot open its folder"))?;
        ensure!(!real.is_dir(), "{flag} {shown} is a folder; expected a file");
        // A hard link is the same file under another name.
        let is_same = |other: &PathBuf| {
            *other == real
                || real.is_file() && same_file::is_same_file(other, &real).unwrap_or(false)
        };
        ensure!(!taken.iter().any(is_same), "{flag} {shown} is also an input or another output");
        // As in `--json a.cubin b.cubin`, where the name for the output was forgotten.
        ensure!(
            !files::is_users_own(&real),
            "{flag} {shown} would overwrite code or measurements; {flag} takes the file to write"
        );
        taken.push(real);
    }
    Ok(())
}

/// The path with its links resolved, whether or not the file exists yet.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|_| {
        let path = std::path::absolute(path)?;
        let folder = path.parent().unwrap_or(&path).canonicalize()?;
        Ok(folder.join(path.file_name().unwrap_or_default()))
    })
}

fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

pub fn write(report: &Report, cli: &Cli) -> Result<()> {
    if cli.build_into.is_none() && !destinations(cli).any(|(_, path, _)| is_stdout(path)) {
        print(&render::terminal(report, cli.verbose)).context("cannot print the report")?;
    }
    for (flag, path, render) in destinations(cli) {
        let save =
            |text: String| Ok(if is_stdout(path) { print(&text) } else { fs::write(path, text) }?);
        render(report).and_then(save).with_context(|| format!("{flag} {}", path.display()))?;
    }
    Ok(())
}

fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        // A reader such as `head` has seen enough; the files and the exit status still matter.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        printed => printed,
    }
}
