//! Serves one queue of a virtio-blk drive.

use std::io;
use std::time::Instant;

use virtio_bindings::virtio_blk::*;

use super::request::{self, Action, Status};
use crate::disk::engine::{Request, RequestInfo};
use crate::thread::ThreadRole;
use crate::virtio::drive::{DriveQueue, has_cache};
use crate::virtio::poller::Poller;
use crate::virtio::worker::Backend;
use crate::virtio::{DeviceError, Virtqueue, has_feature};

/// The backend of one queue of a drive.
pub struct BlockQueue {
    pub(super) drive: DriveQueue<Status>,
    reader: RequestReader,
}

/// Takes requests off the queue.
struct RequestReader {
    serial: String,
    read_only: bool,
    has_cache: bool,
    /// The driver knows of no cache, so a change must be durable before it completes.
    write_through: bool,
}

impl BlockQueue {
    pub(super) fn new(drive: DriveQueue<Status>, config: &spec::Drive) -> Self {
        let reader = RequestReader {
            serial: config.serial_number().into(),
            read_only: config.read_only(),
            has_cache: has_cache(config),
            write_through: false,
        };
        Self { drive, reader }
    }
}

impl RequestReader {
    /// The next request that needs the disk. Those before it are answered here.
    fn next(
        &self,
        queue: &mut Virtqueue,
        disk_size: u64,
    ) -> Result<Option<Request<Status>>, DeviceError> {
        while let Some(chain) = queue.pop()? {
            match request::parse(chain, disk_size, self.read_only)? {
                (Action::Io(operation), data, reply) => {
                    let info = RequestInfo {
                        started: std::time::Instant::now(),
                        operation,
                        write_through: self.write_through,
                        reply,
                    };
                    return Ok(Some(Request { info, data }));
                }
                (Action::Identify, data, reply) => {
                    let data = data.narrow(0..VIRTIO_BLK_ID_BYTES as usize);
                    data.zero();
                    data.write(0, self.serial.as_bytes());
                    reply.send(VIRTIO_BLK_S_OK, data.len(), queue)?;
                }
                (Action::Answer(status), _, reply) => reply.send(status, 0, queue)?,
            }
        }
        Ok(None)
    }
}

impl Backend for BlockQueue {
    const ROLE: ThreadRole = ThreadRole::Disk;

    fn prepare(&mut self, poller: &mut Poller) -> io::Result<()> {
        self.drive.prepare(poller)
    }

    fn start(&mut self, features: u64, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        self.reader.write_through =
            self.reader.has_cache && !has_feature(features, VIRTIO_BLK_F_FLUSH);
        self.drive.start(&mut queues[0])
    }

    fn process(&mut self, queues: &mut [Virtqueue], _: &mut Poller) -> Result<(), DeviceError> {
        let take = |queue: &mut Virtqueue, disk_size| self.reader.next(queue, disk_size);
        self.drive.process(&mut queues[0], take)
    }

    fn stop(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        self.drive.stop(&mut queues[0])
    }

    fn deadline(&self) -> Option<Instant> {
        self.drive.deadline()
    }

    fn health_error(&self) -> Option<String> {
        self.drive.health_error()
    }
}
