//! Parses `/proc/PID/mountinfo`, the table of a process's mounts.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

/// One line of the table.
#[derive(Debug, PartialEq)]
pub struct Mount {
    /// `MAJOR:MINOR`
    pub device: String,
    /// The folder of the file system that is mounted.
    pub root: PathBuf,
    pub mount_point: PathBuf,
    pub read_only: bool,
    pub fs_type: String,
    pub source: String,
    /// The options of the file system itself, separated by commas.
    pub super_options: String,
}

/// The mounts in the order of mounting. It takes bytes, since a path need not be UTF-8.
pub fn parse(table: &[u8]) -> impl DoubleEndedIterator<Item = Mount> {
    table.split(|&byte| byte == b'\n').filter_map(parse_line)
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let path = |field: &[u8]| PathBuf::from(OsString::from_vec(unescape(field)));
    let text = |field: &[u8]| String::from_utf8_lossy(&unescape(field)).into_owned();
    let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
    let [_id, _parent, device, root, mount_point, options, rest @ ..] = &fields[..] else {
        return None;
    };
    // Any number of optional fields come before the dash.
    let dash = rest.iter().position(|field| field == b"-")?;
    let [fs_type, source, super_options, ..] = &rest[dash + 1..] else {
        return None;
    };
    Some(Mount {
        device: text(device),
        root: path(root),
        mount_point: path(mount_point),
        read_only: options.starts_with(b"ro"),
        fs_type: text(fs_type),
        source: text(source),
        super_options: text(super_options),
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
    use std::os::unix::ffi::OsStrExt;

    #[test]
    fn a_mount_point_may_hold_any_byte() {
        let table =
            b"36 35 254:16 /a /my\\040disk\xff\\134040 ro shared:1 master:2 - ext4 /dev/vdb rw\n";
        let mount = super::parse(table).next().unwrap();
        assert_eq!(
            mount.mount_point.as_os_str().as_bytes(),
            b"/my disk\xff\\040"
        );
        assert_eq!((&*mount.fs_type, &*mount.source), ("ext4", "/dev/vdb"));
        assert!(mount.read_only && mount.root.ends_with("a"));
    }

    #[test]
    fn every_line_of_the_real_table_parses() {
        let table = std::fs::read("/proc/self/mountinfo").unwrap();
        let lines = table.iter().filter(|byte| **byte == b'\n').count();
        assert_eq!(super::parse(&table).count(), lines);
    }
}
