//! virtio-blk.

mod queue;
mod request;
mod vhost_user;

use std::io;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use queue::BlockQueue;
use request::{MAX_RANGE_SECTORS, MAX_SEGMENT_LEN};
pub use vhost_user::VhostUserBlock;

use super::drive::{self, DriveQueue, ImageDrive};
use super::worker::Worker;
use super::{DeviceCapabilities, DeviceContext, VirtioDevice, Virtqueue, features, has_feature};
use crate::disk::{Image, SECTOR};
use crate::lock;
use crate::rate::Limiter;
use crate::state::{State, Versioned};

const QUEUE_SIZE: u16 = 256;
const CONFIG_LEN: usize = 60;
const CONFIG_QUEUE_COUNT: usize = 34;

/// The saved state of a [`Block`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockState {
    sectors: u64,
    max_segment_len: u32,
}

impl Versioned for BlockState {}

/// A disk served from an image, with a worker thread for each queue.
pub struct Block {
    // Declared first, so that I/O has ended before the image's locks go.
    workers: Vec<Worker<BlockQueue>>,
    image: Image,
    context: Arc<DeviceContext>,
    limiter: Arc<Mutex<Limiter>>,
    features: u64,
    /// A restored guest goes on seeing the limit that it booted with.
    max_segment_len: u32,
    use_ring: bool,
}

impl Block {
    pub fn new(
        context: Arc<DeviceContext>,
        config: &spec::Drive,
        image: Image,
        saved: Option<BlockState>,
    ) -> io::Result<Self> {
        let sectors = image.disk.size() / SECTOR;
        let max_segment_len = saved
            .as_ref()
            .map_or(MAX_SEGMENT_LEN, |saved| saved.max_segment_len);
        if let Some(saved) = saved.filter(|saved| saved.sectors != sectors) {
            let was = saved.sectors;
            return Err(io::Error::other(format!(
                "it has {sectors} sectors, but had {was} when saved"
            )));
        }

        let queues = config.num_queues.unwrap_or(1);
        let offers = [
            (VIRTIO_BLK_F_SIZE_MAX, true),
            (VIRTIO_BLK_F_SEG_MAX, true),
            (VIRTIO_BLK_F_FLUSH, drive::has_cache(config)),
            (VIRTIO_BLK_F_MQ, queues > 1),
            (VIRTIO_BLK_F_RO, config.read_only()),
            (VIRTIO_BLK_F_DISCARD, !config.read_only()),
            (VIRTIO_BLK_F_WRITE_ZEROES, !config.read_only()),
        ];
        let offered: Vec<_> = offers
            .iter()
            .filter(|offer| offer.1)
            .map(|offer| offer.0)
            .collect();
        let limiter = Arc::new(Mutex::new(Limiter::new(config.rate_limiter)));
        let spawn = |index| {
            let disk = image.disk.clone();
            let drive = DriveQueue::new(context.clone(), config, disk, limiter.clone())?;
            let backend = BlockQueue::new(drive, config);
            Worker::spawn(&context, format!("{}.{index}", context.name), backend)
        };
        let workers = (0..queues).map(spawn).collect::<io::Result<_>>()?;
        let (features, use_ring) = (features(&offered), drive::uses_ring(config));
        Ok(Self {
            workers,
            image,
            context,
            limiter,
            features,
            max_segment_len,
            use_ring,
        })
    }
}

impl ImageDrive for Block {
    fn set_rate_limit(&self, limit: Option<spec::RateLimiter>) {
        *lock(&self.limiter) = Limiter::new(limit);
        self.workers
            .iter()
            .for_each(|worker| worker.post(|_, _| ()));
    }

    fn grow(&self, size: Option<u64>) -> io::Result<()> {
        let before = self.image.disk.size();
        if self.image.disk.grow(size)? != before {
            self.context.config_changed();
        }
        Ok(())
    }

    fn replace(&mut self, mut image: Image) -> io::Result<()> {
        let engine = |_| drive::new_engine(&image, self.use_ring);
        let engines: Vec<_> = self.workers.iter().map(engine).collect::<io::Result<_>>()?;
        image.locks.take_over_from(&mut self.image.locks)?;
        for (worker, engine) in self.workers.iter().zip(engines) {
            worker.call(|queue, poller| queue.drive.set_engine(engine, poller))??;
        }
        self.image = image;
        self.context.config_changed();
        Ok(())
    }
}

impl VirtioDevice for Block {
    fn capabilities(&self) -> DeviceCapabilities {
        DeviceCapabilities::new(
            VIRTIO_ID_BLOCK,
            self.features,
            vec![QUEUE_SIZE; self.workers.len()],
        )
    }

    fn image(&mut self) -> Option<&mut Image> {
        Some(&mut self.image)
    }

    fn config(&self) -> Vec<u8> {
        let mut config = vec![0; CONFIG_LEN];
        let mut set =
            |offset: usize, bytes: &[u8]| config[offset..][..bytes.len()].copy_from_slice(bytes);
        set(0, &(self.image.disk.size() / SECTOR).to_le_bytes());
        set(8, &self.max_segment_len.to_le_bytes());
        // Segments in a request, beside its header and status.
        set(12, &(QUEUE_SIZE - 2).to_le_bytes());
        set(
            CONFIG_QUEUE_COUNT,
            &(self.workers.len() as u16).to_le_bytes(),
        );
        // Sectors, ranges and alignment of a discard; sectors, ranges and unmapping of a zeroing.
        set(
            36,
            [MAX_RANGE_SECTORS, 1, 8, MAX_RANGE_SECTORS, 1, 1]
                .map(u32::to_le_bytes)
                .as_flattened(),
        );
        config
    }

    fn start(&mut self, features: u64, queues: Vec<Virtqueue>) {
        self.workers
            .iter()
            .zip(queues)
            .for_each(|(worker, queue)| worker.start(features, vec![queue]));
    }

    fn stop(&mut self) -> Vec<Virtqueue> {
        self.workers.iter().flat_map(Worker::stop).collect()
    }

    fn reset(&mut self) {
        self.workers
            .iter()
            .for_each(|worker| worker.post(|queue, _| queue.drive.forget_failed()));
    }

    /// A guest that was not offered flushes was promised nothing.
    fn flush(&self) -> io::Result<()> {
        let promised = has_feature(self.features, VIRTIO_BLK_F_FLUSH);
        if promised && !has_feature(self.features, VIRTIO_BLK_F_RO) {
            self.image.disk.flush()?;
        }
        Ok(())
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        for worker in &self.workers {
            worker.call(|queue, _| queue.drive.check_savable())??;
        }
        self.flush()?;
        state.put(
            id,
            &BlockState {
                sectors: self.image.disk.size() / SECTOR,
                max_segment_len: self.max_segment_len,
            },
        );
        Ok(())
    }
}
