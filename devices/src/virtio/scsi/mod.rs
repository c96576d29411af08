//! virtio-scsi.
//!
//! Each drive has a controller of its own. So it has its own thread and its own place on the bus,
//! and comes and goes by the same hotplug as any other device, in which the guest has its say.

mod queues;
mod request;

use std::io;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_SCSI;

use queues::{ScsiQueues, VIRTIO_SCSI_F_CHANGE};
use request::{CDB_SIZE, SENSE_SIZE};

use super::drive::{self, DriveQueue, ImageDrive};
use super::worker::Worker;
use super::{DeviceCapabilities, DeviceContext, VirtioDevice, Virtqueue, features};
use crate::disk::Image;
use crate::lock;
use crate::rate::Limiter;
use crate::scsi::{Identity, LogicalUnit, MAX_TRANSFER_BLOCKS, UnitState};
use crate::state::{State, Versioned};

/// No unit ever comes or goes, but without this feature Linux takes no event of any kind.
const VIRTIO_SCSI_F_HOTPLUG: u32 = 1;

const QUEUE_SIZE: u16 = 256;
const EVENT_LEN: u32 = 16;

/// The saved state of a [`Scsi`].
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ScsiState {
    size: u64,
    unit: UnitState,
    capacity_changed: bool,
}

impl Versioned for ScsiState {}

/// A SCSI controller with one disk or CD-ROM drive, as unit 0 of target 0.
pub struct Scsi {
    // Declared first, so that I/O has ended before the image's locks go.
    worker: Worker<ScsiQueues>,
    image: Image,
    limiter: Arc<Mutex<Limiter>>,
    needs_flushes: bool,
    use_ring: bool,
}

impl Scsi {
    pub fn new(
        context: Arc<DeviceContext>,
        config: &spec::Drive,
        image: Image,
        saved: Option<ScsiState>,
    ) -> io::Result<Self> {
        let size = image.disk.size();
        if let Some(saved) = saved.as_ref().filter(|saved| saved.size != size) {
            let was = saved.size;
            return Err(io::Error::other(format!(
                "it has {size} bytes, but had {was} when saved"
            )));
        }

        let identity = Identity {
            is_cdrom: config.cdrom,
            serial: config.serial_number().into(),
            read_only: config.read_only(),
            has_cache: drive::has_cache(config),
        };
        let needs_flushes = identity.has_cache && !identity.read_only;
        let (saved, disk) = (saved.unwrap_or_default(), image.disk.clone());
        let limiter = Arc::new(Mutex::new(Limiter::new(config.rate_limiter)));
        let backend = ScsiQueues::new(
            DriveQueue::new(context.clone(), config, disk, limiter.clone())?,
            LogicalUnit::new(identity, saved.unit),
            saved.capacity_changed,
        );
        Ok(Self {
            worker: Worker::spawn(&context, context.name.clone(), backend)?,
            image,
            limiter,
            needs_flushes,
            use_ring: drive::uses_ring(config),
        })
    }

    /// Presses a CD-ROM drive's eject button, and tells whether the guest lets its disc go.
    pub fn request_eject(&self) -> io::Result<bool> {
        let is_empty = self.image.disk.size() == 0;
        Ok(is_empty || self.worker.call(|queues, _| queues.unit.request_eject())?)
    }
}

impl ImageDrive for Scsi {
    fn set_rate_limit(&self, limit: Option<spec::RateLimiter>) {
        *lock(&self.limiter) = Limiter::new(limit);
        self.worker.post(|_, _| ());
    }

    fn grow(&self, size: Option<u64>) -> io::Result<()> {
        let before = self.image.disk.size();
        let after = self.image.disk.grow(size)?;
        if after != before {
            self.worker
                .post(move |queues, _| queues.announce_size(after));
        }
        Ok(())
    }

    fn replace(&mut self, mut image: Image) -> io::Result<()> {
        let engine = drive::new_engine(&image, self.use_ring)?;
        image.locks.take_over_from(&mut self.image.locks)?;
        let size = image.disk.size();
        self.worker.call(move |queues, poller| {
            if queues.unit.is_cdrom() {
                queues.drive.give_up_on_failed();
            }
            queues.announce_size(size);
            queues.drive.set_engine(engine, poller)
        })??;
        self.image = image;
        Ok(())
    }
}

impl VirtioDevice for Scsi {
    fn capabilities(&self) -> DeviceCapabilities {
        let own = features(&[VIRTIO_SCSI_F_HOTPLUG, VIRTIO_SCSI_F_CHANGE]);
        DeviceCapabilities::new(VIRTIO_ID_SCSI, own, vec![QUEUE_SIZE; 3])
    }

    fn image(&mut self) -> Option<&mut Image> {
        Some(&mut self.image)
    }

    fn config(&self) -> Vec<u8> {
        let request_queues = 1;
        // Beside a request's two headers.
        let segments = u32::from(QUEUE_SIZE) - 2;
        let commands_per_unit = u32::from(QUEUE_SIZE);
        // There is one of each, but Windows's driver takes these for counts, and would find no drive.
        let (last_channel_and_target, last_unit) = (1 << 16, 1);
        let fields = [
            request_queues,
            segments,
            MAX_TRANSFER_BLOCKS,
            commands_per_unit,
            EVENT_LEN,
            SENSE_SIZE as u32,
            CDB_SIZE as u32,
            last_channel_and_target,
            last_unit,
        ];
        fields.map(u32::to_le_bytes).concat()
    }

    fn start(&mut self, features: u64, queues: Vec<Virtqueue>) {
        self.worker.start(features, queues);
    }

    fn stop(&mut self) -> Vec<Virtqueue> {
        self.worker.stop()
    }

    fn reset(&mut self) {
        self.worker.post(|queues, _| {
            queues.drive.forget_failed();
            queues.unit.reset();
        });
    }

    /// A guest that was told of no cache was promised nothing.
    fn flush(&self) -> io::Result<()> {
        if self.needs_flushes {
            self.image.disk.flush()?;
        }
        Ok(())
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        let saved = self.worker.call(|queues, _| {
            queues.drive.check_savable().map(|()| ScsiState {
                size: queues.drive.disk_size(),
                unit: queues.unit.state,
                capacity_changed: queues.capacity_changed,
            })
        })??;
        self.flush()?;
        state.put(id, &saved);
        Ok(())
    }
}
