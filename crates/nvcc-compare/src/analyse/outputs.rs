//! Compares what the builds of a program print.

use std::collections::BTreeSet;

use crate::read::build::Build;
use crate::read::run::Runs;
use crate::text::list;

const QUOTED_CHARACTERS: usize = 80;

/// A sentence for each build whose output differs from its reference's, or one that none does.
pub fn compare_outputs(builds: &[Build], runs: &[Runs]) -> Vec<String> {
    let outputs: Vec<_> = runs.iter().map(steady_lines).collect();
    let Some(first) = outputs.iter().position(Option::is_some) else { return Vec::new() };
    let (mut sentences, mut varying) = (Vec::new(), BTreeSet::new());
    for (index, build) in builds.iter().enumerate() {
        let reference =
            build.reference.filter(|&reference| outputs[reference].is_some()).unwrap_or(first);
        let Some((own, theirs)) = outputs[index].as_ref().zip(outputs[reference].as_ref()) else {
            continue;
        };
        varying.extend((1..).zip(own).filter(|(_, line)| line.is_none()).map(|(number, _)| number));
        let line = |lines: &[Option<&[u8]>], at: usize| {
            lines.get(at).map_or(Some("nothing".into()), |line| line.map(quote))
        };
        let differs = |&at: &usize| {
            own.get(at) != theirs.get(at) && line(own, at).is_some() && line(theirs, at).is_some()
        };
        if let Some(at) = (0..own.len().max(theirs.len())).find(differs) {
            let [here, there] = [own, theirs].map(|lines| line(lines, at).unwrap_or_default());
            let (name, other) = (&build.name, &builds[reference].name);
            sentences.push(format!(
                "The outputs differ: on line {}, {name} prints {here} and {other} prints {there}.",
                at + 1
            ));
        }
    }
    let printed: Vec<_> = outputs.iter().flatten().collect();
    if printed.iter().all(|lines| lines.is_empty()) {
        return vec![
            "The program prints nothing, so the builds' results were not compared.".into(),
        ];
    }
    if sentences.is_empty() && printed.len() > 1 {
        sentences.push(format!(
            "The builds print the same{} output.",
            if varying.is_empty() { "" } else { " steady" }
        ));
    }
    if !varying.is_empty() {
        let shown = varying
            .iter()
            .take(5)
            .map(usize::to_string)
            .chain((varying.len() > 5).then(|| "more".into()));
        sentences.push(format!(
            "Lines that vary between runs of one build were not compared: {}.",
            list(shown)
        ));
    }
    sentences
}

/// Each line of the output, or `None` for one that is not the same in every run, such as a time.
fn steady_lines(runs: &Runs) -> Option<Vec<Option<&[u8]>>> {
    let mut outputs = runs.runs.iter().map(|run| run.output.split_inclusive(|&byte| byte == b'\n'));
    let mut lines: Vec<_> = outputs.next()?.map(Some).collect();
    for mut output in outputs {
        for line in &mut lines {
            let other = output.next();
            *line = line.filter(|&line| Some(line) == other);
        }
        lines.extend(output.map(|_| None));
    }
    Some(lines)
}

fn quote(line: &[u8]) -> String {
    let text: String =
        String::from_utf8_lossy(line).trim_end().chars().take(QUOTED_CHARACTERS).collect();
    format!("{text:?}")
}
