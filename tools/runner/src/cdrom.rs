//! Changes the disc in a running VM's CD-ROM drive.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use client::Client;
use spec::{ErrorKind, Medium, Unplug, VmConfig};

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// The id of the CD-ROM drive that the user named, or else of the VM's only one.
pub fn find_drive(config: &VmConfig, wanted: Option<&str>) -> Result<String> {
    let drives = config.drives.iter().filter(|drive| drive.cdrom);
    let ids = Vec::from_iter(drives.map(|drive| &*drive.drive_id));
    ensure!(
        !ids.is_empty(),
        "the VM has no CD-ROM drive; `husk attach --cdrom` adds one"
    );
    let all = ids.join(", ");
    match (wanted, &ids[..]) {
        (Some(id), _) if ids.contains(&id) => Ok(id.into()),
        (Some(id), _) => bail!("the VM has no CD-ROM drive {id}; it has {all}"),
        (None, &[only]) => Ok(only.into()),
        (None, _) => bail!("the VM has several CD-ROM drives ({all}); choose one with --id"),
    }
}

/// Has the drive `id` hold `medium`. A guest that has locked the tray is asked to open it, and
/// `wait` says how long it has for that, and whether the disc is then taken anyway.
pub fn change(api: &Client, id: &str, mut medium: Medium, wait: Unplug) -> Result<()> {
    let (start, timeout) = (
        Instant::now(),
        Duration::from_millis(wait.timeout_ms.unwrap_or(0)),
    );
    loop {
        let is_last_try = start.elapsed() >= timeout;
        medium.force = is_last_try && wait.force;
        match api.put(&format!("/drives/{id}/medium"), &medium) {
            Err(error) if error.kind() == Some(ErrorKind::Busy) && !is_last_try => {
                thread::sleep(RETRY_INTERVAL);
            }
            outcome => return Ok(outcome.map(drop)?),
        }
    }
}
