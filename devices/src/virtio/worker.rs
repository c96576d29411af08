//! The thread that serves a backend's queues.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use event_manager::EventSet;

use super::poller::Poller;
use super::{DeviceContext, DeviceError, Virtqueue};
use crate::irq::EventNotifier;
use crate::thread::{Thread, ThreadRole};

const READER_TIMEOUT: Duration = Duration::from_millis(500);

/// The half of a device that moves data. All of it runs on the worker's thread.
pub(super) trait Backend: Send + 'static {
    const ROLE: ThreadRole = ThreadRole::Device;
    /// Something outside the VMM serves the queues, and hears their kicks.
    const OFFLOADED: bool = false;

    /// Runs once, before the thread is confined.
    fn prepare(&mut self, _poller: &mut Poller) -> io::Result<()> {
        Ok(())
    }

    /// A watched descriptor is ready. This is called while the device is stopped, too.
    fn host_event(&mut self, _token: u32, _events: EventSet, _poller: &mut Poller) {}

    /// Follows each batch of host events, whether the device runs or not. Only now does the
    /// backend know of every start and reset that came before those events.
    fn after_events(&mut self, _poller: &mut Poller) {}

    fn start(&mut self, _features: u64, _queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Does all that can be done without waiting.
    fn process(&mut self, queues: &mut [Virtqueue], poller: &mut Poller)
    -> Result<(), DeviceError>;

    /// Completes or puts back every chain that was taken.
    fn stop(&mut self, _queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        Ok(())
    }

    /// When `process` must run although nothing has happened.
    fn deadline(&self) -> Option<Instant> {
        None
    }

    /// Whether work pours in that nobody waits on, so that it is better done in batches.
    fn is_flooded(&self) -> bool {
        false
    }

    /// Whether output that the guest was told is delivered still waits for a reader on the host.
    fn has_unsent(&self) -> bool {
        false
    }

    /// Why work is not getting done, although the thread is alive.
    fn health_error(&self) -> Option<String> {
        None
    }
}

type Job<B> = Box<dyn FnOnce(&mut WorkerLoop<B>) + Send>;

/// Where other threads leave jobs for a worker.
struct Mailbox<B> {
    jobs: Sender<Job<B>>,
    notifier: EventNotifier,
}

impl<B> Mailbox<B> {
    fn send<R: Send + 'static>(
        &self,
        job: impl FnOnce(&mut WorkerLoop<B>) -> R + Send + 'static,
    ) -> Receiver<R> {
        let (reply, answer) = mpsc::sync_channel(1);
        let _ = self
            .jobs
            .send(Box::new(move |runner| drop(reply.send(job(runner)))));
        self.notifier.signal();
        answer
    }
}

/// The handle to a backend. Dropping it ends the thread.
pub(super) struct Worker<B: Backend>(Arc<Mailbox<B>>);

impl<B: Backend> Worker<B> {
    pub fn spawn(context: &Arc<DeviceContext>, name: String, backend: B) -> io::Result<Self> {
        let (jobs, inbox) = mpsc::channel();
        let mailbox = Arc::new(Mailbox {
            jobs,
            notifier: EventNotifier::new()?,
        });
        let mut poller = Poller::new()?;
        poller.watch(&mailbox.notifier, Poller::WAKE, EventSet::IN)?;
        let mut runner = WorkerLoop {
            backend,
            poller,
            inbox,
            _notifier: mailbox.notifier.clone(),
            context: context.clone(),
            queues: Vec::new(),
            running: false,
            polling: false,
            kicks_suppressed: false,
            finished: false,
        };
        let probed = mailbox.clone();
        context.request_thread(Thread {
            name,
            role: B::ROLE,
            probe: Arc::new(move || probed.send(|runner| runner.health())),
            body: Box::new(move |confine| {
                let prepared = runner.backend.prepare(&mut runner.poller);
                confine();
                runner.check(prepared.map_err(DeviceError::from));
                runner.run();
            }),
        });
        Ok(Self(mailbox))
    }

    pub fn start(&self, features: u64, queues: Vec<Virtqueue>) {
        self.0.send(move |runner| runner.start(features, queues));
    }

    pub fn stop(&self) -> Vec<Virtqueue> {
        self.0.send(WorkerLoop::stop).recv().unwrap_or_default()
    }

    /// Runs `job` on the worker's thread, after all earlier jobs.
    pub fn post(&self, job: impl FnOnce(&mut B, &mut Poller) + Send + 'static) {
        self.0
            .send(|runner| job(&mut runner.backend, &mut runner.poller));
    }

    /// Like `post`, and waits for the result.
    pub fn call<R: Send + 'static>(
        &self,
        job: impl FnOnce(&mut B, &mut Poller) -> R + Send + 'static,
    ) -> io::Result<R> {
        let answer = self
            .0
            .send(|runner| job(&mut runner.backend, &mut runner.poller));
        answer
            .recv()
            .map_err(|_| io::Error::other("the device's thread has ended"))
    }
}

impl<B: Backend> Drop for Worker<B> {
    fn drop(&mut self) {
        self.0.send(|runner| {
            runner.stop();
            runner.finished = true;
        });
    }
}

/// A backend with its queues, as the worker's thread holds them.
struct WorkerLoop<B> {
    backend: B,
    poller: Poller,
    inbox: Receiver<Job<B>>,
    /// Keeps the mailbox's eventfd open. Closing it would drop it from epoll, and with it the
    /// wake-up for the last job.
    _notifier: EventNotifier,
    context: Arc<DeviceContext>,
    queues: Vec<Virtqueue>,
    running: bool,
    /// The last gap between requests was shorter than the poll window, so the next may be too.
    polling: bool,
    kicks_suppressed: bool,
    finished: bool,
}

impl<B: Backend> WorkerLoop<B> {
    fn run(&mut self) {
        let mut events = Vec::new();
        let mut last_work = Instant::now();
        loop {
            self.dispatch(&mut events);
            while let Ok(job) = self.inbox.try_recv() {
                job(self);
            }
            if self.finished {
                return self.drain_output();
            }
            self.backend.after_events(&mut self.poller);
            if !self.running {
                self.poller.wait(None, &mut events);
                continue;
            }
            let window = self.context.poll_window.get();
            let served = self.serve(window, &mut last_work).and_then(|()| {
                if !window.is_zero() && self.backend.is_flooded() && !self.has_work()? {
                    std::thread::sleep(window);
                    self.poller.wait(Some(Duration::ZERO), &mut events);
                    return Ok(());
                }
                let poll_until = self.polling.then(|| last_work + window);
                self.wait_for_work(poll_until, &mut events)
            });
            self.check(served);
        }
    }

    /// Runs the backend until it is idle, or for so long that the mailbox needs a look.
    fn serve(&mut self, window: Duration, last_work: &mut Instant) -> Result<(), DeviceError> {
        if !B::OFFLOADED && !std::mem::replace(&mut self.kicks_suppressed, true) {
            self.queues
                .iter_mut()
                .try_for_each(Virtqueue::suppress_kicks)?;
        }
        if B::OFFLOADED {
            self.queues.iter().for_each(Virtqueue::relay_interrupt);
        }
        let began = Instant::now();
        loop {
            self.queues.iter_mut().for_each(Virtqueue::begin_round);
            self.backend.process(&mut self.queues, &mut self.poller)?;
            if !self.queues.iter().any(Virtqueue::was_used) {
                return Ok(());
            }
            self.queues.iter_mut().try_for_each(Virtqueue::signal)?;
            // A sleep and its wake-up are part of the gap, so allow for them.
            self.polling = began.saturating_duration_since(*last_work) < 2 * window;
            *last_work = Instant::now();
            if *last_work - began > Duration::from_micros(100) || !self.has_work()? {
                return Ok(());
            }
        }
    }

    fn wait_for_work(
        &mut self,
        poll_until: Option<Instant>,
        events: &mut Vec<(u32, EventSet)>,
    ) -> Result<(), DeviceError> {
        loop {
            let polling = poll_until.is_some_and(|end| Instant::now() < end);
            if !polling && !self.has_work()? {
                break;
            }
            self.poller.wait(Some(Duration::ZERO), events);
            if !events.is_empty() || self.has_work()? {
                return Ok(());
            }
        }
        self.kicks_suppressed = false;
        self.queues
            .iter_mut()
            .try_for_each(Virtqueue::request_kick)?;
        // A request that came just before the driver saw that we want kicks brings none.
        let timeout = match self.has_work()? {
            true => Some(Duration::ZERO),
            false => self
                .backend
                .deadline()
                .map(|end| end.saturating_duration_since(Instant::now())),
        };
        self.poller.wait(timeout, events);
        Ok(())
    }

    /// Lets slow readers on the host have the rest of the output, for as long as they keep reading.
    fn drain_output(&mut self) {
        let (mut events, began) = (Vec::new(), Instant::now());
        while self.backend.has_unsent() && began.elapsed() < 20 * READER_TIMEOUT {
            self.poller.wait(Some(READER_TIMEOUT), &mut events);
            if events.is_empty() {
                return;
            }
            self.dispatch(&mut events);
        }
    }

    fn dispatch(&mut self, events: &mut Vec<(u32, EventSet)>) {
        for (token, events) in events.drain(..).filter(|(token, _)| *token != Poller::WAKE) {
            self.backend.host_event(token, events, &mut self.poller);
        }
    }

    fn has_work(&self) -> Result<bool, DeviceError> {
        self.queues
            .iter()
            .try_fold(false, |found, queue| Ok(found || queue.has_work()?))
    }

    /// What tells the worker that a queue needs it.
    fn wake_source(queue: &Virtqueue) -> Option<&EventNotifier> {
        match B::OFFLOADED {
            true => queue.relay.as_ref(),
            false => Some(&queue.kick),
        }
    }

    fn start(&mut self, features: u64, queues: Vec<Virtqueue>) {
        (self.queues, self.running, self.kicks_suppressed) = (queues, true, false);
        let started = self
            .backend
            .start(features, &mut self.queues)
            .and_then(|()| {
                let mut sources = self.queues.iter().filter_map(Self::wake_source);
                Ok(sources
                    .try_for_each(|source| self.poller.watch(source, Poller::WAKE, EventSet::IN))?)
            });
        self.check(started);
    }

    fn stop(&mut self) -> Vec<Virtqueue> {
        // What a guest sent just before it powered off must still get out.
        if self.running {
            let served = self
                .serve(Duration::ZERO, &mut Instant::now())
                .and_then(|()| self.halt());
            self.check(served);
        }
        std::mem::take(&mut self.queues)
    }

    fn halt(&mut self) -> Result<(), DeviceError> {
        if !std::mem::take(&mut self.running) {
            return Ok(());
        }
        self.queues
            .iter()
            .filter_map(Self::wake_source)
            .for_each(|source| self.poller.unwatch(source));
        self.backend.stop(&mut self.queues)?;
        self.queues.iter().for_each(Virtqueue::relay_interrupt);
        self.queues
            .iter_mut()
            .filter(|_| !B::OFFLOADED)
            .try_for_each(Virtqueue::signal)
    }

    fn check(&mut self, result: Result<(), DeviceError>) {
        if let Err(error) = result {
            // The first error is the one worth telling.
            let _ = self.halt();
            self.context.fail(&error);
        }
    }

    fn health(&self) -> Result<(), String> {
        let failure = self
            .context
            .failure()
            .map(|error| format!("needs a reset: {error}"));
        failure
            .or_else(|| self.backend.health_error())
            .map_or(Ok(()), Err)
    }
}
