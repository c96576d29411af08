//! The results as a table, as JSON and as a chart.

use std::fmt::Write;

use serde_json::{Value, json};

use crate::Sample;

pub const HUSK: &str = "Husk";

/// Which way a measure improves.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    LowerIsBetter,
    HigherIsBetter,
}

/// One peer's samples of one measure.
struct Series {
    peer: &'static str,
    values: Vec<f64>,
    cpu: Vec<f64>,
}

fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

/// To three significant digits.
fn three_digits(value: f64) -> String {
    let decimals = if value == 0.0 {
        0.0
    } else {
        (2.0 - value.log10().floor()).max(0.0)
    };
    format!("{value:.*}", decimals as usize)
}

impl Series {
    fn median(&self) -> f64 {
        quantile(&self.values, 0.5)
    }

    /// Half the distance between the quartiles.
    fn spread(&self) -> f64 {
        (quantile(&self.values, 0.75) - quantile(&self.values, 0.25)) / 2.0
    }

    fn cpu(&self) -> Option<f64> {
        (!self.cpu.is_empty()).then(|| quantile(&self.cpu, 0.5))
    }

    fn cell(&self) -> String {
        let spread = 100.0 * self.spread() / self.median().max(f64::MIN_POSITIVE);
        let cpu = self
            .cpu()
            .map(|cpu| format!(" [{}]", three_digits(cpu)))
            .unwrap_or_default();
        format!("{} ±{spread:.0}%{cpu}", three_digits(self.median()))
    }
}

/// One measure, with each peer's samples.
pub struct Row {
    pub name: String,
    unit: &'static str,
    direction: Direction,
    series: Vec<Series>,
}

impl Row {
    pub fn new(name: &str, unit: &'static str, direction: Direction) -> Self {
        Self {
            name: name.into(),
            unit,
            direction,
            series: Vec::new(),
        }
    }

    pub fn add(&mut self, peer: &'static str, Sample(value, cpu): Sample) {
        if self.of(peer).is_none() {
            self.series.push(Series {
                peer,
                values: Vec::new(),
                cpu: Vec::new(),
            });
        }
        for series in self.series.iter_mut().filter(|series| series.peer == peer) {
            series.values.push(value);
            series.cpu.extend(cpu);
        }
    }

    fn of(&self, peer: &str) -> Option<&Series> {
        self.series.iter().find(|series| series.peer == peer)
    }

    /// Husk's median over the best peer's.
    fn ratio(&self) -> Option<f64> {
        let peers = self
            .series
            .iter()
            .filter(|series| series.peer != HUSK)
            .map(Series::median);
        let best = peers.reduce(if self.direction == Direction::LowerIsBetter {
            f64::min
        } else {
            f64::max
        })?;
        Some(self.of(HUSK)?.median() / best).filter(|ratio| ratio.is_normal())
    }

    pub fn summary(&self) -> String {
        let cells: Vec<_> = self
            .series
            .iter()
            .map(|series| format!("{} {}", series.peer, series.cell()))
            .collect();
        format!("{}, {}: {}", self.name, self.unit, cells.join("; "))
    }
}

pub fn table(rows: &[Row]) -> String {
    let mut peers = Vec::new();
    for series in rows.iter().flat_map(|row| &row.series) {
        if !peers.contains(&series.peer) {
            peers.push(series.peer);
        }
    }
    let mut text = format!(
        "| Measure | {} | Husk to best peer |\n|{}\n",
        peers.join(" | "),
        " --- |".repeat(peers.len() + 2)
    );
    for row in rows {
        let cells: Vec<_> = peers
            .iter()
            .map(|peer| row.of(peer).map(Series::cell).unwrap_or_default())
            .collect();
        let ratio = row
            .ratio()
            .map(|ratio| format!("{ratio:.2}×"))
            .unwrap_or_default();
        let _ = writeln!(
            text,
            "| {}, {} | {} | {ratio} |",
            row.name,
            row.unit,
            cells.join(" | ")
        );
    }
    text
}

/// The table of rows that each have Husk's figure and one other.
pub fn comparisons(rows: &[Row]) -> String {
    let mut text = format!(
        "| Measure | Husk | Against | Its figure | Ratio |\n|{}\n",
        " --- |".repeat(5)
    );
    for row in rows {
        if let ([husk, other], Some(ratio)) = (&row.series[..], row.ratio()) {
            let (name, unit, [own, its]) = (&row.name, row.unit, [husk, other].map(Series::cell));
            let _ = writeln!(
                text,
                "| {name}, {unit} | {own} | {} | {its} | {ratio:.2}× |",
                other.peer
            );
        }
    }
    text
}

pub fn json<'a>(rows: impl Iterator<Item = &'a Row>) -> String {
    let series = |series: &Series| {
        let figures = json!({
            "median": series.median(), "spread": series.spread(),
            "cpu_us_per_request": series.cpu(), "samples": series.values,
        });
        (series.peer, figures)
    };
    let row = |row: &Row| {
        let (peers, higher) = (
            Value::from_iter(row.series.iter().map(series)),
            row.direction == Direction::HigherIsBetter,
        );
        json!({"measure": row.name, "unit": row.unit, "higher_is_better": higher, "ratio": row.ratio(), "peers": peers})
    };
    format!(
        "{:#}\n",
        json!({"version": 1, "rows": Value::from_iter(rows.map(row))})
    )
}

/// One bar for each row that has a peer: how many times better than the best peer Husk is.
pub fn chart(rows: &[Row]) -> String {
    const LEFT: f64 = 370.0;
    let advantage = |row: &Row| {
        row.ratio().map(|ratio| {
            if row.direction == Direction::LowerIsBetter {
                1.0 / ratio
            } else {
                ratio
            }
        })
    };
    let bars: Vec<_> = rows
        .iter()
        .filter_map(|row| Some((&row.name, advantage(row)?)))
        .collect();
    let scale = 340.0 / bars.iter().map(|bar| bar.1).fold(1.0, f64::max);
    let (height, par) = (44 + 22 * bars.len(), LEFT + scale);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='770' height='{height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='{par:.0}' y='18' text-anchor='middle'>best peer</text>\n"
    );
    for (top, (name, times)) in (30..).step_by(22).zip(bars) {
        let (width, baseline, colour) = (
            times * scale,
            top + 12,
            if times < 1.0 { "#c2603a" } else { "#3a78a8" },
        );
        let _ = writeln!(
            svg,
            "<text x='{}' y='{baseline}' text-anchor='end'>{name}</text>\
             <rect x='{LEFT}' y='{top}' width='{width:.0}' height='16' fill='{colour}'/>\
             <text x='{:.0}' y='{baseline}'>{times:.2}×</text>",
            LEFT - 8.0,
            (LEFT + width).max(par) + 6.0,
        );
    }
    svg + &format!(
        "<line x1='{par:.0}' x2='{par:.0}' y1='24' y2='{}' stroke='black' stroke-dasharray='3'/>\n</svg>\n",
        height - 10
    )
}
