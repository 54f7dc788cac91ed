//! A progress bar on a terminal, and a line for each step in a log.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::text::printable;

pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(steps: usize) -> Self {
        let style = ProgressStyle::with_template("{spinner} {pos}/{len} {elapsed} {wide_msg}");
        let bar = ProgressBar::new(steps as u64)
            .with_style(style.expect("a valid template"))
            .with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_millis(120));
        Self(bar)
    }

    pub fn step<T>(&self, title: &str, work: impl FnOnce() -> T) -> T {
        let title = printable(title);
        if self.0.is_hidden() {
            eprintln!("{title}");
        }
        self.0.set_message(title);
        let result = work();
        self.0.inc(1);
        result
    }
}
