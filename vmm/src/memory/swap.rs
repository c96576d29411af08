//! Tells whether any of guest memory may be in swap.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::host::{Access, HostResources};

/// Checks for pages of this process that are in swap.
pub struct SwapCheck {
    /// Absent in a jail, which has no `/proc`, unless it was lent.
    summary: Option<File>,
}

impl SwapCheck {
    pub fn new(host: &HostResources) -> Self {
        Self {
            summary: host.open(spec::MEMORY_SUMMARY, Access::Read).ok(),
        }
    }

    /// It errs towards yes.
    pub fn may_have_swapped(&self) -> bool {
        let system = rustix::system::sysinfo();
        system.freeswap != system.totalswap && self.own_swap_kib() != Some(0)
    }

    /// `VmSwap` in `/proc/self/status` would not do: it is an estimate, which can wrongly be zero.
    fn own_swap_kib(&self) -> Option<u64> {
        let mut buffer = [0; 4096];
        let len = self.summary.as_ref()?.read_at(&mut buffer, 0).ok()?;
        let (_, rest) = str::from_utf8(&buffer[..len]).ok()?.split_once("\nSwap:")?;
        rest.split_once(" kB")?.0.trim().parse().ok()
    }
}
