//! How other threads reach the control thread, and what they can learn without it.

use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};

use devices::event::Channel;
use devices::irq::EventNotifier;
use devices::lock;
use devices::mmds::Store;
use spec::{EventKind, MigrationStatus, VmConfig, VmState};

use super::observe::Published;
use super::{Control, Exit};
use crate::error::{Context, ErrorKind, Result};
use crate::events::{EventLog, Subscription};

/// Something for the control thread to do.
pub(super) type Command = Box<dyn FnOnce(&mut Control) + Send>;
type ConnectionListener = Box<dyn Fn(Channel) + Send + Sync>;

/// What the control thread shares with every [`Handle`].
pub(super) struct Shared {
    commands: Sender<Command>,
    pub wakeup: EventNotifier,
    pub published: Mutex<Published>,
    pub mmds: Arc<Mutex<Store>>,
    pub connection_listener: OnceLock<ConnectionListener>,
    events: Arc<EventLog>,
}

impl Shared {
    pub fn new(commands: Sender<Command>, wakeup: EventNotifier, mmds: Arc<Mutex<Store>>) -> Self {
        let (published, connection_listener, events) = Default::default();
        Self {
            commands,
            wakeup,
            published,
            mmds,
            connection_listener,
            events,
        }
    }
}

/// The way to the VM for every thread but the control thread.
#[derive(Clone)]
pub struct Handle(pub(super) Arc<Shared>);

impl Handle {
    /// Runs a command that changes the VM on the control thread, and waits for it.
    ///
    /// It runs once any long job has ended, and is refused while the VM is held or migrating.
    pub fn call<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Control) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.call_as(None, command)
    }

    /// As `call`, for the owner of the hold `hold_id`.
    pub fn call_as<T: Send + 'static>(
        &self,
        hold_id: Option<u64>,
        command: impl FnOnce(&mut Control) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = mpsc::sync_channel(1);
        let run: Command = Box::new(move |control| {
            // A hold may have begun while the command waited.
            let _ = reply.send(
                control
                    .check_available(hold_id)
                    .and_then(|()| command(control)),
            );
        });
        self.post(move |control| match control.check_available(hold_id) {
            Ok(()) => control.after_job(run),
            Err(_) => run(control),
        });
        answer
            .recv()
            .ok()
            .context_as(ErrorKind::WrongState, "the VM has ended")?
    }

    /// As `call`, for a command that leaves the machine as it is. No job or hold is in its way.
    pub fn query<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Control) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.post(command)
            .recv()
            .ok()
            .context_as(ErrorKind::WrongState, "the VM has ended")?
    }

    /// Queues a command, which runs whatever job or hold there is.
    pub(super) fn post<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Control) -> T + Send + 'static,
    ) -> Receiver<T> {
        let (reply, answer) = mpsc::sync_channel(1);
        let _ = self
            .0
            .commands
            .send(Box::new(move |control| drop(reply.send(command(control)))));
        self.0.wakeup.signal();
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

    /// The status of the latest migration, if there has been one.
    pub fn migration(&self) -> Option<MigrationStatus> {
        lock(&self.0.published).migration.clone()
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

    /// Has `listener` called, on a device's thread, when the guest opens a channel to which no
    /// host client is connected. It must not block. Only the first listener counts.
    pub fn on_guest_connected(&self, listener: impl Fn(Channel) + Send + Sync + 'static) {
        self.0
            .connection_listener
            .get_or_init(|| Box::new(listener));
    }
}
