//! Where a restored guest's memory comes from, page by page as it is touched.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::mm::Advice;
use serde_json::json;
use spec::{HugePages, MemoryBackendType};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::{Backing, HUGE_PAGE, Mapping, Memory, PAGE, shared};
use crate::error::{Context, Result, ensure};
use crate::host::{Access, HostResources};
use crate::sys;

/// For each region. A hole takes two of the 65,530 mappings that Linux allows a process by default.
const MAX_HOLES: usize = 6000;
/// About how many places of a region's file are looked at for holes.
const MAX_SEEKS: usize = 512;

/// Where the pages of a restored guest are until it touches them.
pub enum MemorySource {
    File(Arc<File>),
    /// Both stay open: if the handler dies, faults must wait rather than be filled with zeroes.
    Handler {
        socket: UnixStream,
        faults: OwnedFd,
    },
}

impl MemorySource {
    pub fn open(host: &HostResources, kind: MemoryBackendType, path: &str) -> Result<Self> {
        Ok(match kind {
            MemoryBackendType::File => Self::File(Arc::new(host.open(path, Access::Read)?)),
            MemoryBackendType::Uffd => {
                let device = host.open("/dev/userfaultfd", Access::ReadWrite).ok();
                let faults = sys::userfaultfd(device).context("cannot make a userfaultfd")?;
                Self::Handler {
                    socket: host.connect(path)?,
                    faults,
                }
            }
        })
    }

    pub fn backing(&self, regions: &[Range<u64>], is_shared: bool) -> Result<Backing> {
        let Self::File(file) = self else {
            // The handler would not hear of the pages that another process touches first.
            ensure!(
                !is_shared,
                Unsupported: "shared memory cannot come from a page fault handler; use the File back end"
            );
            return Ok(Backing::Zeroes);
        };
        let needed: u64 = regions.iter().map(|region| region.end - region.start).sum();
        let found = file.as_ref().seek(SeekFrom::End(0))?;
        ensure!(
            found == needed,
            "the memory file has {found} bytes, not {needed}: it is truncated, or another VM's"
        );
        Ok(match is_shared {
            true => Backing::Shared,
            false => Backing::Snapshot(file.clone()),
        })
    }

    /// Connects freshly mapped memory to its source, before anything has touched it.
    pub fn attach(&self, memory: &Memory, config: &spec::MachineConfig) -> Result<()> {
        let (mut external, mut offset) = (BTreeMap::new(), 0);
        for region in memory.ram.iter() {
            let ranges = match self {
                Self::File(file) if memory.is_shared() => {
                    shared::fill(region, file, offset).context("cannot read the memory file")?;
                    Vec::new()
                }
                Self::File(file) => unmap_holes(file, offset, region, config.huge_pages)
                    .context("cannot map the memory file")?,
                Self::Handler { .. } => std::iter::once(0..region.size()).collect(),
            };
            external.insert(region.start_addr(), ranges);
            offset += region.len();
        }
        // The next diff holds what changes from here on, and not what was just copied in.
        memory.dirty.take();
        memory.set_external_ranges(external);
        match self {
            Self::File(_) => Ok(()),
            Self::Handler { socket, faults } => {
                register_with_handler(socket, faults, memory, config)
            }
        }
    }
}

/// Puts anonymous memory where the file has holes, and returns the ranges that still map the file.
///
/// Touching a hole through a mapping makes the kernel allocate a page for the file, which on a full
/// tmpfs is fatal. And a later snapshot can learn cheaply which anonymous pages are untouched.
fn unmap_holes(
    file: &File,
    offset: u64,
    mapping: &Mapping,
    huge_pages: HugePages,
) -> io::Result<Vec<Range<usize>>> {
    let advice = match huge_pages {
        HugePages::Transparent => Advice::LinuxHugepage,
        // Or a clone would take 2 MiB of its own for each page that it touches.
        _ => Advice::LinuxNoHugepage,
    };
    let mut holes = find_holes(file, offset, mapping.size())?;
    if holes.len() > MAX_HOLES {
        holes.sort_unstable_by_key(|hole| Reverse(hole.len()));
        holes.truncate(MAX_HOLES);
        holes.sort_unstable_by_key(|hole| hole.start);
    }
    let (mut mapped, mut start) = (Vec::new(), 0);
    for hole in holes {
        mapped.push(start..hole.start);
        start = hole.end;
        sys::map_zeroes_over(mapping, hole, advice)?;
    }
    mapped.push(start..mapping.size());
    mapped.retain(|range| !range.is_empty());
    Ok(mapped)
}

/// The holes in the `len` bytes of `file` from `offset`, counted from there.
fn find_holes(file: &File, offset: u64, len: usize) -> io::Result<Vec<Range<usize>>> {
    // Elsewhere than on tmpfs, a small hole only costs page cache. Skipping those keeps a restore
    // to a bounded number of system calls.
    let on_tmpfs = rustix::fs::fstatfs(file)?.f_type == libc::TMPFS_MAGIC;
    let unit = match on_tmpfs {
        true => PAGE,
        false => (len / MAX_SEEKS).next_power_of_two().max(HUGE_PAGE),
    };
    let seek = |to| rustix::fs::seek(file, to).map(|found| len.min((found - offset) as usize));
    let (mut holes, mut start) = (Vec::new(), 0);
    while start < len {
        let data = match seek(rustix::fs::SeekFrom::Data(offset + start as u64)) {
            Ok(data) => data,
            Err(Errno::NXIO) => len,
            // A block device cannot say where its data is.
            Err(_) => break,
        };
        let end = if data == len { len } else { data / unit * unit };
        if start < end {
            holes.push(start..end);
        }
        start = end + unit;
        if on_tmpfs && data < len {
            let next_hole = seek(rustix::fs::SeekFrom::Hole(offset + data as u64))?;
            start = start.max(next_hole.next_multiple_of(unit));
        }
    }
    Ok(holes)
}

/// Tells a handler, in Firecracker's words, which addresses hold which part of the file.
fn register_with_handler(
    socket: &UnixStream,
    faults: &OwnedFd,
    memory: &Memory,
    config: &spec::MachineConfig,
) -> Result<()> {
    let page_size = (config.huge_pages.hugetlb_mib()).map_or(PAGE, |mib| (mib as usize) << 20);
    let (mut regions, mut offset) = (Vec::new(), 0);
    for region in memory.ram.iter() {
        sys::register_missing_pages(faults, region)
            .context("cannot hand guest memory to the userfaultfd")?;
        regions.push(json!({
            "base_host_virt_addr": region.as_ptr() as u64,
            "size": region.size(),
            "offset": offset,
            "page_size": page_size,
            // Despite its name, older handlers expect bytes in it.
            "page_size_kib": page_size,
        }));
        offset += region.size();
    }
    let message = json!(regions).to_string();
    socket
        .send_with_fd(message.as_bytes(), faults.as_raw_fd())
        .map(drop)
        .context("cannot reach the page fault handler")
}
