//! Kubernetes quantities, such as `512Mi`, `1.5G`, `250m` and `129e6`.

use serde_json::Value;

use crate::field::Field;

pub const MIB: u64 = 1 << 20;

/// The quantity in thousandths, rounded up.
fn parse(text: &str) -> Option<u128> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (number, suffix) = text.split_at(end.unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let (shift, exponent): (u32, i32) = match suffix {
        "Ki" => (10, 0),
        "Mi" => (20, 0),
        "Gi" => (30, 0),
        "Ti" => (40, 0),
        "Pi" => (50, 0),
        "Ei" => (60, 0),
        "n" => (0, -9),
        "u" => (0, -6),
        "m" => (0, -3),
        "" => (0, 0),
        "k" => (0, 3),
        "M" => (0, 6),
        "G" => (0, 9),
        "T" => (0, 12),
        "P" => (0, 15),
        "E" => (0, 18),
        _ => (0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
    };
    let scaled = digits.checked_mul(1 << shift)?;
    let exponent = exponent
        .checked_add(3)?
        .checked_sub(i32::try_from(fraction.len()).ok()?)?;
    let power = 10u128.checked_pow(exponent.unsigned_abs())?;
    if exponent < 0 {
        Some(scaled.div_ceil(power))
    } else {
        scaled.checked_mul(power)
    }
}

/// A quantity in whole units, in a place where a mistake is not ours to report.
pub fn amount(value: &Value) -> Option<u64> {
    u64::try_from(thousandths(value)?.div_ceil(1000)).ok()
}

/// A quantity in thousandths, rounded up, so that two spellings can be compared.
pub fn thousandths(value: &Value) -> Option<u128> {
    parse(
        value
            .as_str()
            .map_or_else(|| value.to_string(), Into::into)
            .trim(),
    )
}

impl Field<'_> {
    /// A quantity in units of `unit` thousandths, rounded up.
    fn quantity(&self, unit: u128) -> Option<u64> {
        let text = match self.value {
            Value::Null => return None,
            Value::String(text) => text.trim().to_owned(),
            other => other.to_string(),
        };
        let amount = parse(&text).and_then(|amount| u64::try_from(amount.div_ceil(unit)).ok());
        self.accept(amount.ok_or_else(|| {
            format!("{text:?} is not a quantity in range, such as 512Mi, 2G or 500m")
        }))
    }

    pub fn millicores(&self) -> Option<u64> {
        self.quantity(1)
    }

    /// A size in MiB, rounded up, and at most `max`.
    pub fn mebibytes(&self, max: u64) -> Option<u64> {
        let bytes = self.quantity(1000)?;
        let mebibytes = bytes.div_ceil(MIB);
        self.accept(if bytes < 1_000_000 {
            Err(format!(
                "{} is less than a megabyte; the units are Mi and Gi, or M and G",
                self.value
            ))
        } else if mebibytes > max {
            Err(format!("is above the limit of {max}Mi"))
        } else {
            Ok(mebibytes)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_notation_is_read() {
        for (text, thousandths) in [
            ("1", 1000),
            ("250m", 250),
            ("0.1m", 1),
            ("+.5", 500),
            ("1.5Ki", 1_536_000),
            ("64M", 64_000_000_000),
            ("129e6", 129_000_000_000),
            ("12E-1", 1200),
            ("1E", 1_000_000_000_000_000_000_000),
        ] {
            assert_eq!(parse(text), Some(thousandths), "{text}");
        }
    }

    #[test]
    fn nonsense_and_overflow_are_refused() {
        for text in ["", "Mi", "-1", "1GB", "1 Gi", "1K", "1.2.3", "1e", "1e99"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
