//! The secrets that containers were given, on disk so that they outlast a restart.
//!
//! A secret is `SLOT.RANDOM`. Each slot has a file: a version line, then its newest secrets.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;

use subtle::ConstantTimeEq;

use crate::state::at;

const HEADER: &str = "husk-node secrets 1";
/// A pod's init containers share its slot, and all get their secrets before the first one runs.
const KEPT_PER_SLOT: usize = 8;

/// The folder of the files.
pub struct Secrets(pub PathBuf);

impl Secrets {
    /// Makes a secret for a container. It is on disk when this returns.
    pub fn issue(&self, slot: u16) -> io::Result<String> {
        let mut random = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut random)?;
        let secret = format!("{slot}.{:032x}", u128::from_ne_bytes(random));

        let mut lines = vec![HEADER.to_owned(), secret.clone()];
        lines.extend(self.of(slot).into_iter().take(KEPT_PER_SLOT - 1));
        let path = self.0.join(slot.to_string());
        let draft = path.with_extension("new");
        let store = || {
            let mut file = File::create(&draft)?;
            writeln!(file, "{}", lines.join("\n"))?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            File::open(&self.0)?.sync_all()
        };
        store().map_err(at(&path))?;
        Ok(secret)
    }

    /// The slot that this secret was issued for.
    pub fn verify(&self, secret: &str) -> Option<u16> {
        let slot = secret.split_once('.')?.0.parse().ok()?;
        let matches = |known: &String| bool::from(known.as_bytes().ct_eq(secret.as_bytes()));
        self.of(slot).iter().any(matches).then_some(slot)
    }

    fn of(&self, slot: u16) -> Vec<String> {
        let text = fs::read_to_string(self.0.join(slot.to_string())).unwrap_or_default();
        let mut lines = text.lines();
        if lines.next() != Some(HEADER) {
            return Vec::new();
        }
        lines.map(str::to_owned).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_lasts_until_its_slot_has_been_given_out_many_times() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Secrets(folder.path().to_owned());
        let first = open().issue(7).unwrap();
        for _ in 1..KEPT_PER_SLOT {
            assert_ne!(open().issue(7).unwrap(), first);
        }
        assert_eq!(open().verify(&first), Some(7));
        open().issue(7).unwrap();
        assert_eq!(open().verify(&first), None);
    }

    #[test]
    fn nothing_else_passes() {
        let folder = tempfile::tempdir().unwrap();
        let secrets = Secrets(folder.path().to_owned());
        let secret = secrets.issue(7).unwrap();
        let other_slot = secret.replacen('7', "8", 1);
        let shorter = &secret[..secret.len() - 1];
        for wrong in ["", "7.", "../7.0", HEADER, other_slot.as_str(), shorter] {
            assert_eq!(secrets.verify(wrong), None, "{wrong}");
        }
    }
}
