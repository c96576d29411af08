//! virtio-pmem: a host file in the guest's address space, and a queue to flush it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;

use super::poller::Poller;
use super::worker::{Backend, Worker};
use super::{DeviceCapabilities, DeviceContext, DeviceError, VirtioDevice, Virtqueue};
use crate::flush::Flusher;
use crate::rate::Limiter;
use crate::state::{State, Versioned};
use crate::thread::ThreadRole;

const FLUSH: u32 = 0;

/// The saved state of a [`Pmem`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct PmemState {
    /// Where the guest has the file.
    pub addresses: Range<u64>,
}

impl Versioned for PmemState {}

/// A persistent memory device. The guest reads and writes the mapped file directly, and uses the
/// queue only to flush it.
pub struct Pmem {
    worker: Worker<PmemBackend>,
    addresses: Range<u64>,
}

impl Pmem {
    /// The caller has mapped `file` at `addresses`.
    pub fn new(
        context: Arc<DeviceContext>,
        config: &spec::Pmem,
        file: File,
        addresses: Range<u64>,
        saved: Option<PmemState>,
    ) -> io::Result<Self> {
        if saved.is_some_and(|saved| saved.addresses != addresses) {
            return Err(io::Error::other(
                "its file is not of the size that it had when saved",
            ));
        }
        let len = (addresses.end - addresses.start) as usize;
        let backend = PmemBackend {
            file,
            len,
            is_read_only: config.read_only,
            flusher: Flusher::default(),
            limiter: Limiter::new(config.rate_limiter),
        };
        Ok(Self {
            worker: Worker::spawn(&context, context.name.clone(), backend)?,
            addresses,
        })
    }

    pub fn set_rate_limit(&self, limit: Option<spec::RateLimiter>) {
        self.worker
            .post(move |backend, _| backend.limiter = Limiter::new(limit));
    }
}

impl VirtioDevice for Pmem {
    fn capabilities(&self) -> DeviceCapabilities {
        DeviceCapabilities::new(VIRTIO_ID_PMEM, 0, vec![256])
    }

    fn config(&self) -> Vec<u8> {
        let Range { start, end } = self.addresses;
        [start, end - start].map(u64::to_le_bytes).concat()
    }

    fn start(&mut self, features: u64, queues: Vec<Virtqueue>) {
        self.worker.start(features, queues);
    }

    fn stop(&mut self) -> Vec<Virtqueue> {
        self.worker.stop()
    }

    fn reset(&mut self) {}

    fn flush(&self) -> io::Result<()> {
        self.worker.call(|backend, _| backend.flush())?
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        self.flush()?;
        state.put(
            id,
            &PmemState {
                addresses: self.addresses.clone(),
            },
        );
        Ok(())
    }
}

struct PmemBackend {
    file: File,
    len: usize,
    is_read_only: bool,
    flusher: Flusher,
    limiter: Limiter,
}

impl PmemBackend {
    fn flush(&mut self) -> io::Result<()> {
        // Its file may be on a file system that cannot flush at all, such as squashfs.
        if self.is_read_only {
            return Ok(());
        }
        self.flusher.flush(&self.file)
    }
}

impl Backend for PmemBackend {
    const ROLE: ThreadRole = ThreadRole::Disk;

    fn process(&mut self, queues: &mut [Virtqueue], _: &mut Poller) -> Result<(), DeviceError> {
        while self.limiter.admits()
            && let Some(chain) = queues[0].pop()?
        {
            let flushed = chain.readable.read_value(0) == Some(FLUSH) && self.flush().is_ok();
            self.limiter.charge(self.len);
            let result: i32 = if flushed { 0 } else { -1 };
            let written = chain.writable.write(0, &result.to_le_bytes());
            queues[0].complete(chain.head, written)?;
        }
        Ok(())
    }

    fn deadline(&self) -> Option<Instant> {
        self.limiter.deadline()
    }
}

#[test]
fn a_failed_flush_is_remembered_and_a_read_only_file_needs_none() {
    let cannot_flush = |is_read_only| PmemBackend {
        file: File::open("/dev/null").unwrap(),
        len: 0,
        is_read_only,
        flusher: Flusher::default(),
        limiter: Limiter::new(None),
    };
    cannot_flush(true).flush().unwrap();
    let mut backend = cannot_flush(false);
    backend.flush().unwrap_err();
    backend.file = tempfile::tempfile().unwrap();
    backend.flush().unwrap_err();
}
