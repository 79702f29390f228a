//! Draws the chart of cost against latency, as SVG.

use super::escape;
use crate::present::{dollars, figure};

const SIZE: [f64; 2] = [520.0, 330.0];
/// The left and right edges of the plot, and its bottom and top, in pixels.
const AREA: [[f64; 2]; 2] = [[58.0, 505.0], [288.0, 12.0]];

pub(super) struct Point<'a> {
    pub label: String,
    pub colour: &'a str,
    pub usd: f64,
    pub milliseconds: f64,
    pub meets_target: bool,
    pub is_winner: bool,
}

/// Axes are logarithmic, since an overloaded deployment is slower by powers of ten.
struct Axis {
    ends: [f64; 2],
    pixels: [f64; 2],
}

impl Axis {
    fn new(values: impl Iterator<Item = f64>, pixels: [f64; 2]) -> Self {
        let (least, most) =
            values.fold((f64::MAX, f64::MIN), |(least, most), value| (least.min(value), most.max(value)));
        Self { ends: [least / 1.2, most * 1.2], pixels }
    }

    fn place(&self, value: f64) -> f64 {
        let share = (value / self.ends[0]).ln() / (self.ends[1] / self.ends[0]).ln();
        (self.pixels[0] + share * (self.pixels[1] - self.pixels[0])).round()
    }

    fn ticks(&self) -> Vec<f64> {
        let ticks = |steps: &[f64]| {
            let all = (-6..12).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power)));
            Vec::from_iter(all.filter(|tick| (self.ends[0]..=self.ends[1]).contains(tick)))
        };
        let choices = [&[1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 7.0][..], &[1.0, 2.0, 5.0]].map(ticks);
        choices.into_iter().find(|ticks| ticks.len() <= 8).unwrap_or_else(|| ticks(&[1.0]))
    }
}

fn short(value: f64) -> String {
    if value >= 1e4 { format!("{}k", value / 1e3) } else { format!("{}", (value * 1e6).round() / 1e6) }
}

pub(super) fn chart(title: &str, mut points: Vec<Point>, target: f64) -> String {
    points.retain(|point| point.milliseconds > 0.0);
    points.sort_by(|one, other| one.usd.total_cmp(&other.usd).then(one.milliseconds.total_cmp(&other.milliseconds)));
    if points.is_empty() {
        return String::new();
    }
    let across = Axis::new(points.iter().map(|point| point.usd), AREA[0]);
    let up = Axis::new(points.iter().map(|point| point.milliseconds).chain([target]), AREA[1]);
    let [[left, right], [bottom, top]] = AREA;
    let mut svg = String::new();
    for tick in across.ticks() {
        let x = across.place(tick);
        let y = bottom + 17.0;
        let label = short(tick);
        svg += &format!(
            r#"<path class="grid" d="M{x} {bottom}V{top}"/><text x="{x}" y="{y}" text-anchor="middle">${label}</text>"#
        );
    }
    for tick in up.ticks() {
        let x = left - 6.0;
        let y = up.place(tick);
        let label = short(tick);
        svg += &format!(
            r#"<path class="grid" d="M{left} {y}H{right}"/><text x="{x}" y="{y}" dy="4" text-anchor="end">{label}</text>"#
        );
    }
    let y = up.place(target);
    let middle = (left + right) / 2.0;
    let foot = SIZE[1] - 6.0;
    svg += &format!(
        r#"<path class="target" d="M{left} {y}H{right}"/><text x="{right}" y="{y}" dy="-5" text-anchor="end">target</text>"#
    );
    svg += &format!(r#"<text x="{middle}" y="{foot}" text-anchor="middle">Cost an hour</text>"#);
    let mut least = f64::MAX;
    let frontier = points.iter().filter(|point| {
        point.milliseconds < least && {
            least = point.milliseconds;
            true
        }
    });
    let steps = frontier.enumerate().map(|(index, point)| {
        let x = across.place(point.usd);
        let y = up.place(point.milliseconds);
        if index == 0 { format!("M{x} {y}") } else { format!("H{x}V{y}") }
    });
    svg += &format!(r#"<path class="frontier" d="{}H{right}"/>"#, String::from_iter(steps));
    for &Point { ref label, colour, usd, milliseconds, meets_target, is_winner } in &points {
        let x = across.place(usd);
        let y = up.place(milliseconds);
        let fill = if meets_target { colour } else { "var(--paper)" };
        let tip = escape(&format!("{label}: {} an hour, {} ms", dollars(usd), figure(milliseconds)));
        svg += &format!(
            r#"<circle cx="{x}" cy="{y}" r="5" stroke-width="2" style="stroke:{colour};fill:{fill}"><title>{tip}</title></circle>"#
        );
        if is_winner {
            svg += &format!(r#"<circle class="ring" cx="{x}" cy="{y}" r="10"/>"#);
        }
    }
    let [width, height] = SIZE;
    format!(
        r#"<figure><figcaption>{title}</figcaption><svg viewBox="0 0 {width} {height}" role="img" aria-label="{title}, against cost">{svg}</svg></figure>"#
    )
}
