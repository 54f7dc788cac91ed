//! Imports go one way: through the layers in order, and never round in a circle.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

/// Each may import only those before it. Every other module is at the top, with `cli`.
const LAYERS: [&str; 5] = ["text", "read", "analyse", "report", "render"];

type Module = Vec<String>;

fn source_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// Each module, with a path that its code names outside its tests.
fn imports(folder: &Path, parent: &Module) -> Vec<(Module, Module)> {
    let path_pattern = Regex::new(r"\b(crate|super)::((?:\w+::)*)(\w+|\{[^}]*)").unwrap();
    let mut found = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let own = parent.iter().cloned().chain(Some(name.clone()).filter(|name| name != "mod"));
        let own: Module = own.collect();
        if path.is_dir() {
            found.extend(imports(&path, &own));
        } else if path.extension().is_some_and(|kind| kind == "rs") && name != "tests" {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            for named in path_pattern.captures_iter(code) {
                let start = &own[..if &named[1] == "super" { own.len() - 1 } else { 0 }];
                for last in named[3].trim_start_matches('{').split(',') {
                    let rest = format!("{}{}", &named[2], last.trim());
                    let target = start.iter().cloned().chain(rest.split("::").map(String::from));
                    found.push((own.clone(), target.collect()));
                }
            }
        }
    }
    found
}

#[test]
fn each_layer_imports_only_those_before_it() {
    let height = |module: &Module| {
        LAYERS.iter().position(|layer| *layer == module[0]).unwrap_or(LAYERS.len())
    };
    let all = imports(&source_folder(), &Vec::new());
    assert!(all.iter().any(|(from, to)| height(from) > height(to)));
    for (from, to) in &all {
        assert!(height(from) >= height(to), "{from:?} imports {to:?}");
    }
}

#[test]
fn no_modules_import_each_other() {
    // An import is an edge between the two sibling modules in which its ends lie.
    let edge = |(from, to): (Module, Module)| {
        let depth = from.iter().zip(&to).position(|(a, b)| a != b)?;
        Some((from[..=depth].join("::"), to[..=depth].join("::")))
    };
    let mut edges: BTreeSet<_> =
        imports(&source_folder(), &Vec::new()).into_iter().filter_map(edge).collect();
    assert!(!edges.is_empty());
    loop {
        let (importers, count) =
            (BTreeSet::from_iter(edges.iter().map(|(from, _)| from.clone())), edges.len());
        edges.retain(|(_, to)| importers.contains(to));
        if edges.len() == count {
            break;
        }
    }
    assert!(edges.is_empty(), "these lead into a cycle: {edges:#?}");
}
