//! The guest's mount table.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use crate::error::{Context, Result};

#[derive(Debug, PartialEq)]
pub struct Mount {
    /// `MAJOR:MINOR`
    pub device: String,
    pub point: PathBuf,
    pub kind: String,
    pub source: String,
}

impl Mount {
    /// Btrfs has a device number of the kind that virtual file systems have.
    pub fn is_on_a_disk(&self) -> bool {
        !self.device.starts_with("0:") || self.kind == "btrfs"
    }
}

/// Every mount, in the order of mounting.
pub fn list() -> Result<Vec<Mount>> {
    let table = std::fs::read("/proc/self/mountinfo").cannot("read the mount table")?;
    Ok(table
        .split(|&byte| byte == b'\n')
        .filter_map(parse)
        .collect())
}

fn parse(line: &[u8]) -> Option<Mount> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(&unescape(bytes)).into_owned();
    let mut fields = line.split(|&byte| byte == b' ');
    let device = text(fields.nth(2)?);
    let point = OsString::from_vec(unescape(fields.nth(1)?)).into();
    fields.find(|field| field == b"-")?;
    Some(Mount {
        device,
        point,
        kind: text(fields.next()?),
        source: text(fields.next()?),
    })
}

/// The kernel writes white space and backslashes as `\ooo`.
fn unescape(mut field: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    loop {
        let (byte, rest) = match field {
            [
                b'\\',
                a @ b'0'..=b'3',
                b @ b'0'..=b'7',
                c @ b'0'..=b'7',
                rest @ ..,
            ] => ((a & 7) << 6 | (b & 7) << 3 | c & 7, rest),
            [byte, rest @ ..] => (*byte, rest),
            [] => return bytes,
        };
        bytes.push(byte);
        field = rest;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mount_point_may_hold_spaces() {
        let line =
            br"36 35 254:16 / /mnt/my\040disk rw,noatime shared:1 master:2 - ext4 /dev/vdb rw";
        let mount = super::parse(line).unwrap();
        assert_eq!(mount.point.to_str(), Some("/mnt/my disk"));
        assert_eq!((&*mount.kind, &*mount.source), ("ext4", "/dev/vdb"));
        assert!(mount.is_on_a_disk());
    }
}
