//! Merges the metrics of many VMMs into one page of Prometheus's text format.
//!
//! A VMM belongs to its pod, and is not trusted. Prometheus discards a whole page for one bad line,
//! so only lines of the plain form that `husk-vmm` writes are passed on.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

const UP: &str = "husk_up";
const UP_HELP: &str = "1 if the slot's VMM answered, and 0 if it did not or there is none.";
/// The labels that say whose VM it is.
const NODE_LABELS: [&str; 3] = ["namespace", "pod", "slot"];

/// The samples so far, by name, since those of one name have to stand together.
#[derive(Default)]
pub struct Page(BTreeMap<String, Family>);

#[derive(Default)]
struct Family {
    help: String,
    lines: String,
}

/// A line of a VMM's metrics.
enum Line<'a> {
    Help(&'a str, &'a str),
    Type,
    /// The name, the labels and the value.
    Sample(&'a str, &'a str, &'a str),
}

impl Page {
    /// Adds what one VMM sent, with `labels`. Text that is cut short or malformed counts as none.
    pub fn add_vm(&mut self, labels: &str, text: Option<&str>) {
        let lines: Option<Vec<Line>> = text
            .and_then(|text| text.strip_suffix('\n'))
            .and_then(|text| text.split('\n').map(Line::parse).collect());
        let up = self.family(UP);
        up.help = UP_HELP.into();
        let _ = writeln!(up.lines, "{UP}{{{labels}}} {}", u8::from(lines.is_some()));
        for line in lines.into_iter().flatten() {
            match line {
                Line::Help(name, help) => self.family(name).help = help.into(),
                Line::Type => {}
                Line::Sample(name, own, value) => {
                    let lines = &mut self.family(name).lines;
                    let _ = writeln!(lines, "{name}{{{labels},{own}}} {value}");
                }
            }
        }
    }

    fn family(&mut self, name: &str) -> &mut Family {
        self.0.entry(name.into()).or_default()
    }
}

impl fmt::Display for Page {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (name, Family { help, lines }) in &self.0 {
            // It follows from the name, so VMMs cannot disagree on it.
            let kind = if name.ends_with("_total") {
                "counter"
            } else {
                "gauge"
            };
            write!(out, "# HELP {name} {help}\n# TYPE {name} {kind}\n{lines}")?;
        }
        Ok(())
    }
}

impl<'a> Line<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let is_ours = |name: &str| name.starts_with("husk_") && name != UP && is_name(name);
        if line.starts_with("# TYPE ") {
            return Some(Self::Type);
        }
        if let Some(rest) = line.strip_prefix("# HELP ") {
            let (name, help) = rest.split_once(' ')?;
            return (is_ours(name) && is_plain(help)).then_some(Self::Help(name, help));
        }
        let (name, rest) = line.split_once('{')?;
        let (labels, value) = rest.split_once("} ")?;
        let mut seen = Vec::from(NODE_LABELS);
        for label in labels.split(',') {
            let (key, text) = label.strip_suffix('"')?.split_once("=\"")?;
            if !is_name(key) || !is_plain(text) || seen.contains(&key) || seen.len() > 16 {
                return None;
            }
            seen.push(key);
        }
        let is_number = value.parse::<f64>().is_ok_and(f64::is_finite);
        (is_ours(name) && is_number).then_some(Self::Sample(name, labels, value))
    }
}

fn is_name(text: &str) -> bool {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
    text.starts_with(|first: char| first.is_ascii_lowercase()) && text.bytes().all(is_allowed)
}

/// Whether the text needs no escaping.
fn is_plain(text: &str) -> bool {
    !text.contains(|c: char| c == '"' || c == '\\' || c.is_control())
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str =
        "# HELP husk_a_total Some.\n# TYPE husk_a_total counter\nhusk_a_total{vm=\"x\"} 1.5\n";

    #[test]
    fn samples_of_one_name_stand_together() {
        let mut page = Page::default();
        page.add_vm("pod=\"a\"", Some(GOOD));
        page.add_vm("pod=\"b\"", Some(GOOD));
        page.add_vm("pod=\"c\"", None);
        let expected = [
            "# HELP husk_a_total Some.",
            "# TYPE husk_a_total counter",
            r#"husk_a_total{pod="a",vm="x"} 1.5"#,
            r#"husk_a_total{pod="b",vm="x"} 1.5"#,
            &format!("# HELP husk_up {UP_HELP}"),
            "# TYPE husk_up gauge",
            r#"husk_up{pod="a"} 1"#,
            r#"husk_up{pod="b"} 1"#,
            r#"husk_up{pod="c"} 0"#,
        ];
        assert_eq!(page.to_string(), expected.join("\n") + "\n");
    }

    #[test]
    fn a_vmm_that_sends_a_bad_line_is_down() {
        for line in [
            "husk_b{vm=\"x\"} 1",
            "husk_b{pod=\"other\"} 1\n",
            "husk_b{vm=\"x\",vm=\"y\"} 1\n",
            "husk_b{vm=\"x\\\"} 1\n",
            "husk_b{__name__=\"x\"} 1\n",
            "husk_b{vm=\"x\"} 1 2\n",
            "husk_up{vm=\"x\"} 1\n",
            "node_load1{vm=\"x\"} 1\n",
        ] {
            let mut page = Page::default();
            page.add_vm("pod=\"a\"", Some(&format!("{GOOD}{line}")));
            let text = page.to_string();
            let samples = Vec::from_iter(text.lines().filter(|line| !line.starts_with('#')));
            assert_eq!(samples, [r#"husk_up{pod="a"} 0"#], "{line}");
        }
    }
}
