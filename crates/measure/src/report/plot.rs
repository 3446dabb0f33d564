//! Small SVG charts. The vertical axis is logarithmic, because errors span decades.

use std::fmt;

use super::figure;
use super::html::Escaped;

const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 300.0;
/// The plotting area, in the order left, right, top, bottom.
const FRAME: [f64; 4] = [64.0, WIDTH - 24.0, 14.0, HEIGHT - 44.0];
/// About what a label takes.
const CHARACTER_WIDTH: f64 = 6.5;
const LINE_HEIGHT: f64 = 13.0;
/// The number of series colours in the page's style sheet.
const COLOURS: usize = 6;

pub(super) struct Plot<'a> {
    pub title: &'a str,
    pub x_label: &'a str,
    pub series: Vec<Series<'a>>,
    /// Whether each series' points are joined by a line.
    pub joined: bool,
}

pub(super) struct Series<'a> {
    pub name: &'a str,
    pub points: Vec<Point<'a>>,
}

pub(super) struct Point<'a> {
    pub x: f64,
    pub y: f64,
    pub tooltip: &'a str,
    /// Is written beside it.
    pub label: Option<&'a str>,
    /// The ends of its error bars.
    pub x_range: Option<[f64; 2]>,
    pub y_range: Option<[f64; 2]>,
}

impl<'a> Point<'a> {
    pub fn new(x: f64, y: f64, tooltip: &'a str) -> Self {
        Self { x, y, tooltip, label: None, x_range: None, y_range: None }
    }

    fn x_ends(&self) -> [f64; 2] {
        self.x_range.unwrap_or([self.x; 2])
    }

    fn log_y_ends(&self) -> [f64; 2] {
        self.y_range.unwrap_or([self.y; 2]).map(f64::log10)
    }
}

/// A range of values, its ticks, and the pixels that it is drawn between.
struct Axis {
    ticks: Vec<f64>,
    pixels: (f64, f64),
}

impl Axis {
    /// Ticks are a power of ten times 1, 2 or 5 apart, and at least `min_step`.
    fn new(values: impl Iterator<Item = f64> + Clone, min_step: f64, pixels: (f64, f64)) -> Self {
        let (low, high) = (values.clone().fold(f64::MAX, f64::min), values.fold(f64::MIN, f64::max));
        let wanted = ((high - low) / 6.0).max(min_step).max(high.abs() / 100.0).max(1e-9);
        let power = 10_f64.powf(wanted.log10().floor());
        let step = [1.0, 2.0, 5.0].map(|n| n * power).into_iter().find(|&step| step >= wanted).unwrap_or(10.0 * power);
        let first = (low / step).floor() as i64;
        let last = ((high / step).ceil() as i64).max(first + 1);
        Self { ticks: (first..=last).map(|tick| tick as f64 * step).collect(), pixels }
    }

    fn pixel(&self, value: f64) -> f64 {
        let (low, high) = (self.ticks[0], self.ticks[self.ticks.len() - 1]);
        self.pixels.0 + (value - low) / (high - low) * (self.pixels.1 - self.pixels.0)
    }
}

impl Series<'_> {
    /// Zero has no logarithm, so an exact match is left out.
    fn drawable(&self) -> impl Iterator<Item = &Point<'_>> + Clone {
        self.points.iter().filter(|Point { x, y, .. }| x.is_finite() && y.is_normal() && *y > 0.0)
    }
}

impl fmt::Display for Plot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let points = self.series.iter().flat_map(Series::drawable);
        if points.clone().next().is_none() {
            return Ok(());
        }
        let [left, right, top, bottom] = FRAME;
        let x_axis = Axis::new(points.clone().flat_map(Point::x_ends), 0.0, (left, right));
        let y_axis = Axis::new(points.flat_map(Point::log_y_ends), 1.0, (bottom, top));

        let title = Escaped(self.title);
        write!(f, "<figure><figcaption>{title}</figcaption>")?;
        write!(f, r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">"#)?;
        for &tick in &y_axis.ticks {
            let (y, label) = (y_axis.pixel(tick), trimmed(10_f64.powf(tick)));
            write!(f, r#"<path class="grid" d="M{left} {y:.1}H{right}"/>"#)?;
            write!(f, r#"<text x="{}" y="{:.1}" text-anchor="end">{label}</text>"#, left - 8.0, y + 4.0)?;
        }
        for &tick in &x_axis.ticks {
            write!(f, r#"<text x="{:.1}" y="{}">{}</text>"#, x_axis.pixel(tick), bottom + 18.0, trimmed(tick))?;
        }
        write!(f, r#"<text x="{}" y="{}">{}</text>"#, (left + right) / 2.0, HEIGHT - 6.0, Escaped(self.x_label))?;
        let mut labels = Vec::new();
        for (index, series) in self.series.iter().enumerate() {
            let at = |point: &Point| (x_axis.pixel(point.x), y_axis.pixel(point.y.log10()));
            write!(f, r#"<g class="series-{}">"#, index % COLOURS)?;
            if self.joined {
                let corners: Vec<_> = series.drawable().map(at).map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
                write!(f, r#"<polyline points="{}"/>"#, corners.join(" "))?;
            }
            let radius = if series.points.len() == 1 { 3.5 } else { 2.5 };
            for point in series.drawable() {
                let ((x, y), about, value) = (at(point), Escaped(point.tooltip), figure(point.y));
                if point.x_range.or(point.y_range).is_some() {
                    let ([x1, x2], [y1, y2]) =
                        (point.x_ends().map(|x| x_axis.pixel(x)), point.log_y_ends().map(|y| y_axis.pixel(y)));
                    write!(f, r#"<path class="error" d="M{x1:.1} {y:.1}H{x2:.1}M{x:.1} {y1:.1}V{y2:.1}"/>"#)?;
                }
                if let Some(label) = point.label {
                    write_label(f, label, (x, y), &mut labels)?;
                }
                write!(f, r#"<circle cx="{x:.1}" cy="{y:.1}" r="{radius}"><title>{about}: {value}</title></circle>"#)?;
            }
            f.write_str("</g>")?;
        }
        f.write_str(r#"</svg><ul class="legend">"#)?;
        for (index, series) in self.series.iter().enumerate() {
            write!(f, r#"<li class="series-{}"><span>{}</span></li>"#, index % COLOURS, Escaped(series.name))?;
        }
        f.write_str("</ul></figure>\n")
    }
}

/// Writes a label on the side of a point that has more room, and below any of the `earlier` that it would cover.
fn write_label(
    f: &mut fmt::Formatter<'_>,
    label: &str,
    (x, y): (f64, f64),
    earlier: &mut Vec<[f64; 3]>,
) -> fmt::Result {
    let width = CHARACTER_WIDTH * label.chars().count() as f64;
    let (left, mut baseline) = (if x < WIDTH / 2.0 { x + 7.0 } else { x - 7.0 - width }, y - 5.0);
    let covers = |baseline: f64, &[other_left, other_right, other_baseline]: &[f64; 3]| {
        left < other_right && other_left < left + width && (baseline - other_baseline).abs() < LINE_HEIGHT
    };
    while earlier.iter().any(|other| covers(baseline, other)) {
        baseline += LINE_HEIGHT / 4.0;
    }
    earlier.push([left, left + width, baseline]);
    let (anchor, x) = if x < WIDTH / 2.0 { ("start", left) } else { ("end", left + width) };
    write!(f, r#"<text x="{x:.1}" y="{baseline:.1}" text-anchor="{anchor}">{}</text>"#, Escaped(label))
}

/// A tick's label, without the zeros that only show precision.
fn trimmed(value: f64) -> String {
    match figure(value) {
        text if text.contains('e') => text.replace(".00", ""),
        text if text.contains('.') => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        text => text,
    }
}
