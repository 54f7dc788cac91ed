//! A project's own nvcc flags, from which the architectures are taken and the outputs dropped.

use anyhow::{Context, Result, ensure};
use cuda_toolchains::Arch;

use super::run::Gpu;
use crate::text::regex;

/// These name architectures, each with a value.
const TARGETS: [&str; 6] =
    ["gencode", "generate-code", "arch", "gpu-architecture", "code", "gpu-code"];
/// These say what to write and where, which the tool decides. The first list takes values.
const OUTPUTS: [&str; 6] = ["o", "output-file", "odir", "output-directory", "MF", "MT"];
const PHASES: [&str; 9] = ["c", "compile", "cubin", "fatbin", "ptx", "shared", "MD", "MMD", "MP"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Flags {
    /// For the compiler.
    pub arguments: Vec<String>,
    pub archs: Vec<Arch>,
}

/// Splits a set of flags as a shell would.
pub fn split(set: &str) -> Result<Vec<String>> {
    shlex::split(set).with_context(|| format!("the flags {set:?} have an unclosed quote"))
}

/// Splits an argument of `-X` that is plainly several, such as a build's whole list.
pub fn split_if_several(argument: &str) -> Result<Vec<String>> {
    let is_several = regex!(r"\s-|^-[^DI=\s][^=\s]*\s").is_match(argument);
    if is_several { split(argument) } else { Ok(vec![argument.into()]) }
}

impl Flags {
    pub fn parse(words: &[String]) -> Result<Self> {
        let (mut flags, mut real, mut virtual_only) = (Self::default(), Vec::new(), Vec::new());
        let mut words = words.iter();
        while let Some(word) = words.next() {
            let flag = word.strip_prefix('-').unwrap_or_default().trim_start_matches('-');
            let (name, attached) = flag.split_once('=').map_or((flag, None), |(n, v)| (n, Some(v)));
            let mut value = || {
                let value = attached.or_else(|| words.next().map(String::as_str));
                value.with_context(|| format!("the flag {word} needs a value"))
            };
            if TARGETS.contains(&name) {
                let (machine, ptx) = targets(value()?).with_context(|| word.clone())?;
                real.extend(machine);
                virtual_only.extend(ptx);
            } else if OUTPUTS.contains(&name) {
                value()?;
            } else if ["dc", "device-c"].contains(&name) {
                flags.arguments.push("-rdc=true".into());
            } else if regex!(r"^X[a-z]+$|-options$").is_match(name) && attached.is_none() {
                // What is passed on to another tool is not ours to read.
                flags.arguments.extend([word.clone(), value()?.into()]);
            } else if !PHASES.contains(&name) {
                flags.arguments.push(word.clone());
            }
        }
        for arch in if real.is_empty() { virtual_only } else { real } {
            if !flags.archs.contains(&arch) {
                flags.archs.push(arch);
            }
        }
        Ok(flags)
    }
}

/// The real architectures that a flag's value names, and the virtual ones.
fn targets(value: &str) -> Result<(Vec<Arch>, Vec<Arch>)> {
    if value == "native" {
        return Ok((vec![Gpu::open(0)?.arch()], Vec::new()));
    }
    let named = |kind: &str| -> Result<Vec<Arch>> {
        let all = regex!(r"\b(sm|compute|lto)_(\d+[af]?)\b").captures_iter(value);
        all.filter(|found| &found[1] == kind).map(|found| Ok(found[2].parse()?)).collect()
    };
    let (real, ptx) = (named("sm")?, named("compute")?);
    ensure!(
        !(real.is_empty() && ptx.is_empty()),
        "{value:?} names no architecture; list them, as in --arch sm_80,sm_90"
    );
    Ok((real, ptx))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn architectures_are_taken_and_outputs_dropped() {
        for (line, arguments, archs) in [
            ("-gencode 'arch=compute_86,code=[compute_86,sm_86]' -O3", "-O3", "sm_86"),
            (
                "--generate-code=arch=compute_80,code=sm_80 -gencode=arch=compute_90a,code=sm_90a",
                "",
                "sm_80 sm_90a",
            ),
            ("-arch compute_80 -code sm_86,sm_89", "", "sm_86 sm_89"),
            ("-arch=compute_75 -dc -o a.o -MD -MF a.d", "-rdc=true", "sm_75"),
            ("-c -Xcompiler -o -Xptxas=-v", "-Xcompiler -o -Xptxas=-v", ""),
        ] {
            let flags = Flags::parse(&split_if_several(line).unwrap()).unwrap();
            let found: Vec<_> = flags.archs.iter().map(Arch::to_string).collect();
            assert_eq!([flags.arguments.join(" "), found.join(" ")], [arguments, archs]);
        }
        assert_eq!(split_if_several("-DTEXT=a b").unwrap(), ["-DTEXT=a b"]);
        assert!(Flags::parse(&["-arch=all".into()]).is_err());
    }
}
