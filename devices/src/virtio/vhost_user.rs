//! The connection to another process that serves a device's queues, over vhost-user.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use event_manager::EventSet;
use rustix::event::{PollFd, PollFlags, Timespec};
use vhost::VhostBackend;
use vhost::vhost_user::message::{VhostTransferStateDirection, VhostTransferStatePhase};
use vhost::vhost_user::{
    Frontend, VhostUserFrontend, VhostUserProtocolFeatures, VhostUserVirtioFeatures,
};
use virtio_queue::QueueT;

use super::poller::Poller;
use vm_memory::bitmap::Bitmap;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::vhost::{Addresses, share_memory, start_vring, stop_vring};
use super::worker::Backend;
use super::{DeviceError, Virtqueue};
use crate::thread::ThreadRole;

const PROTOCOL: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
/// A back end that takes longer than this over one message is cut off.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a back end gets to answer the requests in its queues, before they are stopped anyway.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_micros(200);

/// The VMM's end of a connection. Its clones are the same connection.
#[derive(Clone)]
pub(super) struct Connection {
    frontend: Frontend,
    socket: Arc<UnixStream>,
}

impl Connection {
    pub fn new(socket: UnixStream, queues: u16) -> io::Result<Self> {
        Ok(Self {
            frontend: Frontend::from_stream(socket.try_clone()?, queues.into()),
            socket: socket.into(),
        })
    }

    /// The `vhost` crate retries through a socket's time-out, so a watchdog ends the wait instead.
    pub fn with_timeout<T>(
        &self,
        talk: impl FnOnce(&mut Frontend) -> Result<T, DeviceError>,
    ) -> io::Result<T> {
        let (done, finished) = mpsc::channel::<()>();
        let result = std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, move || {
                if finished.recv_timeout(REPLY_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
                    let _ = self.socket.shutdown(Shutdown::Both);
                }
            })?;
            let result = talk(&mut self.frontend.clone());
            drop(done);
            result
        });
        result.map_err(|error| io::Error::other(format!("its vhost-user back end failed: {error}")))
    }

    pub fn has_hung_up(&self) -> bool {
        let mut watched = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        rustix::event::poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }

    /// The back end's own state, which only it understands. The queues must be stopped.
    pub fn save_state(&self, max_len: usize) -> io::Result<Vec<u8>> {
        let mut state = Vec::new();
        let channel = self.begin_transfer(VhostTransferStateDirection::SAVE)?;
        let read = channel.take(max_len as u64 + 1).read_to_end(&mut state);
        if read? > max_len {
            let problem = format!("its back end has more than {max_len} bytes of state");
            return Err(io::Error::other(problem));
        }
        self.with_timeout(|frontend| Ok(frontend.check_device_state()?))?;
        Ok(state)
    }

    pub fn load_state(&self, state: &[u8]) -> io::Result<()> {
        // The back end reads until the channel is closed.
        (self.begin_transfer(VhostTransferStateDirection::LOAD)?).write_all(state)?;
        self.with_timeout(|frontend| Ok(frontend.check_device_state()?))
    }

    /// A socket, unlike the usual pipe, can be given a time-out.
    fn begin_transfer(&self, direction: VhostTransferStateDirection) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(REPLY_TIMEOUT))?;
        ours.set_write_timeout(Some(REPLY_TIMEOUT))?;
        let phase = VhostTransferStatePhase::STOPPED;
        let own_channel = self.with_timeout(|frontend| {
            Ok(frontend.set_device_state_fd(direction, phase, theirs.into())?)
        })?;
        match own_channel {
            None => Ok(ours),
            Some(_) => Err(io::Error::other(
                "its back end wants to pass its state through a channel of its own",
            )),
        }
    }
}

/// Agrees on those of the `wanted` parts of the protocol that the back end has. Returns them, and
/// the device features that it offers.
pub(super) fn negotiate(
    frontend: &mut Frontend,
    wanted: VhostUserProtocolFeatures,
) -> Result<(VhostUserProtocolFeatures, u64), DeviceError> {
    let offered = frontend.get_features()?;
    let protocol = frontend.get_protocol_features()? & wanted;
    frontend.set_protocol_features(protocol)?;
    Ok((protocol, offered))
}

/// Hands a device's queues to the other process and takes them back, and notices if it ends.
pub(super) struct VhostUserBackend {
    pub connection: Connection,
    hung_up: bool,
}

impl VhostUserBackend {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            hung_up: false,
        }
    }
}

fn ready(queues: &mut [Virtqueue]) -> impl Iterator<Item = (usize, &mut Virtqueue)> {
    let numbered = queues.iter_mut().enumerate();
    numbered.filter(|(_, queue)| queue.ring.ready())
}

/// Waits until the back end has answered all that the guest has asked.
///
/// If a queue with a request in it is stopped just as virtiofsd wakes up for it, virtiofsd spins
/// for ever, and the share never works again.
fn drain(queues: &mut [Virtqueue]) {
    let deadline = Instant::now() + DRAIN_TIMEOUT;
    for (_, queue) in ready(queues) {
        let (ring, ram, order) = (&queue.ring, &*queue.ram, Ordering::Acquire);
        let is_busy = || ring.avail_idx(ram, order).ok() != ring.used_idx(ram, order).ok();
        // The guest may have been paused just before its own kick.
        if is_busy() {
            queue.kick.signal();
        }
        while is_busy() && Instant::now() < deadline {
            std::thread::park_timeout(DRAIN_POLL_INTERVAL);
        }
    }
}

impl Backend for VhostUserBackend {
    const ROLE: ThreadRole = ThreadRole::Disk;
    const OFFLOADED: bool = true;

    fn prepare(&mut self, poller: &mut Poller) -> io::Result<()> {
        poller.watch(&self.connection.socket, 0, EventSet::READ_HANG_UP)
    }

    fn host_event(&mut self, _: u32, _: EventSet, _: &mut Poller) {
        self.hung_up = true;
    }

    fn start(&mut self, features: u64, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        self.connection.with_timeout(|frontend| {
            frontend.set_features(features | PROTOCOL)?;
            share_memory(frontend, &queues[0].ram)?;
            for (index, queue) in ready(queues) {
                start_vring(frontend, index, queue, Addresses::Host, false)?;
                frontend.set_vring_enable(index, true)?;
            }
            // None of that is answered, and a back end drops a kick for a queue that it has not
            // enabled yet. Once it has answered this, it has done the rest.
            Ok(frontend.get_features()?)
        })?;
        ready(queues).for_each(|(_, queue)| queue.kick.signal());
        Ok(())
    }

    fn process(&mut self, _: &mut [Virtqueue], _: &mut Poller) -> Result<(), DeviceError> {
        self.health_error().map_or(Ok(()), |health_error| {
            Err(io::Error::other(health_error).into())
        })
    }

    fn stop(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        if !self.hung_up {
            drain(queues);
        }
        Ok(self.connection.with_timeout(|frontend| {
            let stopped = ready(queues).try_for_each(|(index, queue)| {
                // Or else a kick that the back end has yet to handle would reach the stopped queue.
                frontend.set_vring_enable(index, false)?;
                stop_vring(frontend, index, queue)
            });
            queues.iter().take(1).for_each(mark_all_dirty);
            stopped
        })?)
    }

    fn health_error(&self) -> Option<String> {
        self.hung_up
            .then(|| "the vhost-user back end has gone".into())
    }
}

/// The back end keeps no log of what it wrote.
fn mark_all_dirty(queue: &Virtqueue) {
    for region in queue.ram.iter() {
        region.bitmap().mark_dirty(0, region.len() as usize);
    }
}
