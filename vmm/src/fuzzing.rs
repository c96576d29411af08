//! The parts of a boot that need no KVM, for the fuzz targets.

use std::fs::File;
use std::ops::Range;

use devices::GuestRam;
use spec::VmConfig;

use crate::arch::{self, Layout};
use crate::error::Result;

/// Panics unless the regions of a valid configuration are in order and apart.
pub fn lay_out(config: &VmConfig) {
    let regions = Layout::new(config, None).regions();
    assert!(regions.is_sorted_by(|low, high| low.start < low.end && low.end <= high.start));
}

pub fn load_kernel(image: File, initrd: File, map: fn(&[Range<u64>]) -> GuestRam) -> Result<()> {
    let layout = Layout::new(&VmConfig::default(), None);
    arch::load_kernel(&layout, &map(&layout.ram), image, Some(initrd), "").map(drop)
}
