//! How virtio-scsi wraps a command and its answer.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Buffers;
use crate::disk::engine::{Operation, Request, RequestInfo};
use crate::scsi::{Action, CDB_LEN, Cdb, LogicalUnit, Sense};
use crate::virtio::drive::Reply;
use crate::virtio::queue::Chain;
use crate::virtio::{DeviceError, Virtqueue};

/// The room for a command and for sense data. A driver could ask for other sizes, but none does,
/// and the device keeps these.
pub const CDB_SIZE: usize = 32;
pub const SENSE_SIZE: usize = 96;

// How the transport fared.
pub const OK: u8 = 0;
const OVERRUN: u8 = 1;
pub const BAD_TARGET: u8 = 3;
const FAILURE: u8 = 9;

// How the command fared.
const GOOD: u8 = 0;
const CHECK_CONDITION: u8 = 2;

/// The address of a logical unit.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Lun([u8; 8]);

impl Lun {
    /// Unit 0 of target 0, in the form that events use.
    pub const DRIVE: [u8; 8] = [1, 0, 0, 0, 0, 0, 0, 0];

    /// The top bits of the unit's number only say how it is written.
    pub fn is_drive(&self) -> bool {
        matches!(self.0, [1, 0, 0x00 | 0x40, 0, ..])
    }
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct RequestHeader {
    lun: Lun,
    _tag_and_priority: [u8; 11],
    cdb: [u8; CDB_LEN],
    _rest_of_cdb: [u8; CDB_SIZE - CDB_LEN],
}

#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct ResponseHeader {
    sense_len: u32,
    /// How much of the request's buffers was not used.
    residual: u32,
    status_qualifier: u16,
    status: u8,
    response: u8,
    sense: [u8; SENSE_SIZE],
}

/// Where the answer to a command goes.
pub struct Response {
    head: u16,
    header: Buffers<'static>,
    /// The room for data that the request has, in both directions.
    room: usize,
    /// How much of it the command uses if it succeeds.
    used: usize,
}

impl Response {
    /// `filled` is how much data the device has written after the header.
    fn send(
        self,
        outcome: Result<(), Failure>,
        filled: usize,
        queue: &mut Virtqueue,
    ) -> Result<(), DeviceError> {
        let residual = self.room - if outcome.is_ok() { self.used } else { 0 };
        let mut header = ResponseHeader {
            sense_len: 0,
            residual: residual.try_into().unwrap_or(u32::MAX),
            status_qualifier: 0,
            status: GOOD,
            response: OK,
            sense: [0; SENSE_SIZE],
        };
        match outcome {
            Ok(()) => {}
            Err(Failure::Transport(response)) => header.response = response,
            Err(Failure::Unit(sense)) => {
                let sense = sense.to_bytes();
                header.sense[..sense.len()].copy_from_slice(&sense);
                (header.status, header.sense_len) = (CHECK_CONDITION, sense.len() as u32);
            }
        }
        self.header.write(0, header.as_bytes());
        queue.complete(self.head, self.header.len() + filled)
    }
}

enum Failure {
    Transport(u8),
    Unit(Sense),
}

impl Reply for Response {
    fn complete(
        Request { info, data }: Request<Self>,
        succeeded: bool,
        queue: &mut Virtqueue,
    ) -> Result<(), DeviceError> {
        let (outcome, filled) = match (succeeded, info.operation) {
            (true, Operation::Read(_)) => (Ok(()), data.len()),
            (true, _) => (Ok(()), 0),
            (false, Operation::Read(_)) => (Err(Failure::Unit(Sense::READ_ERROR)), 0),
            (false, _) => (Err(Failure::Unit(Sense::WRITE_ERROR)), 0),
        };
        info.reply.send(outcome, filled, queue)
    }
}

/// Gives a command to the unit. Returns what the disk has to do for it, or else answers it.
pub fn begin(
    chain: Chain,
    unit: &mut LogicalUnit,
    disk_size: u64,
    queue: &mut Virtqueue,
) -> Result<Option<Request<Response>>, DeviceError> {
    let Chain {
        head,
        readable,
        writable: mut data_in,
    } = chain;
    let request: RequestHeader = readable
        .read_value(0)
        .ok_or(DeviceError::guest("a SCSI request has no header"))?;
    let header = data_in
        .split_front(size_of::<ResponseHeader>())
        .ok_or(DeviceError::guest(
            "a SCSI request has no room for an answer",
        ))?;
    let data_out = readable.narrow(size_of::<RequestHeader>()..usize::MAX);
    let mut reply = Response {
        head,
        header,
        room: data_out.len() + data_in.len(),
        used: 0,
    };
    let action = match request.lun.is_drive() {
        // Data in both directions needs a feature that the device does not offer.
        true if data_out.len().min(data_in.len()) > 0 => Err(Failure::Transport(FAILURE)),
        true => (unit.execute(Cdb(request.cdb), &data_out, disk_size)).map_err(Failure::Unit),
        false => Err(Failure::Transport(BAD_TARGET)),
    };
    let failure = match action {
        Ok(Action::Data(bytes)) if bytes.len() <= data_in.len() => {
            let data = data_in.narrow(0..bytes.len());
            reply.used = data.write(0, &bytes);
            return reply.send(Ok(()), bytes.len(), queue).map(|()| None);
        }
        Ok(Action::Data(_)) => Failure::Transport(OVERRUN),
        Ok(Action::Io {
            operation,
            len,
            write_through,
        }) => {
            let data = match operation {
                Operation::Read(_) => data_in.narrow(0..len),
                _ => data_out.narrow(0..len),
            };
            if data.len() == len {
                reply.used = len;
                let info = RequestInfo {
                    started: std::time::Instant::now(),
                    operation,
                    write_through,
                    reply,
                };
                return Ok(Some(Request { info, data }));
            }
            Failure::Transport(OVERRUN)
        }
        Err(failure) => failure,
    };
    reply.send(Err(failure), 0, queue).map(|()| None)
}
