//! virtio-blk.

mod engine;
mod pool;
mod queue;
mod request;
mod vhost_user;

use std::io;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use spec::{CacheType, DiskFormat, IoEngine, OnDiskError};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use engine::Engine;
use queue::{BlockQueue, Settings};
use request::{MAX_RANGE_SECTORS, MAX_SEGMENT_LEN};
pub use vhost_user::VhostUserBlock;

use super::worker::Worker;
use super::{DeviceState, Link, Profile, VirtioDevice, Virtqueue, features, has_feature};
use crate::disk::{Image, SECTOR};
use crate::lock;
use crate::rate::Limiter;

const QUEUE_SIZE: u16 = 256;
const CONFIG_LEN: usize = 60;
const CONFIG_QUEUE_COUNT: usize = 34;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockState {
    sectors: u64,
}

pub struct Block {
    // Declared first, so that I/O has ended before the image's locks go.
    workers: Vec<Worker<BlockQueue>>,
    image: Image,
    link: Arc<Link>,
    limiter: Arc<Mutex<Limiter>>,
    features: u64,
    use_ring: bool,
}

impl Block {
    pub fn new(
        link: Arc<Link>,
        config: &spec::Drive,
        mut image: Image,
        saved: Option<BlockState>,
    ) -> io::Result<Self> {
        let sectors = image.disk.size() / SECTOR;
        if let Some(saved) = saved.filter(|saved| saved.sectors != sectors) {
            let was = saved.sectors;
            return Err(io::Error::other(format!(
                "it has {sectors} sectors, but had {was} when saved"
            )));
        }
        image.locks.acquire()?;

        let queues = config.num_queues.unwrap_or(1);
        // qcow2 holds table entries back, so it cannot pass for a disk without a cache.
        let has_cache =
            config.cache_type == CacheType::Writeback || config.format == DiskFormat::Qcow2;
        let offers = [
            (VIRTIO_BLK_F_SIZE_MAX, true),
            (VIRTIO_BLK_F_SEG_MAX, true),
            (VIRTIO_BLK_F_FLUSH, has_cache),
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
        let settings = Settings {
            drive_id: config.drive_id.clone(),
            serial: config.serial.as_ref().unwrap_or(&config.drive_id).clone(),
            read_only: config.read_only(),
            has_cache,
            pause_on_error: config.on_error == OnDiskError::Pause,
            use_ring: config.io_engine != Some(IoEngine::Sync),
        };
        let limiter = Arc::new(Mutex::new(Limiter::new(config.rate_limiter)));
        let spawn = |index| {
            let engine = Engine::new(image.disk.clone())?;
            let backend = BlockQueue::new(link.clone(), settings.clone(), engine, limiter.clone());
            Worker::spawn(&link, format!("{}.{index}", link.name), backend)
        };
        let workers = (0..queues).map(spawn).collect::<io::Result<_>>()?;
        let (features, use_ring) = (features(&offered), settings.use_ring);
        Ok(Self {
            workers,
            image,
            link,
            limiter,
            features,
            use_ring,
        })
    }

    /// Makes the guest's writes durable, if it was promised that.
    pub fn flush(&self) -> io::Result<()> {
        let promised = has_feature(self.features, VIRTIO_BLK_F_FLUSH);
        if promised && !has_feature(self.features, VIRTIO_BLK_F_RO) {
            self.image.disk.flush()?;
        }
        Ok(())
    }

    pub fn set_rate_limit(&self, limit: Option<spec::RateLimiter>) {
        *lock(&self.limiter) = Limiter::new(limit);
        self.workers
            .iter()
            .for_each(|worker| worker.post(|_, _| ()));
    }

    /// Swaps the image. The device must be stopped, and flushed before `image` was opened.
    pub fn replace(&mut self, mut image: Image) -> io::Result<()> {
        let engine = |_| Engine::new(image.disk.clone());
        let engines: Vec<_> = self.workers.iter().map(engine).collect::<io::Result<_>>()?;
        // The new image may be the same file.
        self.image.locks.release();
        if let Err(error) = image.locks.acquire() {
            self.image.locks.acquire()?;
            return Err(error);
        }
        for (worker, mut engine) in self.workers.iter().zip(engines) {
            if self.use_ring {
                engine.add_ring();
            }
            worker.call(|queue, poller| queue.set_engine(engine, poller))??;
        }
        self.image = image;
        self.link.config_changed();
        Ok(())
    }
}

impl VirtioDevice for Block {
    fn profile(&self) -> Profile {
        Profile::new(
            VIRTIO_ID_BLOCK,
            self.features,
            vec![QUEUE_SIZE; self.workers.len()],
        )
    }

    fn config(&self) -> Vec<u8> {
        let mut config = vec![0; CONFIG_LEN];
        let mut set =
            |offset: usize, bytes: &[u8]| config[offset..][..bytes.len()].copy_from_slice(bytes);
        set(0, &(self.image.disk.size() / SECTOR).to_le_bytes());
        set(8, &MAX_SEGMENT_LEN.to_le_bytes());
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
            .for_each(|worker| worker.post(|queue, _| queue.forget_failed()));
    }

    fn save(&self) -> io::Result<DeviceState> {
        for worker in &self.workers {
            if worker.call(|queue, _| queue.has_failed())? {
                return Err(io::Error::other(
                    "requests wait for a disk error to be mended; resume first",
                ));
            }
        }
        self.flush()?;
        Ok(DeviceState::Block(BlockState {
            sectors: self.image.disk.size() / SECTOR,
        }))
    }
}
