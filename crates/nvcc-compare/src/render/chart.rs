//! A horizontal bar chart, as SVG.

use maud::{Markup, html};

const WIDTH: usize = 720;
const MARGIN: usize = 12;
const ROW: usize = 20;
const CHARACTER: usize = 7;
const MAX_LABEL: usize = 28;
const MAX_TITLE: usize = 90;
/// Room for the text after the longest bar.
const CAPTION: usize = 130;
/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [&str; 6] = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"];

pub struct Chart {
    pub title: String,
    pub groups: Vec<Group>,
    /// Whether the groups are in one unit, and so share a scale.
    pub one_scale: bool,
}

pub struct Group {
    pub title: String,
    pub bars: Vec<Bar>,
}

pub struct Bar {
    pub label: String,
    pub series: usize,
    pub value: f64,
    pub caption: String,
}

impl Chart {
    pub fn svg(&self) -> Markup {
        picture(&[self], &[])
    }

    /// Returns the drawing, and where it ends.
    fn draw(&self, top: usize) -> (Markup, usize) {
        let bars = || self.groups.iter().flat_map(|group| &group.bars);
        let longest_label = bars().map(|bar| bar.label.chars().count()).max().unwrap_or(0);
        let left = MARGIN + CHARACTER * (longest_label.min(MAX_LABEL) + 2);
        let mut height = top + ROW;
        let mut groups = Vec::new();
        for group in &self.groups {
            let full = if self.one_scale { largest(bars()) } else { largest(&group.bars) };
            groups.push(group.svg(left, height + ROW / 2, full));
            height += ROW / 2 + ROW * (1 + group.bars.len());
        }
        let drawing = html! {
            text x=(MARGIN) y=(top + 14) font-size="14" font-weight="600" { (shorten(&self.title, MAX_TITLE)) }
            @for group in groups { (group) }
        };
        (drawing, height + MARGIN)
    }
}

/// Charts above one another, and notes below them.
pub fn picture(charts: &[&Chart], notes: &[&str]) -> Markup {
    let (mut drawings, mut height) = (Vec::new(), MARGIN);
    for chart in charts {
        let (drawing, bottom) = chart.draw(height);
        drawings.push(drawing);
        height = bottom;
    }
    for line in notes.iter().flat_map(|note| textwrap::wrap(note, MAX_TITLE)) {
        drawings.push(html! { text x=(MARGIN) y=(height + 6) { (shorten(&line, MAX_TITLE)) } });
        height += ROW;
    }
    html! {
        svg xmlns="http://www.w3.org/2000/svg" role="img" width=(WIDTH) height=(height)
            viewBox=(format!("0 0 {WIDTH} {height}")) font-family="system-ui, sans-serif"
            font-size="12" fill="#1f2328" {
            @if let Some(first) = charts.first() { title { (shorten(&first.title, MAX_TITLE)) } }
            // Its own background keeps it legible on a dark page.
            rect width="100%" height="100%" rx="6" fill="#fff" {}
            @for drawing in drawings { (drawing) }
        }
    }
}

impl Group {
    fn svg(&self, left: usize, top: usize, full: f64) -> Markup {
        let span = (WIDTH - left - CAPTION) as f64;
        html! {
            text x=(MARGIN) y=(top + 14) font-weight="600" { (shorten(&self.title, MAX_TITLE)) }
            @for (index, bar) in self.bars.iter().enumerate() {
                @let y = top + ROW * (index + 1);
                @let length = (bar.value / full * span).round().min(span) as usize;
                text x=(left - CHARACTER) y=(y + 12) text-anchor="end" { (shorten(&bar.label, MAX_LABEL)) }
                rect x=(left) y=(y) width=(length) height=(ROW - 4) fill=(COLOURS[bar.series % COLOURS.len()]) {}
                text x=(left + length + CHARACTER) y=(y + 12) { (bar.caption) }
            }
        }
    }
}

fn largest<'a>(bars: impl IntoIterator<Item = &'a Bar>) -> f64 {
    bars.into_iter().map(|bar| bar.value).fold(f64::MIN_POSITIVE, f64::max)
}

/// Also drops control characters, which XML forbids.
fn shorten(text: &str, limit: usize) -> String {
    let ellipsis = text.chars().nth(limit).map(|_| '…');
    text.chars().take(limit).filter(|c| !c.is_control()).chain(ellipsis).collect()
}
