//! Opens an existing tap, for an interface that is attached to a running VM.
//!
//! The interfaces that a VM starts with are opened by the jailer, which has gone by then.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;

use anyhow::{Context, Result};
use libc::{IFF_MULTI_QUEUE, IFF_NO_PI, IFF_TAP, IFF_VNET_HDR};

use crate::sys;

/// An open tap.
pub struct Tap {
    /// One for each queue pair.
    pub queues: Vec<File>,
    pub mtu: u32,
}

impl Tap {
    pub fn open(name: &str, queue_pairs: u16) -> Result<Self> {
        // This comes first because attaching to a name that does not exist would make a new tap.
        let mtu = sys::interface_mtu(UnixDatagram::unbound()?.as_fd(), name)
            .with_context(|| format!("cannot find the tap {name}"))?;
        let open = |_| {
            // The flag has to match the one that the tap was made with.
            let queue = match open_queue(name, IFF_MULTI_QUEUE)? {
                Err(error) if error.kind() == ErrorKind::InvalidInput && queue_pairs == 1 => {
                    open_queue(name, 0)?
                }
                queue => queue,
            };
            queue.map_err(|error| match error.kind() {
                ErrorKind::InvalidInput if queue_pairs == 1 => anyhow::anyhow!("it is not a tap"),
                ErrorKind::InvalidInput => anyhow::anyhow!("it is not a multi_queue tap"),
                _ => error.into(),
            })
        };
        let queues = (0..queue_pairs).map(open).collect::<Result<_>>();
        let queues = queues.with_context(|| format!("cannot attach to {name}"))?;
        Ok(Self { queues, mtu })
    }
}

/// The outer error is about `/dev/net/tun`, and the inner one about the tap.
fn open_queue(name: &str, flags: libc::c_int) -> Result<io::Result<File>> {
    let tun = File::options().read(true).write(true).open("/dev/net/tun");
    let tun = tun.context("cannot open /dev/net/tun")?;
    rustix::io::ioctl_fionbio(&tun, true)?;
    let flags = flags | IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
    Ok(sys::attach_tap(tun.as_fd(), name, flags).map(|()| tun))
}
