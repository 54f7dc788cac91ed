//! Reads kernels' signatures from PTX, for the check that precedes each launch.

/// Each kernel's name, and the size of each of its parameters.
pub fn of(ptx: &str) -> Option<Vec<(&str, Vec<usize>)>> {
    let entries = ptx.split(".visible .entry ").skip(1).map(|entry| {
        let (name, parameters) = entry.split_once(')')?.0.split_once('(')?;
        let parameters = parameters.split(',').filter(|parameter| !parameter.trim().is_empty());
        Some((name.trim(), parameters.map(parameter_size).collect::<Option<_>>()?))
    });
    entries.collect()
}

/// From `.param .u64 .ptr .align 1 name` or `.param .align 8 .b8 name[136]`.
fn parameter_size(declaration: &str) -> Option<usize> {
    let bits = declaration.split_whitespace().find_map(|word| {
        word.strip_prefix('.')?.strip_prefix(['b', 'u', 's', 'f'])?.parse::<usize>().ok()
    })?;
    let count = match declaration.trim().strip_suffix(']') {
        Some(array) => array.rsplit('[').next()?.parse().ok()?,
        None => 1,
    };
    Some(bits / 8 * count)
}
