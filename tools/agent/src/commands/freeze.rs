//! The `guest-fsfreeze-*` commands.

use std::fs::File;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use protocol::command::{self, Command, FreezeState};

use crate::error::{Context, Result};
use crate::mounts::{self, Mount};
use crate::sys;

/// Any other command might write to a frozen file system, and wait for ever.
const WHILE_FROZEN: [&str; 6] = [
    command::Sync::NAME,
    command::SyncDelimited::NAME,
    command::Ping::NAME,
    command::Info::NAME,
    command::FreezeStatus::NAME,
    command::Thaw::NAME,
];

/// Freezes and thaws the guest's file systems, and remembers which it did last.
#[derive(Default)]
pub struct Freezer {
    frozen: AtomicBool,
    /// A thaw waits for a freeze that is under way, or it would miss some file systems.
    changing: Mutex<()>,
}

impl Freezer {
    pub fn state(&self) -> FreezeState {
        if self.frozen.load(Ordering::Relaxed) {
            FreezeState::Frozen
        } else {
            FreezeState::Thawed
        }
    }

    pub fn forbids(&self, name: &str) -> bool {
        self.state() == FreezeState::Frozen && !WHILE_FROZEN.contains(&name)
    }

    pub fn freeze(&self, only: Option<Vec<String>>) -> Result<u32> {
        let _changing = self.changing.lock().unwrap();
        let wanted = |mount: &&Mount| {
            only.as_ref()
                .is_none_or(|only| only.iter().any(|point| mount.mount_point == **point))
        };
        let mounts = disk_mounts()?;
        let mut count = 0;
        // The newest goes first: it may be a loop device whose file is on an older one.
        for mount in mounts.iter().rev().filter(wanted) {
            match File::open(&mount.mount_point).and_then(|root| sys::set_frozen(&root, true)) {
                Ok(()) => count += 1,
                // It cannot be frozen, or it is a second mount of one that is.
                Err(error)
                    if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EBUSY)) => {}
                Err(error) => {
                    thaw_all(&mounts);
                    return Err(error).context(format!("freeze {:?}", mount.mount_point));
                }
            }
        }
        self.frozen.fetch_or(count > 0, Ordering::Relaxed);
        Ok(count)
    }

    pub fn thaw(&self) -> Result<u32> {
        let _changing = self.changing.lock().unwrap();
        let count = thaw_all(&disk_mounts()?);
        self.frozen.store(false, Ordering::Relaxed);
        Ok(count)
    }
}

fn disk_mounts() -> Result<Vec<Mount>> {
    Ok(mounts::list()?
        .into_iter()
        .filter(mounts::is_on_a_disk)
        .collect())
}

/// Also thaws what an earlier run of the agent froze.
fn thaw_all(mounts: &[Mount]) -> u32 {
    let thaw = |mount: &Mount| {
        File::open(&mount.mount_point).and_then(|root| sys::set_frozen(&root, false))
    };
    mounts
        .iter()
        .map(|mount| u32::from(thaw(mount).is_ok()))
        .sum()
}
