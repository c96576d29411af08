//! The commands that describe the guest: its operating system, host name, file systems and users.

use std::collections::BTreeMap;
use std::fs;
use std::mem::offset_of;
use std::path::Path;

use libc::utmpx;
use serde_json::{Value, json};

use crate::error::Result;
use crate::mounts::{self, Mount};

pub fn os() -> Value {
    let uname = rustix::system::uname();
    let mut info = json!({
        "kernel-release": uname.release().to_string_lossy(),
        "kernel-version": uname.version().to_string_lossy(),
        "machine": uname.machine().to_string_lossy(),
    });
    let release = fs::read("/etc/os-release").or_else(|_| fs::read("/usr/lib/os-release"));
    let reported = [
        "ID",
        "NAME",
        "PRETTY_NAME",
        "VERSION",
        "VERSION_ID",
        "VARIANT",
        "VARIANT_ID",
    ];
    for line in String::from_utf8_lossy(&release.unwrap_or_default()).lines() {
        if let Some((key, value)) = line.trim().split_once('=')
            && reported.contains(&key)
        {
            info[key.to_lowercase().replace('_', "-")] = unquote(value).into();
        }
    }
    info
}

/// Values in `os-release` are quoted as in a shell.
fn unquote(value: &str) -> String {
    let inside = |quote| {
        value
            .strip_prefix(quote)
            .and_then(|rest: &str| rest.strip_suffix(quote))
    };
    if let Some(text) = inside('\'') {
        return text.into();
    }
    let mut characters = inside('"').unwrap_or(value).chars();
    let next = || {
        characters.next().and_then(|c| {
            if c == '\\' {
                characters.next()
            } else {
                Some(c)
            }
        })
    };
    std::iter::from_fn(next).collect()
}

pub fn host_name() -> Value {
    json!({ "host-name": rustix::system::uname().nodename().to_string_lossy() })
}

pub fn filesystems() -> Result<Value> {
    Ok(mounts::list()?
        .iter()
        .filter(|mount| mounts::is_on_a_disk(mount))
        .map(filesystem)
        .collect())
}

fn filesystem(mount: &Mount) -> Value {
    let source_name = mount.source.rsplit('/').next().unwrap_or_default();
    let node = fs::canonicalize(format!("/sys/dev/block/{}", mount.device))
        .or_else(|_| fs::canonicalize(format!("/sys/class/block/{source_name}")))
        .ok();
    let name = node.as_deref().and_then(Path::file_name);
    let name = name.map_or(source_name.into(), |name| name.to_string_lossy());
    let mut info = json!({
        "name": name,
        "mountpoint": mount.mount_point.to_string_lossy(),
        "type": mount.fs_type,
        "disk": Vec::from_iter(node.as_deref().and_then(|node| virtio_disk(node, &name))),
    });
    if let Ok(usage) = rustix::fs::statvfs(&mount.mount_point) {
        let used = usage.f_blocks.saturating_sub(usage.f_bfree);
        info["used-bytes"] = used.saturating_mul(usage.f_frsize).into();
        // As in the stock agent and `df`, the blocks reserved for root do not count.
        info["total-bytes"] = (used + usage.f_bavail)
            .saturating_mul(usage.f_frsize)
            .into();
    }
    info
}

/// Describes the disk under a sysfs node such as
/// `/sys/devices/pci0000:00/0000:00:02.0/virtio1/block/vda/vda1`.
fn virtio_disk(node: &Path, name: &str) -> Option<Value> {
    let (controller, _) = node.to_str()?.rsplit_once("/virtio")?;
    let numbers = controller.rsplit('/').next()?.split([':', '.']);
    let numbers: Option<Vec<_>> = numbers
        .map(|part| i64::from_str_radix(part, 16).ok())
        .collect();
    let [domain, bus, slot, function] = numbers.and_then(|n| n.try_into().ok()).unwrap_or([-1; 4]);
    let mut disk = json!({
        "pci-controller": { "domain": domain, "bus": bus, "slot": slot, "function": function },
        "bus-type": "virtio", "bus": 0, "target": 0, "unit": 0,
        "dev": format!("/dev/{name}"),
    });
    let serial = ["serial", "../serial"]
        .iter()
        .find_map(|at| fs::read_to_string(node.join(at)).ok());
    if let Some(serial) = serial.filter(|serial| !serial.is_empty()) {
        disk["serial"] = serial.into();
    }
    Some(disk)
}

pub fn users() -> Value {
    logins(
        &fs::read("/var/run/utmp")
            .or_else(|_| fs::read("/run/utmp"))
            .unwrap_or_default(),
    )
}

/// Each user once, with the earliest login.
fn logins(utmp: &[u8]) -> Value {
    let mut earliest = BTreeMap::new();
    for record in utmp.chunks_exact(size_of::<utmpx>()) {
        if !record[offset_of!(utmpx, ut_type)..].starts_with(&libc::USER_PROCESS.to_ne_bytes()) {
            continue;
        }
        let name = &record[offset_of!(utmpx, ut_user)..offset_of!(utmpx, ut_host)];
        let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
        // Seconds and microseconds, whose width depends on the architecture.
        let time = &record[offset_of!(utmpx, ut_tv)..offset_of!(utmpx, ut_addr_v6)];
        let (seconds, microseconds) = time.split_at(time.len() / 2);
        let number = |bytes: &[u8]| {
            bytes
                .iter()
                .rfold(0.0, |sum, &byte| sum * 256.0 + f64::from(byte))
        };
        let time = number(seconds) + number(microseconds) / 1e6;
        let first = earliest
            .entry(String::from_utf8_lossy(name))
            .or_insert(time);
        *first = time.min(*first);
    }
    earliest
        .iter()
        .map(|(user, time)| json!({ "user": user, "login-time": time }))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn os_release_values_lose_their_quotes() {
        assert_eq!(unquote(r#""Debian \"12\" \\""#), r#"Debian "12" \"#);
        assert_eq!(unquote(r"'a\b'"), r"a\b");
        assert_eq!(unquote("alpine"), "alpine");
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn a_user_is_listed_once_with_the_first_login() {
        let record = |kind: u8, name: &str, seconds: u32| {
            let mut record = [0; 384];
            record[0] = kind;
            record[44..][..name.len()].copy_from_slice(name.as_bytes());
            record[340..344].copy_from_slice(&seconds.to_le_bytes());
            record[344..348].copy_from_slice(&500_000u32.to_le_bytes());
            record
        };
        let utmp = [
            record(2, "reboot", 1),
            record(7, "web", 900),
            record(7, "web", 700),
        ]
        .concat();
        assert_eq!(
            logins(&utmp),
            json!([{ "user": "web", "login-time": 700.5 }])
        );
    }
}
