//! The secret that a pod must know. No error here repeats anything from the file.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::{Duration, SystemTime};

use subtle::ConstantTimeEq;

use crate::error::{Context, Result};

const MAX_FILE_LEN: usize = 4096;

/// A secret that had not expired when it was read.
pub struct Secret(String);

impl Secret {
    pub fn read(path: &Path) -> Result<Self> {
        let action = format!("use the secret in {}", path.display());
        let mut text = String::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_LEN as u64 + 1).read_to_string(&mut text))
            .context(&action)?;
        Self::parse(&text, SystemTime::now()).context(action)
    }

    fn parse(text: &str, now: SystemTime) -> std::result::Result<Self, String> {
        if text.len() > MAX_FILE_LEN {
            return Err(format!("the file is longer than {MAX_FILE_LEN} bytes"));
        }
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let lines = text.split(['\n', '\r']).map(str::trim);
        let mut lines = (1..).zip(lines).filter(|(_, line)| !line.is_empty());
        let (_, secret) = lines.next().ok_or("the file is empty")?;
        for (number, line) in lines {
            let expiry = parse_expiry(line).ok_or_else(|| format!("line {number} is not expires=TIME, with Unix seconds or a UTC time such as 2030-01-31T12:00:00Z"))?;
            if expiry <= now {
                return Err(format!(
                    "it expired at {}",
                    humantime::format_rfc3339_seconds(expiry)
                ));
            }
        }
        Ok(Self(secret.into()))
    }

    /// Compares in a time that depends only on the lengths.
    pub fn matches(&self, candidate: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(candidate.trim_ascii()).into()
    }
}

fn parse_expiry(line: &str) -> Option<SystemTime> {
    let (_, time) = line
        .split_once('=')
        .filter(|(key, _)| key.trim() == "expires")?;
    match time.trim().parse() {
        Ok(seconds) => SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds)),
        Err(_) => humantime::parse_rfc3339(time.trim()).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> std::result::Result<Secret, String> {
        Secret::parse(text, SystemTime::UNIX_EPOCH + Duration::from_secs(1000))
    }

    #[test]
    fn editors_do_not_change_the_secret() {
        for text in [
            "s3cret",
            "s3cret\n",
            "s3cret\rexpires=1001\r",
            "\u{feff}s3cret\r\n\r\nexpires = 1001\r\n",
            "s3cret\nexpires=2030-01-31T12:00:00Z",
        ] {
            let secret = parse(text).unwrap();
            assert!(secret.matches(b"s3cret") && !secret.matches(b"s3cre") && !secret.matches(b""));
        }
    }

    #[test]
    fn errors_name_the_cause_and_not_the_secret() {
        for (text, cause) in [
            ("\n", "empty"),
            ("s3cret\nexpires=1000", "expired at 1970-01-01T00:16:40Z"),
            ("s3cret\ns3cret", "line 2"),
        ] {
            let error = parse(text).err().unwrap();
            assert!(
                error.contains(cause) && !error.contains("s3cret"),
                "{error}"
            );
        }
    }
}
