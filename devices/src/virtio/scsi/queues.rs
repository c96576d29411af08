//! Serves the three queues of a SCSI controller.

use std::io;
use std::time::Instant;

use virtio_queue::QueueT;
use zerocopy::{FromBytes, IntoBytes};

use super::request::{self, BAD_TARGET, Lun, OK, Response};
use crate::scsi::{LogicalUnit, Sense};
use crate::thread::ThreadRole;
use crate::virtio::drive::DriveQueue;
use crate::virtio::poller::Poller;
use crate::virtio::queue::Chain;
use crate::virtio::worker::Backend;
use crate::virtio::{DeviceError, Virtqueue, has_feature};

/// The feature by which a driver asks to hear of changes to a unit.
pub const VIRTIO_SCSI_F_CHANGE: u32 = 2;

const CONTROL: usize = 0;
const EVENTS: usize = 1;
const REQUESTS: usize = 2;

// The kinds of request on the control queue.
const TASK_MANAGEMENT: u32 = 0;
const NOTIFICATION_QUERY: u32 = 1;
const NOTIFICATION_SUBSCRIBE: u32 = 2;

// Task management functions. Those up to the last all concern commands that are under way.
const NEXUS_RESET: u32 = 4;
const LOGICAL_UNIT_RESET: u32 = 5;
const LAST_FUNCTION: u32 = 7;
const FUNCTION_REJECTED: u8 = 11;

const PARAMETER_CHANGE: u32 = 3;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct TaskManagement {
    _kind: u32,
    function: u32,
    lun: Lun,
}

/// The backend of a controller and its one drive.
pub struct ScsiQueues {
    pub(super) drive: DriveQueue<Response>,
    pub(super) unit: LogicalUnit,
    /// The guest has yet to be sent the event that says so.
    pub(super) capacity_changed: bool,
    wants_events: bool,
    /// A control request, and the place in the request queue up to which it waits for commands.
    ///
    /// The host's I/O cannot be called off. So an abort or a reset is answered once the commands
    /// before it have been, after which the driver may use their memory again.
    waiting_control: Option<(Chain, u16)>,
}

impl ScsiQueues {
    pub(super) fn new(
        drive: DriveQueue<Response>,
        unit: LogicalUnit,
        capacity_changed: bool,
    ) -> Self {
        Self {
            drive,
            unit,
            capacity_changed,
            wants_events: false,
            waiting_control: None,
        }
    }

    /// Tells the guest that the image has grown, or is another one.
    pub(super) fn announce_size(&mut self, size: u64) {
        if self.unit.is_cdrom() {
            // A disc never grows, so to the guest this is another one.
            self.unit.change_medium(size > 0);
        } else {
            // It hears both by an event, for which Linux rescans, and at its next command.
            self.unit.raise_attention(Sense::CAPACITY_CHANGED);
            self.capacity_changed = true;
        }
    }

    fn serve_requests(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        let end = self.waiting_control.as_ref().map(|(_, end)| *end);
        self.drive.process(queue, |queue, disk_size| {
            while end != Some(queue.ring.next_avail())
                && let Some(chain) = queue.pop()?
            {
                if let Some(request) = request::begin(chain, &mut self.unit, disk_size, queue)? {
                    return Ok(Some(request));
                }
            }
            Ok(None)
        })
    }

    /// Returns how many bytes the answer has.
    fn answer_control(&mut self, chain: &Chain) -> Result<usize, DeviceError> {
        let malformed = || DeviceError::guest("a SCSI control request is malformed");
        let answer = match chain.readable.read_value(0).ok_or_else(malformed)? {
            TASK_MANAGEMENT => {
                vec![self.manage_tasks(chain.readable.read_value(0).ok_or_else(malformed)?)]
            }
            // The unit sends no asynchronous notifications: a guest polls its CD-ROM drive.
            NOTIFICATION_QUERY | NOTIFICATION_SUBSCRIBE => vec![0, 0, 0, 0, OK],
            _ => return Err(malformed()),
        };
        let written = chain.writable.write(0, &answer);
        Ok(written)
    }

    /// No command is under way by now, so there is none to abort or to report.
    fn manage_tasks(&mut self, request: TaskManagement) -> u8 {
        match request.function {
            _ if !request.lun.is_drive() => BAD_TARGET,
            NEXUS_RESET | LOGICAL_UNIT_RESET => {
                self.unit.reset();
                self.unit.raise_attention(Sense::RESET);
                OK
            }
            ..=LAST_FUNCTION => OK,
            _ => FUNCTION_REJECTED,
        }
    }

    fn send_event(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        self.capacity_changed &= self.wants_events;
        if self.capacity_changed
            && let Some(chain) = queue.pop()?
        {
            let [code, qualifier] = Sense::CAPACITY_CHANGED.code;
            let reason = [code, qualifier, 0, 0];
            let event = [&PARAMETER_CHANGE.to_le_bytes()[..], &Lun::DRIVE, &reason].concat();
            let written = chain.writable.write(0, &event);
            queue.complete(chain.head, written)?;
            self.capacity_changed = false;
        }
        Ok(())
    }
}

impl Backend for ScsiQueues {
    const ROLE: ThreadRole = ThreadRole::Disk;

    fn prepare(&mut self, poller: &mut Poller) -> io::Result<()> {
        self.drive.prepare(poller)
    }

    fn start(&mut self, features: u64, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        self.wants_events = has_feature(features, VIRTIO_SCSI_F_CHANGE);
        self.drive.start(&mut queues[REQUESTS])
    }

    fn process(&mut self, queues: &mut [Virtqueue], _: &mut Poller) -> Result<(), DeviceError> {
        self.send_event(&mut queues[EVENTS])?;
        loop {
            if self.waiting_control.is_none()
                && let Some(chain) = queues[CONTROL].pop()?
            {
                let end = match queues[REQUESTS].ring.ready() {
                    true => queues[REQUESTS].driver_index()?,
                    false => queues[REQUESTS].ring.next_avail(),
                };
                self.waiting_control = Some((chain, end));
            }
            self.serve_requests(&mut queues[REQUESTS])?;
            let reached = queues[REQUESTS].ring.next_avail();
            let is_due = |(_, end): &mut (Chain, u16)| *end == reached && self.drive.is_idle();
            let Some((chain, _)) = self.waiting_control.take_if(is_due) else {
                return Ok(());
            };
            let written = self.answer_control(&chain)?;
            queues[CONTROL].complete(chain.head, written)?;
        }
    }

    fn stop(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        if self.waiting_control.take().is_some() {
            queues[CONTROL].put_back(1);
        }
        self.drive.stop(&mut queues[REQUESTS])
    }

    fn deadline(&self) -> Option<Instant> {
        self.drive.deadline()
    }

    fn health_error(&self) -> Option<String> {
        self.drive.health_error()
    }
}
