//! Lines up one kernel's launches across builds or profiles, keeping different sizes apart.

use std::collections::BTreeMap;

/// Launches of one grid whose times are this far apart were given different amounts of work.
const GAP: f64 = 4.0;

pub struct Launch<T> {
    /// The grid and the block, in words.
    pub size: String,
    pub time: f64,
    pub item: T,
}

/// Launches of one size.
pub struct Group<T> {
    pub size: String,
    /// It joins different sizes, one from each build.
    pub is_resized: bool,
    /// For each build. Empty where it has none.
    pub launches: Vec<Vec<T>>,
}

/// The groups come longest first.
pub fn line_up<T>(builds: Vec<Vec<Launch<T>>>) -> Vec<Group<T>> {
    let count = builds.len();
    let has_kernel: Vec<_> = builds.iter().map(|launches| !launches.is_empty()).collect();
    let empty = || -> Vec<Vec<Launch<T>>> { (0..count).map(|_| Vec::new()).collect() };
    let mut by_size = BTreeMap::new();
    for (column, launches) in builds.into_iter().enumerate() {
        for launch in launches {
            by_size.entry(launch.size.clone()).or_insert_with(empty)[column].push(launch);
        }
    }
    let (mut groups, lone): (Vec<_>, Vec<_>) = by_size
        .into_iter()
        .map(|(size, launches)| Group { size, is_resized: false, launches })
        .partition(|group| {
            group.launches.iter().zip(&has_kernel).all(|(own, &has)| !has || !own.is_empty())
        });

    // If each build has one size that the others lack, its grid was tuned.
    let lone_sizes =
        |column: usize| lone.iter().filter(|group| !group.launches[column].is_empty()).count();
    if (0..count).all(|column| lone_sizes(column) == usize::from(has_kernel[column]))
        && !lone.is_empty()
    {
        let sizes: Vec<_> =
            lone.iter().map(|group| group.size.as_str()).filter(|size| !size.is_empty()).collect();
        let mut joined =
            Group { size: sizes.join(" / "), is_resized: sizes.len() > 1, launches: empty() };
        for group in lone {
            joined.launches.iter_mut().zip(group.launches).for_each(|(all, own)| all.extend(own));
        }
        groups.push(joined);
    } else {
        groups.extend(lone);
    }

    let mut groups: Vec<_> = groups.into_iter().flat_map(split_by_time).collect();
    let longest = |group: &Group<Launch<T>>| {
        group.launches.iter().flatten().map(|launch| launch.time).fold(0.0, f64::max)
    };
    groups.sort_by(|a, b| longest(b).total_cmp(&longest(a)));
    let items = |launches: Vec<Launch<T>>| launches.into_iter().map(|launch| launch.item).collect();
    let unwrap = |Group { size, is_resized, launches }: Group<Launch<T>>| Group {
        size,
        is_resized,
        launches: launches.into_iter().map(items).collect(),
    };
    groups.into_iter().map(unwrap).collect()
}

fn split_by_time<T>(group: Group<Launch<T>>) -> Vec<Group<Launch<T>>> {
    let mut ranks: Vec<_> = group.launches.iter().map(|launches| rank(launches)).collect();
    // A build that launches as often as the first launches in the same order.
    let first = ranks[0].clone();
    ranks.iter_mut().filter(|own| own.len() == first.len()).for_each(|own| own.clone_from(&first));

    let classes = ranks.iter().flatten().max().map_or(0, |last| last + 1);
    let class = |index: usize| Group {
        size: match classes {
            1 => group.size.clone(),
            _ => format!("{} workload {} of {classes}", group.size, index + 1).trim_start().into(),
        },
        is_resized: group.is_resized,
        launches: ranks.iter().map(|_| Vec::new()).collect(),
    };
    let mut split: Vec<_> = (0..classes).map(class).collect();
    for (column, (launches, ranks)) in group.launches.into_iter().zip(&ranks).enumerate() {
        for (launch, &rank) in launches.into_iter().zip(ranks) {
            split[rank].launches[column].push(launch);
        }
    }
    split
}

/// For each launch, the number of gaps between its time and the longest.
fn rank<T>(launches: &[Launch<T>]) -> Vec<usize> {
    let mut times: Vec<_> = launches.iter().map(|launch| launch.time).collect();
    times.sort_by(f64::total_cmp);
    let above_gaps: Vec<_> =
        times.windows(2).filter(|pair| pair[1] > GAP * pair[0]).map(|pair| pair[1]).collect();
    launches
        .iter()
        .map(|launch| above_gaps.iter().filter(|&&above| above > launch.time).count())
        .collect()
}
