//! Content digests, and a reader that checks one.

use std::fmt::{self, Display};
use std::io::{self, Read};

use anyhow::{Result, ensure};
use ring::digest::{Algorithm, Context, SHA256, SHA512};
use serde::{Deserialize, Serialize};

/// `sha256:HEX` or `sha512:HEX`. It is checked when it is parsed, so it is safe as a file name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl TryFrom<String> for Digest {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let is_hex = |hex: &str| hex.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'));
        let is_valid = text.split_once(':').is_some_and(|(algorithm, hex)| {
            matches!((algorithm, hex.len()), ("sha256", 64) | ("sha512", 128)) && is_hex(hex)
        });
        ensure!(is_valid, "{text:?} is not a SHA-256 or SHA-512 digest");
        Ok(Self(text))
    }
}

impl Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        let hash = ring::digest::digest(&SHA256, bytes);
        Self(format!("sha256:{}", to_hex(hash.as_ref())))
    }

    pub fn hex(&self) -> &str {
        &self.0["sha256:".len()..]
    }

    /// Where an OCI layout keeps the blob.
    pub fn blob_path(&self) -> String {
        format!("blobs/{}", self.0.replace(':', "/"))
    }

    fn algorithm(&self) -> &'static Algorithm {
        match self.0.starts_with("sha256") {
            true => &SHA256,
            false => &SHA512,
        }
    }

    /// Wraps `source` in a reader that fails at the end, unless the contents had this digest.
    pub fn verify<R: Read>(&self, source: R) -> Verified<R> {
        Verified {
            source,
            hash: Context::new(self.algorithm()),
            expected: self.clone(),
        }
    }
}

fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// See [`Digest::verify`]. Nothing that it gives can be trusted until it has ended.
pub struct Verified<R> {
    source: R,
    hash: Context,
    expected: Digest,
}

impl<R: Read> Read for Verified<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.hash.update(&buffer[..count]);
        let has_ended = count == 0 && !buffer.is_empty();
        if has_ended && to_hex(self.hash.clone().finish().as_ref()) != self.expected.hex() {
            let message = format!("the contents do not match the digest {}", self.expected);
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        Ok(count)
    }
}

#[test]
fn a_digest_cannot_be_a_path() {
    let dots = format!("sha256:{}", &"../".repeat(22)[..64]);
    for text in ["", "sha256:", "md5:00", "sha256:abc", &dots] {
        assert!(Digest::try_from(text.to_owned()).is_err(), "{text}");
    }
}
