//! Units, which Nsight Compute scales value by value and has spelt differently over the years.

const COUNTED: [&str; 15] = [
    "%",
    "inst",
    "warp",
    "thread",
    "block",
    "register",
    "sector",
    "sectors",
    "sample",
    "request",
    "cluster",
    "branches",
    "wavefront",
    "pass",
    "SM",
];
const PREFIXES: [(&str, f64); 14] = [
    ("", 1.0),
    ("n", 1e-9),
    ("u", 1e-6),
    ("µ", 1e-6),
    ("μ", 1e-6),
    ("m", 1e-3),
    ("k", 1e3),
    ("K", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("Ki", 1024.0),
    ("Mi", 1048576.0),
    ("Gi", 1073741824.0),
];

/// A unit with no `/` in it, as its base and its size in that base.
fn simple(unit: &str) -> Option<(&'static str, f64)> {
    PREFIXES.iter().find_map(|&(prefix, scale)| {
        let base = match unit.strip_prefix(prefix)? {
            "second" | "seconds" | "sec" | "s" => "second",
            "byte" | "bytes" | "B" => "byte",
            "cycle" | "cycles" => "cycle",
            "hz" | "Hz" => "cycle/second",
            other => COUNTED.into_iter().find(|&counted| counted == other)?,
        };
        Some((base, scale))
    })
}

pub fn is_unit(word: &str) -> bool {
    word.split('/').all(|part| simple(part).is_some())
}

/// The unit without its prefixes, and what to multiply a value by. An unknown unit stays as it is.
pub fn normalise(unit: &str) -> (String, f64) {
    let part = |part| simple(part).unwrap_or((part, 1.0));
    match unit.split_once('/').map(|(above, below)| (part(above), part(below))) {
        Some(((above, up), (below, down))) => (format!("{above}/{below}"), up / down),
        None => (part(unit).0.into(), part(unit).1),
    }
}
