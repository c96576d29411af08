//! Finds out whether a disk's files can do without the page cache.

use std::fs::File;
use std::io::{Seek, SeekFrom};

use rustix::fs::{AtFlags, OFlags, StatxFlags, fcntl_getfl, fcntl_setfl, statx};
use spec::{DiskFormat, Drive};

use super::SECTOR;
use crate::passed_fds::PassedFds;

/// What the VMM assumes where the kernel does not say.
const DEFAULT_ALIGNMENT: u64 = 4096;

/// Has `drive` use the page cache after all if the VMM would refuse it direct I/O.
pub fn fall_back_if_needed(drive: &mut Drive, fds: &PassedFds) {
    if let Some(obstacle) = drive.direct.then(|| obstacle(drive, fds)).flatten() {
        log::warn!("{} uses the host's page cache: {obstacle}", drive.drive_id);
        drive.direct = false;
    }
}

fn obstacle(drive: &Drive, fds: &PassedFds) -> Option<String> {
    let top = drive.path_on_host.as_ref()?;
    let backing = drive.backing.iter();
    let below = backing.flat_map(|image| image.data_file.iter().chain([&image.path]));
    let mut names = [top].into_iter().chain(&drive.data_file).chain(below);
    if let Some(name) = names.find(|name| !fds.get(name).is_some_and(allows_direct_io)) {
        return Some(format!("the file system of {name} has no direct I/O"));
    }
    let mut file = fds.get(top)?;
    let (size, alignment) = (file.seek(SeekFrom::End(0)).ok()?, alignment(file));
    let is_written_in_place = drive.format == DiskFormat::Raw && !drive.read_only();
    (is_written_in_place && !size.is_multiple_of(alignment))
        .then(|| format!("the size of {top} is not a multiple of {alignment}"))
}

fn allows_direct_io(file: &File) -> bool {
    let tried = fcntl_getfl(file).and_then(|flags| {
        fcntl_setfl(file, flags | OFlags::DIRECT)?;
        fcntl_setfl(file, flags)
    });
    tried.is_ok()
}

fn alignment(file: &File) -> u64 {
    let stat = statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    stat.map(|stat| stat.stx_dio_offset_align.max(stat.stx_dio_mem_align).into())
        .filter(|alignment| *alignment >= SECTOR)
        .unwrap_or(DEFAULT_ALIGNMENT)
}
