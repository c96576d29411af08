//! The little that the VMM needs to know of OVMF's variable store.

use std::fs::File;

use devices::flash::VariableFile;

use crate::error::{Context, Result, ensure};

/// The GUID that marks a firmware volume as the variable store.
const STORE_GUID: [u8; 16] = *b"\x8d\x2b\xf1\xff\x96\x76\x8b\x4c\xa9\x85\x27\x47\x07\x5b\x4f\x50";
const STORE_HEADER_LEN: usize = 28;
const VARIABLE_HEADER_LEN: usize = 60;
const VARIABLE_START: usize = 0x55aa;
const STATE_ADDED: u8 = 0x3f;

fn number(bytes: &[u8], at: usize, len: usize) -> Option<usize> {
    let digits = bytes.get(at..)?.get(..len)?.iter().rev();
    Some(digits.fold(0, |value, byte| value << 8 | usize::from(*byte)))
}

/// The length of the firmware volume at the start of `bytes`, if there is one.
pub fn volume_len(bytes: &[u8]) -> Option<usize> {
    number(bytes, 32, 8).filter(|len| bytes.get(40..44) == Some(b"_FVH") && *len <= bytes.len())
}

/// The same, if that volume is a variable store.
pub fn store_len(bytes: &[u8]) -> Option<usize> {
    volume_len(bytes).filter(|_| bytes[16..32] == STORE_GUID)
}

/// Secure Boot is on once the store has a platform key.
fn has_platform_key(store: &[u8]) -> bool {
    let search = || {
        let mut at = number(store, 48, 2)? + STORE_HEADER_LEN;
        while number(store, at, 2)? == VARIABLE_START {
            let (name_len, data_len) = (number(store, at + 36, 4)?, number(store, at + 40, 4)?);
            let name = store.get(at + VARIABLE_HEADER_LEN..)?.get(..name_len)?;
            if name == b"P\0K\0\0\0" && store[at + 2] == STATE_ADDED {
                return Some(());
            }
            at += (VARIABLE_HEADER_LEN + name_len + data_len).next_multiple_of(4);
        }
        None
    };
    search().is_some()
}

/// Opens the file that keeps the variables, and gives what it holds. A new one gets `initial`.
pub fn open_variable_file(
    name: &str,
    file: File,
    initial: &[u8],
    is_incoming: bool,
) -> Result<(VariableFile, Vec<u8>)> {
    let (file, contents) = VariableFile::open(name, file, initial, is_incoming)
        .context(format_args!("cannot keep the UEFI variables in {name:?}"))?;
    ensure!(
        store_len(&contents) == Some(contents.len()),
        "{name:?} does not hold UEFI variables"
    );
    if has_platform_key(initial) && !has_platform_key(&contents) {
        log::warn!("Secure Boot is off, because {name:?} has no keys; a new file would get them");
    }
    Ok((file, contents))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_debians_templates_only_those_for_secure_boot_have_a_platform_key() {
        for (name, expected) in [("VARS_4M", false), ("VARS_4M.ms", true)] {
            let store = std::fs::read(format!("/usr/share/OVMF/OVMF_{name}.fd"));
            let store = store.expect("this test needs Debian's package ovmf");
            assert_eq!(store_len(&store), Some(store.len()));
            assert_eq!(has_platform_key(&store), expected, "{name}");
        }
    }
}
