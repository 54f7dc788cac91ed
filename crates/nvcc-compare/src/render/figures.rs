//! One kernel's figures under each toolchain.

use std::collections::BTreeMap;

use super::chart::{Bar, Chart, Group};
use super::table::{NONE, Table};
use crate::analyse::figures::{Figures, Kernel};
use crate::report::Toolchain;
use crate::text::{change, figure};

/// How much of the instruction mix is shown unasked.
const TOP_FAMILIES: usize = 4;

/// Toolchains run across, so that the table stays narrow and like figures stand side by side.
fn by_toolchain(kernel: &Kernel, corner: &str) -> Table {
    let toolchains = kernel.results.iter().map(|figures| figures.toolchain.as_str());
    Table::new(std::iter::once(corner).chain(toolchains))
}

/// Adds a row, unless no toolchain has anything for it.
fn add_row(
    table: &mut Table,
    kernel: &Kernel,
    title: &str,
    cell: impl Fn(&Figures) -> Option<String>,
) {
    let cells: Vec<_> = kernel.results.iter().map(cell).collect();
    if cells.iter().any(Option::is_some) {
        let cells = cells.into_iter().map(|cell| cell.unwrap_or(NONE.into()));
        table.rows.push(std::iter::once(title.into()).chain(cells).collect());
    }
}

pub fn figures_table(kernel: &Kernel, toolchains: &[Toolchain]) -> Table {
    let (unit, mut table) = (&kernel.unit, by_toolchain(kernel, ""));
    let mut row = |title: &str, cell: &dyn Fn(&Figures) -> Option<String>| {
        add_row(&mut table, kernel, title, cell)
    };
    if kernel.results.windows(2).any(|pair| pair[0].arch != pair[1].arch) {
        row("architecture", &|f| Some(format!("sm_{}", f.arch)));
    }
    row("registers", &|f| Some(f.registers.to_string()));
    row("spill stores/loads, bytes", &|f| {
        Some(format!("{}/{}", f.spills.store_bytes, f.spills.load_bytes))
    });
    row("stack, bytes", &|f| (f.stack_bytes > 0).then(|| f.stack_bytes.to_string()));
    row("shared memory, bytes", &|f| Some(f.shared_bytes.to_string()));
    row("occupancy, warps", &|f| {
        f.occupancy.as_ref().map(|o| format!("{} of {}", o.warps, o.max_warps))
    });
    row("occupancy limit", &|f| {
        let occupancy = f.occupancy.as_ref()?;
        let limits =
            occupancy.limited_by.join("+").replace("registers", "regs").replace(" memory", "");
        Some(if occupancy.warps == occupancy.max_warps { "none".into() } else { limits })
    });
    if kernel.results.iter().any(|figures| figures.hot_loop.units != 1.0) {
        row(&format!("work in the loop, {unit}"), &|f| Some(figure(f.hot_loop.units)));
    }
    row(&format!("instructions/{unit}"), &|f| {
        Some(format!("{:.2}", f.per_unit(f.hot_loop.instructions)))
    });
    for family in families(kernel).into_iter().take(TOP_FAMILIES) {
        row(&format!("- {family}"), &|f| rate(f, family));
    }
    row(&format!("stall counts/{unit}"), &|f| {
        Some(format!("{:.2}", f.per_unit(f.hot_loop.stall_cycles?)))
    });
    row(&format!("modelled cycles/{unit}"), &|f| Some(format!("{:.2}", f.cycles()?)));
    row("against its reference", &|f| {
        let own = toolchains.iter().find(|toolchain| toolchain.name == f.toolchain)?;
        Some(change(f.cycles()? / kernel.under(own.reference.as_ref()?)?.cycles()?))
    });
    row("busiest pipe", &|f| {
        let model = f.model.as_ref()?;
        let (pipe, busy) = model.busiest()?;
        Some(format!("{pipe} {:.0}%", 100.0 * busy / model.cycles))
    });
    row("limited by", &|f| {
        Some(
            if f.waits_on_memory() { "DRAM, if uncached" } else { &f.model.as_ref()?.limited_by }
                .into(),
        )
    });
    table
}

pub fn parts_table(kernel: &Kernel) -> Table {
    let is_modelled = kernel.results.iter().all(|figures| figures.model.is_some());
    let mut table =
        by_toolchain(kernel, if is_modelled { "modelled cycles" } else { "stall counts" });
    for part in &kernel.parts {
        let title =
            format!("{}{}, per {}", part.name, if part.is_hot { " (hot)" } else { "" }, part.unit);
        add_row(&mut table, kernel, &title, |f| {
            Some(format!("{:.2}", part.under(&f.toolchain)?.cycles))
        });
    }
    table
}

pub fn mix_table(kernel: &Kernel) -> Table {
    let mut table = by_toolchain(kernel, &format!("per {}", kernel.unit));
    add_row(&mut table, kernel, "addresses", |f| {
        Some(format!("{:04x}-{:04x}", f.hot_loop.first_address, f.hot_loop.last_address))
    });
    let models = kernel.results.iter().filter_map(|figures| figures.model.as_ref());
    for pipe in
        largest_first(models.flat_map(|model| &model.busy).map(|(pipe, &busy)| (pipe, busy)))
    {
        let title = format!("{pipe} cycles");
        add_row(&mut table, kernel, &title, |f| {
            Some(format!("{:.2}", f.model.as_ref()?.busy.get(pipe)?))
        });
    }
    for family in families(kernel) {
        add_row(&mut table, kernel, family, |f| rate(f, family));
    }
    table
}

/// The families of instructions in the hot loop, commonest first.
fn families(kernel: &Kernel) -> Vec<&String> {
    let results = kernel.results.iter();
    largest_first(
        results.flat_map(|f| f.hot_loop.mix.iter().map(|(name, &count)| (name, f.per_unit(count)))),
    )
}

fn rate(figures: &Figures, family: &str) -> Option<String> {
    Some(format!("{:.2}", figures.per_unit(*figures.hot_loop.mix.get(family)?)))
}

fn largest_first<'a>(values: impl Iterator<Item = (&'a String, f64)>) -> Vec<&'a String> {
    let mut totals: BTreeMap<_, f64> = BTreeMap::new();
    values.for_each(|(name, value)| *totals.entry(name).or_default() += value);
    let mut names: Vec<_> = totals.keys().copied().collect();
    names.sort_by(|a, b| totals[b].total_cmp(&totals[a]));
    names
}

pub fn pipes_chart(kernel: &Kernel) -> Option<Chart> {
    let group = |(series, figures): (usize, &Figures)| {
        let model = figures.model.as_ref()?;
        let pipes = largest_first(model.busy.iter().map(|(pipe, &busy)| (pipe, busy)));
        let pipes = pipes.into_iter().map(|pipe| (pipe.as_str(), model.busy[pipe]));
        let bar = |(label, value): (&str, f64)| Bar {
            label: label.into(),
            series,
            value,
            caption: format!("{value:.2}"),
        };
        let bars = std::iter::once(("whole loop", model.cycles)).chain(pipes).map(bar).collect();
        Some(Group { title: figures.toolchain.clone(), bars })
    };
    let groups: Vec<_> = kernel.results.iter().enumerate().filter_map(group).collect();
    let title = format!("Modelled cycles per {} that each pipe is busy", kernel.unit);
    (!groups.is_empty()).then_some(Chart { title, groups, one_scale: true })
}
