//! Where a restored guest's memory comes from, page by page as it is touched.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use serde_json::json;
use spec::{HugePages, MemoryBackendType, SnapshotLoad};
use vm_memory::GuestMemoryBackend;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use crate::arch::Layout;
use crate::error::{Context, Error, Result, ensure};
use crate::host::{Access, Host};
use crate::memory::{Backing, HUGE_PAGE, Memory, PAGE};
use crate::sys;

pub enum MemorySource {
    File(Arc<File>),
    /// Both stay open: if the handler dies, faults must wait rather than be filled with zeroes.
    Handler {
        socket: UnixStream,
        faults: OwnedFd,
    },
}

impl MemorySource {
    pub(super) fn open(host: &Host, request: &SnapshotLoad) -> Result<Self> {
        let (kind, path) = match (&request.mem_file_path, &request.mem_backend) {
            (Some(path), None) => (MemoryBackendType::File, path),
            (None, Some(backend)) => (backend.backend_type, &backend.backend_path),
            _ => {
                return Err(Error::new(
                    "give exactly one of mem_backend and mem_file_path",
                ));
            }
        };
        Ok(match kind {
            MemoryBackendType::File => {
                let path = super::replace::matching_memory(path, &request.snapshot_path);
                Self::File(Arc::new(host.open(&path, Access::Read)?))
            }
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

    pub fn backing(&self, layout: &Layout) -> Result<Backing> {
        let Self::File(file) = self else {
            return Ok(Backing::Zeroes);
        };
        let needed: u64 = layout
            .regions()
            .iter()
            .map(|region| region.end - region.start)
            .sum();
        let found = file.as_ref().seek(SeekFrom::End(0))?;
        ensure!(
            found == needed,
            "the memory file has {found} bytes, not {needed}: it is truncated, or another VM's"
        );
        Ok(Backing::Snapshot(file.clone()))
    }

    /// Tells a handler, in Firecracker's words, which addresses hold which part of the file.
    pub fn attach(&self, memory: &Memory, config: &spec::MachineConfig) -> Result<()> {
        let Self::Handler { socket, faults } = self else {
            return Ok(());
        };
        let page_size = if config.huge_pages == HugePages::Hugetlb2M {
            HUGE_PAGE
        } else {
            PAGE
        };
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
}
