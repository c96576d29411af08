//! Sizes and durations as people type them.

use std::time::Duration;

/// The bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;
/// Longer than anyone waits, and short enough to add to any instant.
pub const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Reads `20G`, `1.5GiB` or `512Mi`. Every unit is a power of 1024, as for `qemu-img` and Docker.
pub fn bytes(text: &str) -> Result<u64, String> {
    let wrong = || format!("{text:?} is not a size such as 512M or 20G");
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).ok_or_else(wrong)?);
    let unit = unit.trim().to_ascii_lowercase();
    let prefix = ["ib", "i", "b"]
        .iter()
        .find_map(|ending| unit.strip_suffix(ending));
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|known| *known == prefix.unwrap_or(&unit));
    let number: f64 = number.trim().parse().map_err(|_| wrong())?;
    let bytes = (number * 1024f64.powi(power.ok_or_else(wrong)? as i32)).ceil();
    // Above 2^53 a float no longer holds every whole number.
    if (1.0..=2f64.powi(53)).contains(&bytes) {
        return Ok(bytes as u64);
    }
    Err(format!("the size {text:?} is not between 1 byte and 8192T"))
}

/// A size, rounded up. A bare number is in MiB.
pub fn mebibytes(text: &str) -> Result<u64, String> {
    text.parse()
        .or_else(|_| bytes(text).map(|bytes| bytes.div_ceil(MIB)))
}

/// Reads `500ms`, `2m` or `1h 30m`. A bare number is in seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text).ok());
    let duration =
        duration.ok_or_else(|| format!("{text:?} is not a duration such as 30s or 2m"))?;
    Ok(duration.min(FOREVER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_in_their_usual_spellings() {
        for text in [
            "1.5G",
            "1.5g",
            "1536M",
            "1536Mi",
            "1536 MiB",
            "1536mb",
            "1610612736B",
        ] {
            assert_eq!(bytes(text), Ok(1536 * MIB), "{text}");
        }
        for text in [
            "",
            "20",
            "G",
            "-1G",
            "0M",
            "1X",
            "1,5G",
            "1e3M",
            "99999999T",
            "infG",
        ] {
            assert!(bytes(text).is_err(), "{text}");
        }
        assert_eq!([mebibytes("256"), mebibytes("1025K")], [Ok(256), Ok(2)]);
    }

    #[test]
    fn durations_default_to_seconds() {
        assert_eq!(duration("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(duration("2m"), Ok(Duration::from_secs(120)));
        assert_eq!(duration("18446744073709551615s"), Ok(FOREVER));
        assert!(duration("-1").is_err() && duration("soon").is_err());
    }
}
