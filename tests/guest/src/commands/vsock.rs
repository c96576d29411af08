//! virtio-vsock. Both commands send back what they receive, until the host closes the stream.

use alloc::{format, vec};

use virtio_drivers::Error::SocketDeviceError;
use virtio_drivers::device::socket::{
    SocketError, VMADDR_CID_HOST, VirtIOSocket, VsockAddr, VsockConnectionManager, VsockEventType,
};
use virtio_drivers::transport::DeviceType;

use super::{Arguments, Outcome};
use crate::machine::{Machine, Transport};
use crate::serial::println;
use crate::sys::Physical;

/// Small, so that a long stream keeps running out of credit.
const WINDOW: usize = 16 * 1024;
const CALLING_PORT: u32 = 40000;

type Sockets = VsockConnectionManager<Physical, Transport, 4096>;

fn open(machine: &Machine) -> virtio_drivers::Result<Sockets> {
    Ok(Sockets::new_with_capacity(
        VirtIOSocket::new(machine.open(DeviceType::Socket, 0))?,
        WINDOW as u32,
    ))
}

/// `vsock-listen:PORT` accepts one stream.
pub fn listen(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let (mut sockets, port) = (open(machine)?, arguments.number() as u32);
    sockets.listen(port);
    println!("vsock-listen: listening as {}", sockets.guest_cid());
    let peer = sockets.wait_for_event()?.source;
    echo(&mut sockets, peer, port)
}

/// `vsock-call:PORT` opens a stream to the host.
pub fn call(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let mut sockets = open(machine)?;
    let peer = VsockAddr {
        cid: VMADDR_CID_HOST,
        port: arguments.number() as u32,
    };
    sockets.connect(peer, CALLING_PORT)?;
    match sockets.wait_for_event()?.event_type {
        VsockEventType::Connected => echo(&mut sockets, peer, CALLING_PORT),
        _ => Ok("refused".into()),
    }
}

fn echo(sockets: &mut Sockets, peer: VsockAddr, port: u32) -> Outcome {
    let mut buffer = vec![0; WINDOW];
    let (mut pending, mut total) = (0, 0);
    loop {
        if sockets
            .poll()?
            .is_some_and(|event| matches!(event.event_type, VsockEventType::Disconnected { .. }))
        {
            return Ok(format!("echoed {total}"));
        }
        if pending == 0 {
            pending = sockets.recv(peer, port, &mut buffer)?;
        }
        if pending > 0 {
            match sockets.send(peer, port, &buffer[..pending]) {
                Err(SocketDeviceError(SocketError::InsufficientBufferSpaceInPeer)) => {}
                result => {
                    result?;
                    total += core::mem::take(&mut pending);
                }
            }
        }
    }
}
