//! virtio-balloon, with statistics and free-page reporting.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use vm_memory::GuestAddress;

use super::poller::Poller;
use super::worker::{Backend, Worker};
use super::{DeviceCapabilities, DeviceContext, DeviceError, VirtioDevice, Virtqueue, has_feature};
use crate::bus::value_of;
use crate::state::{State, Versioned};
use crate::{Buffers, GuestRam, sys};

const F_STATS: u32 = 1;
const F_DEFLATE_ON_OOM: u32 = 2;
const F_REPORTING: u32 = 5;

const PAGE: usize = 4096;
const PAGES_PER_MIB: u32 = 256;
/// Far more than a driver puts in one request.
const MAX_REQUEST_LEN: usize = 64 << 10;

/// The API's name for each statistic, indexed by its tag in the virtio specification.
const STATISTICS: [&str; 16] = [
    "swap_in",
    "swap_out",
    "major_faults",
    "minor_faults",
    "free_memory",
    "total_memory",
    "available_memory",
    "disk_caches",
    "hugetlb_allocations",
    "hugetlb_failures",
    "oom_kill",
    "alloc_stall",
    "async_scan",
    "direct_scan",
    "async_reclaim",
    "direct_reclaim",
];

/// The saved state of a [`Balloon`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct BalloonState {
    actual_pages: u32,
}

impl Versioned for BalloonState {}

/// A device through which the guest gives memory back to the host.
pub struct Balloon {
    worker: Worker<BalloonBackend>,
    context: Arc<DeviceContext>,
    settings: spec::Balloon,
    actual_pages: u32,
}

impl Balloon {
    pub fn new(
        context: Arc<DeviceContext>,
        config: spec::Balloon,
        saved: Option<BalloonState>,
    ) -> io::Result<Self> {
        let backend = BalloonBackend {
            interval: interval(&config),
            ..BalloonBackend::default()
        };
        let worker = Worker::spawn(&context, context.name.clone(), backend)?;
        let actual_pages = saved.map_or(0, |saved| saved.actual_pages);
        Ok(Self {
            worker,
            context,
            settings: config,
            actual_pages,
        })
    }

    /// Takes a new target and polling interval.
    pub fn update(&mut self, config: spec::Balloon) {
        self.settings = config;
        self.worker
            .post(move |backend, _| backend.interval = interval(&config));
        self.context.config_changed();
    }

    pub fn statistics(&self) -> io::Result<spec::BalloonStats> {
        Ok(spec::BalloonStats {
            target_pages: self.target_pages(),
            actual_pages: self.actual_pages,
            target_mib: self.settings.amount_mib,
            actual_mib: self.actual_pages / PAGES_PER_MIB,
            guest: self.worker.call(|backend, _| backend.statistics.clone())?,
        })
    }

    fn target_pages(&self) -> u32 {
        self.settings.amount_mib.saturating_mul(PAGES_PER_MIB)
    }
}

fn interval(config: &spec::Balloon) -> Duration {
    Duration::from_secs(config.stats_polling_interval_s.into())
}

impl VirtioDevice for Balloon {
    fn capabilities(&self) -> DeviceCapabilities {
        let stats = u64::from(self.settings.stats_polling_interval_s != 0);
        let reporting = u64::from(self.settings.free_page_reporting);
        let deflate_on_oom = u64::from(self.settings.deflate_on_oom);
        let features =
            stats << F_STATS | deflate_on_oom << F_DEFLATE_ON_OOM | reporting << F_REPORTING;
        DeviceCapabilities::new(
            VIRTIO_ID_BALLOON,
            features,
            vec![256; (2 + stats + reporting) as usize],
        )
    }

    fn config(&self) -> Vec<u8> {
        [self.target_pages(), self.actual_pages, 0, 0]
            .map(u32::to_le_bytes)
            .concat()
    }

    fn write_config(&mut self, offset: u64, data: &[u8]) {
        if (offset, data.len()) == (4, 4) {
            self.actual_pages = value_of(data) as u32;
        }
    }

    fn start(&mut self, features: u64, queues: Vec<Virtqueue>) {
        self.worker.start(features, queues);
    }

    fn stop(&mut self) -> Vec<Virtqueue> {
        self.worker.stop()
    }

    fn reset(&mut self) {
        self.actual_pages = 0;
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        state.put(
            id,
            &BalloonState {
                actual_pages: self.actual_pages,
            },
        );
        Ok(())
    }
}

/// Frees the pages that the guest names, and collects its statistics.
#[derive(Default)]
struct BalloonBackend {
    features: u64,
    interval: Duration,
    statistics: BTreeMap<String, u64>,
    /// The driver's statistics buffer, and when it came. Giving it back asks for fresh figures.
    held: Option<(u16, Instant)>,
}

impl BalloonBackend {
    fn poll_statistics(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        let due = self.deadline().is_some_and(|due| due <= Instant::now());
        if let Some((head, _)) = self.held.take_if(|_| due) {
            queue.complete(head, 0)?;
        }
        if self.held.is_none()
            && let Some(chain) = queue.pop()?
        {
            for entry in chain.readable.to_vec(MAX_REQUEST_LEN).chunks_exact(10) {
                if let Some(name) = STATISTICS.get(value_of(&entry[..2]) as usize) {
                    self.statistics
                        .insert((*name).into(), value_of(&entry[2..]));
                }
            }
            self.held = Some((chain.head, Instant::now()));
        }
        Ok(())
    }
}

fn release_listed(ram: &GuestRam, list: &Buffers<'_>) {
    let mut pages: Vec<_> = list
        .to_vec(MAX_REQUEST_LEN)
        .chunks_exact(4)
        .map(value_of)
        .collect();
    pages.sort_unstable();
    for run in pages.chunk_by(|page, next| page + 1 == *next) {
        let start = GuestAddress(run[0] * PAGE as u64);
        if let Err(error) = sys::release_guest_pages(ram, start, run.len() * PAGE) {
            log::warn!("cannot free the ballooned pages at {:#x}: {error}", start.0);
        }
    }
}

impl Backend for BalloonBackend {
    fn start(&mut self, features: u64, _: &mut [Virtqueue]) -> Result<(), DeviceError> {
        self.features = features;
        Ok(())
    }

    fn process(&mut self, queues: &mut [Virtqueue], _: &mut Poller) -> Result<(), DeviceError> {
        let ram = queues[0].ram.clone();
        // One request can be thousands of system calls, so each has a round to itself.
        if let Some(chain) = queues[0].pop()? {
            release_listed(&ram, &chain.readable);
            queues[0].complete(chain.head, 0)?;
            queues[0].end_round();
        }
        // Deflated pages come back when the guest touches them.
        while let Some(chain) = queues[1].pop()? {
            queues[1].complete(chain.head, 0)?;
        }
        // A queue has a number only if its feature was accepted.
        let has_statistics = has_feature(self.features, F_STATS);
        if has_statistics {
            self.poll_statistics(&mut queues[2])?;
        }
        if has_feature(self.features, F_REPORTING) {
            let reports = &mut queues[2 + usize::from(has_statistics)];
            if let Some(chain) = reports.pop()? {
                reports.end_round();
                for (start, len) in chain.writable.guest_ranges() {
                    if let Err(error) = sys::release_guest_pages(&ram, start, len / PAGE * PAGE) {
                        log::warn!("cannot free the reported pages at {:#x}: {error}", start.0);
                    }
                }
                reports.complete(chain.head, 0)?;
            }
        }
        Ok(())
    }

    fn stop(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        if self.held.take().is_some() {
            queues[2].put_back(1);
        }
        Ok(())
    }

    fn deadline(&self) -> Option<Instant> {
        self.held.map(|(_, since)| since + self.interval)
    }
}
