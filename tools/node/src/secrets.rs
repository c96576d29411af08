//! The secrets that containers were given, on disk so that they outlast a restart.
//!
//! A secret is `SLOT.RANDOM`, followed by `.SLOT` for each further slot of its container. Each slot
//! has a file: a version line, then its newest secrets.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use subtle::ConstantTimeEq;

use crate::files::{at, remove};

const HEADER: &str = "husk-node secrets 1";
/// A pod's init containers share its slot, and all get their secrets before the first one runs.
const KEPT_PER_SLOT: usize = 8;
/// The containers of one pod get their secrets within this time of each other.
const ADMISSION_TIME: Duration = Duration::from_secs(60);

/// The folder that holds the file of secrets of each slot.
pub struct SecretStore(pub PathBuf);

impl SecretStore {
    /// Makes a secret for a container that has these slots. It is on disk when this returns.
    pub fn issue(&self, slots: &[u16]) -> io::Result<String> {
        let mut random = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut random)?;
        let mut parts: Vec<_> = slots.iter().map(u16::to_string).collect();
        parts.insert(
            parts.len().min(1),
            format!("{:032x}", u128::from_ne_bytes(random)),
        );
        let secret = parts.join(".");
        slots.iter().try_for_each(|slot| self.add(*slot, &secret))?;
        Ok(secret)
    }

    fn add(&self, slot: u16, secret: &str) -> io::Result<()> {
        let mut lines = vec![HEADER.to_owned(), secret.to_owned()];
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
        store().map_err(at(&path))
    }

    /// For a slot that is being allocated: forgets its secrets if they are an earlier pod's, and
    /// returns whether they were.
    pub fn revoke_if_old(&self, slot: u16) -> io::Result<bool> {
        let path = self.0.join(slot.to_string());
        let age = fs::metadata(&path)
            .and_then(|file| file.modified())
            .ok()
            .and_then(|time| time.elapsed().ok());
        let is_old = age.is_some_and(|age| age > ADMISSION_TIME);
        if is_old {
            remove(&path)?;
        }
        Ok(is_old)
    }

    /// The slots that this secret is valid for.
    pub fn verify(&self, secret: &str) -> Vec<u16> {
        let matches = |known: &String| bool::from(known.as_bytes().ct_eq(secret.as_bytes()));
        let mut parts = secret.split('.');
        // Stopping at the first that fails keeps a made-up secret from having many files read.
        (parts.next().into_iter().chain(parts.skip(1)))
            .map_while(|slot| slot.parse().ok())
            .take_while(|slot| self.of(*slot).iter().any(matches))
            .collect()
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
        let open = || SecretStore(folder.path().to_owned());
        let first = open().issue(&[7]).unwrap();
        for _ in 1..KEPT_PER_SLOT {
            assert_ne!(open().issue(&[7]).unwrap(), first);
        }
        assert_eq!(open().verify(&first), [7]);
        open().issue(&[7]).unwrap();
        assert_eq!(open().verify(&first), [0; 0]);
    }

    #[test]
    fn a_secret_has_all_its_containers_slots_until_another_pod_gets_one() {
        let folder = tempfile::tempdir().unwrap();
        let secrets = SecretStore(folder.path().to_owned());
        let secret = secrets.issue(&[7, 2, 9]).unwrap();
        assert!(!secrets.revoke_if_old(9).unwrap());
        assert_eq!(secrets.verify(&secret), [7, 2, 9]);
        assert_eq!(secrets.verify(&format!("{secret}.3")), [0; 0]);

        let earlier = std::time::SystemTime::now() - 2 * ADMISSION_TIME;
        File::open(folder.path().join("9"))
            .unwrap()
            .set_modified(earlier)
            .unwrap();
        assert!(secrets.revoke_if_old(9).unwrap());
        assert_eq!(secrets.verify(&secret), [7, 2]);
    }

    #[test]
    fn nothing_else_passes() {
        let folder = tempfile::tempdir().unwrap();
        let secrets = SecretStore(folder.path().to_owned());
        let secret = secrets.issue(&[7]).unwrap();
        let other_slot = secret.replacen('7', "8", 1);
        let shorter = &secret[..secret.len() - 1];
        for wrong in ["", "7.", "../7.0", HEADER, other_slot.as_str(), shorter] {
            assert_eq!(secrets.verify(wrong), [0; 0], "{wrong}");
        }
    }
}
