//! How other threads reach the control thread, and what they can learn without it.

use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};

use devices::irq::Bell;
use devices::lock;
use devices::mmds::Store;
use devices::platform::Channel;
use spec::{EventKind, VmConfig, VmState};

use super::observe::Published;
use super::{Control, Exit};
use crate::error::{Context, Result};
use crate::events::{EventLog, Subscription};

pub(super) type Job = Box<dyn FnOnce(&mut Control) + Send>;
type KnockListener = Box<dyn Fn(Channel) + Send + Sync>;

pub(super) struct Shared {
    jobs: Sender<Job>,
    pub bell: Bell,
    pub published: Mutex<Published>,
    pub snapshotting: AtomicBool,
    pub mmds: Arc<Mutex<Store>>,
    pub knock_listener: OnceLock<KnockListener>,
    events: Arc<EventLog>,
}

impl Shared {
    pub fn new(jobs: Sender<Job>, bell: Bell, mmds: Arc<Mutex<Store>>) -> Self {
        let (published, snapshotting, knock_listener, events) = Default::default();
        Self {
            jobs,
            bell,
            published,
            snapshotting,
            mmds,
            knock_listener,
            events,
        }
    }
}

#[derive(Clone)]
pub struct Handle(pub(super) Arc<Shared>);

impl Handle {
    /// Runs `job` on the control thread, and waits for it.
    pub fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Control) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.post(job).recv().ok().context("the VM has ended")?
    }

    pub(super) fn post<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Control) -> T + Send + 'static,
    ) -> Receiver<T> {
        let (reply, answer) = mpsc::sync_channel(1);
        let _ = self
            .0
            .jobs
            .send(Box::new(move |control| drop(reply.send(job(control)))));
        self.0.bell.ring();
        answer
    }

    /// Has the VM ended without asking the guest, and does not wait for that.
    pub fn end(&self, exit: Exit) {
        self.post(|control| control.end(exit));
    }

    pub fn state(&self) -> VmState {
        lock(&self.0.published).state
    }

    pub fn config(&self) -> Arc<VmConfig> {
        lock(&self.0.published).config.clone()
    }

    pub fn mmds(&self) -> &Mutex<Store> {
        &self.0.mmds
    }

    pub fn emit(&self, event: EventKind) {
        self.0.events.emit(event);
    }

    pub fn subscribe(&self) -> Result<Subscription> {
        Ok(self.0.events.subscribe()?)
    }

    /// A stream to the guest, which ends at once if the guest is not there. On vsock, the line
    /// `OK <port>` comes first. This waits neither for the guest nor for the control thread.
    pub fn connect(&self, channel: Channel) -> Result<UnixStream> {
        let (near, far) = UnixStream::pair()?;
        self.post(|control| control.attach(channel, far));
        Ok(near)
    }

    /// Has `listener` called, on a device's thread, when the guest opens a channel that nobody on
    /// the host is on. It must not block. Only the first listener counts.
    pub fn on_knock(&self, listener: impl Fn(Channel) + Send + Sync + 'static) {
        self.0.knock_listener.get_or_init(|| Box::new(listener));
    }
}
