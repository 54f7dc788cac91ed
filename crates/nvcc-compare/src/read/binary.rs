//! Gets kernels out of a cubin, or of a file that holds cubins, with NVIDIA's own tools.

use std::collections::BTreeSet;
use std::env::consts::EXE_SUFFIX;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use super::build::{Build, Compiled};
use super::cubin::{self, Cubin, Entry};
use super::sass::{self, Code};
use super::{Selection, files, hint};
use crate::text::list;

pub struct Disassembler<'a> {
    nvdisasm: PathBuf,
    selection: &'a Selection,
    /// The toolchains' folders of programs, newest first.
    folders: OnceLock<Vec<PathBuf>>,
}

impl<'a> Disassembler<'a> {
    pub fn new(selection: &'a Selection) -> Result<Self> {
        Ok(Self {
            nvdisasm: cuda_toolchains::find_nvdisasm()?,
            selection,
            folders: OnceLock::new(),
        })
    }

    /// The kernels of every cubin in a file, for `archs` or, if that is empty, for all.
    pub fn read_file(&self, path: &Path, label: &str, archs: &[u32]) -> Result<Build> {
        let is_cubin = cubin::is_cubin(&files::read_start(path)?);
        let cubins = if is_cubin { vec![files::read_limited(path)?] } else { self.extract(path)? };
        let found =
            cubins.iter().map(|bytes| Ok(Cubin::parse(bytes)?.arch)).collect::<Result<Vec<_>>>()?;
        let archs = if is_cubin { &[] } else { archs };
        if let Some(arch) = archs.iter().find(|arch| !found.contains(arch)) {
            let found = BTreeSet::from_iter(found).into_iter().map(|arch| format!("sm_{arch}"));
            bail!("it has no code for sm_{arch}, only {}", list(found));
        }
        let wanted = cubins
            .par_iter()
            .zip(found)
            .filter(|(_, arch)| archs.is_empty() || archs.contains(arch));
        let mut build = Build::default();
        for mut part in
            wanted.map(|(bytes, _)| self.read_cubin(bytes, label)).collect::<Result<Vec<_>>>()?
        {
            // Each object that instantiates a template kernel has its own copy.
            part.kernels.retain(|new| !build.kernels.iter().any(|old| is_copy(old, new)));
            build.absorb(part);
        }
        Ok(build)
    }

    pub fn read_cubin(&self, bytes: &[u8], file: &str) -> Result<Build> {
        let Cubin { arch, entries, hints } = Cubin::parse(bytes)?;
        let (selected, skipped): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| self.selection.includes(&entry.name.short));
        let skipped = skipped.into_iter().map(|entry| entry.name.short).collect();
        if selected.is_empty() {
            return Ok(Build { skipped, ..Build::default() });
        }
        let listings = sass::condense(&self.disassemble(bytes, &selected)?, arch)?;
        let with_code = |entry: Entry| {
            let listing = |(_, symbol): &(usize, String)| {
                listings.get(symbol).with_context(|| format!("nvdisasm printed no {symbol}"))
            };
            let functions: Vec<_> = entry.functions.iter().map(listing).collect::<Result<_>>()?;
            let lines: Vec<_> = functions.into_iter().flatten().cloned().collect();
            Ok(Compiled {
                file: file.into(),
                arch,
                hint: hint::find(&hints, &entry.name.short).cloned(),
                launch: None,
                code: Code::try_from(lines).with_context(|| entry.name.short.clone())?,
                entry,
            })
        };
        let kernels = selected.into_iter().map(with_code).collect::<Result<_>>()?;
        Ok(Build { kernels, skipped, ..Build::default() })
    }

    fn disassemble(&self, cubin: &[u8], entries: &[Entry]) -> Result<String> {
        let file = tempfile::Builder::new().suffix(".cubin").tempfile()?.into_temp_path();
        fs::write(&file, cubin)?;
        let functions = entries.iter().flat_map(|entry| &entry.functions);
        let mut indices: Vec<_> = functions.map(|(index, _)| index.to_string()).collect();
        indices.sort();
        indices.dedup();
        self.run("nvdisasm", |command| {
            command.args(["--print-code", "--print-instruction-encoding", "--cuda-function-index"]);
            command.arg(indices.join(",")).arg(&file);
        })
    }

    fn extract(&self, path: &Path) -> Result<Vec<Vec<u8>>> {
        let (folder, path) = (tempfile::tempdir()?, std::path::absolute(path)?);
        self.run("cuobjdump", |command| {
            command.args(["--extract-elf", "all"]).arg(&path).current_dir(&folder);
        })?;
        let entries = fs::read_dir(&folder)?.map(|entry| Ok(entry?.path()));
        let mut cubins: Vec<_> = entries.collect::<Result<_>>()?;
        cubins.sort();
        ensure!(
            !cubins.is_empty(),
            "it holds no machine code for a GPU; build it with -arch=sm_NN"
        );
        cubins.iter().map(|cubin| files::read_limited(cubin)).collect()
    }

    /// Runs the first copy of a tool that succeeds: the newest may have dropped an architecture.
    fn run(&self, tool: &str, arguments: impl Fn(&mut Command)) -> Result<String> {
        let name = format!("{tool}{EXE_SUFFIX}");
        let others = std::iter::once_with(|| self.folders()).flatten().map(|dir| dir.join(&name));
        let copies = std::iter::once(self.nvdisasm.with_file_name(&name)).chain(others);
        let mut first_complaint = None;
        for copy in copies.chain([name.as_str().into()]) {
            let mut command = Command::new(copy);
            arguments(&mut command);
            let Ok(output) = command.output() else { continue };
            if output.status.success() {
                return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
            }
            first_complaint.get_or_insert(String::from_utf8_lossy(&output.stderr).into_owned());
        }
        match first_complaint {
            Some(complaint) => bail!("{tool} failed: {}", complaint.trim()),
            None => bail!(
                "{tool} not found: put it on PATH (it comes with the CUDA toolkit, and as \
                 conda-forge's cuda-{tool})"
            ),
        }
    }

    fn folders(&self) -> &[PathBuf] {
        self.folders.get_or_init(|| {
            let toolchains = cuda_toolchains::find_all().into_iter().rev();
            toolchains.filter_map(|toolchain| Some(toolchain.path().parent()?.into())).collect()
        })
    }
}

fn is_copy(old: &Compiled, new: &Compiled) -> bool {
    (old.arch, &old.entry.symbol) == (new.arch, &new.entry.symbol) && old.code.is_same(&new.code)
}
