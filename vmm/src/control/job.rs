//! Long jobs, such as writing a snapshot. Each runs on a thread of its own, so that the control
//! thread stays free to answer health checks and to end the VM.
//!
//! One job runs at a time. Commands that change the VM wait until it has ended.
//!
//! A live job copies the machine while it runs. What the guest does to the machine as a whole, such
//! as a reset, cannot wait for that, and cancels it.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;
use std::time::Duration;

use spec::{JobKind, JobStatus, VmState};

use super::Control;
use super::handle::Command;
use crate::error::{Context, Error, ErrorKind, Result, ensure};
use crate::progress::Progress;
use crate::seccomp::Filter;
use crate::threads;

const CANCELLED: &str = "the job was cancelled";

/// The control thread's record of the job that is running.
pub(super) struct RunningJob {
    id: u64,
    kind: JobKind,
    is_live: bool,
    progress: Arc<Progress>,
    thread: JoinHandle<()>,
}

/// The outcome of a job that has been started. Dropping it leaves the job running.
pub struct JobResult(Receiver<Result<()>>);

impl JobResult {
    /// Blocks until the job has ended.
    pub fn wait(self) -> Result<()> {
        self.0.recv().context("the job ended without a result")?
    }
}

impl Control {
    /// Runs `work` beside the control thread, under the seccomp filter of its kind.
    pub(super) fn start_job(
        &mut self,
        kind: JobKind,
        progress: Progress,
        work: impl FnOnce(&Progress) -> Result<()> + Send + 'static,
    ) -> Result<JobResult> {
        ensure!(self.job.is_none(), Busy: "another job is running");
        let (id, progress) = (self.next_id(), Arc::new(progress));
        let (reply, result) = mpsc::sync_channel(1);
        let (handle, reported) = (self.handle(), progress.clone());
        let run = move || {
            let outcome = work(&reported).map_err(|error| match reported.check_cancelled() {
                Ok(()) => error,
                Err(cancelled) => Error::with_kind(ErrorKind::Cancelled, cancelled),
            });
            // Posted before the reply, so that the caller's next command finds the job gone.
            handle.post(move |control| {
                if control.job.as_ref().is_some_and(|job| job.id == id) {
                    control.join_job();
                }
            });
            let _ = reply.send(outcome);
        };
        let filter = match kind {
            JobKind::Migration => Filter::Migration,
            _ => Filter::Snapshot,
        };
        let thread = threads::spawn("job", self.options.seccomp, filter, run);
        self.job = Some(RunningJob {
            id,
            kind,
            is_live: false,
            progress,
            thread: thread.context("cannot start a thread for the job")?,
        });
        Ok(JobResult(result))
    }

    /// As `start_job`, with the machine's writes logged until the job has ended.
    pub(super) fn start_live_job(
        &mut self,
        kind: JobKind,
        progress: Progress,
        work: impl FnOnce(&Progress) -> Result<()> + Send + 'static,
    ) -> Result<JobResult> {
        let started = (self.set_logging(true)).and_then(|()| self.start_job(kind, progress, work));
        match &mut self.job {
            Some(job) => job.is_live = true,
            None => self.stop_logging(),
        }
        started
    }

    /// The id that the next job will have.
    pub(super) fn next_job_id(&self) -> u64 {
        self.last_id + 1
    }

    /// Fails if the running job has been told to stop. A job asks before a step that is final.
    pub(super) fn ensure_job_is_wanted(&self) -> Result<()> {
        let job = self.job.as_ref().context("no job is running")?;
        Ok(job.progress.check_cancelled()?)
    }

    fn set_logging(&self, is_on: bool) -> Result<()> {
        (self.machine()?).set_logging(&self.config, is_on, self.state == VmState::Running)
    }

    fn stop_logging(&self) {
        if let Err(error) = self.set_logging(false) {
            log::warn!("the guest's writes are still logged, which slows it down: {error}");
        }
    }

    /// The jobs that are running, with their progress.
    pub fn jobs(&self) -> Vec<JobStatus> {
        let status = |job: &RunningJob| {
            let (done_bytes, total_bytes) = job.progress.bytes();
            JobStatus {
                job_id: job.id,
                kind: job.kind,
                done_bytes,
                total_bytes,
            }
        };
        self.job.iter().map(status).collect()
    }

    /// Asks a job to stop. Whoever waits for it gets an error, unless it was as good as done.
    pub fn cancel_job(&self, id: u64) -> Result<()> {
        ensure!(
            self.handed_over.is_none(),
            WrongState: "it is too late: the VM has been handed over"
        );
        let job = self.job.as_ref().filter(|job| job.id == id);
        job.context_as(ErrorKind::NotFound, format_args!("no job {id} is running"))?
            .progress
            .cancel(CANCELLED);
        Ok(())
    }

    /// Asks the running job to stop, if there is one.
    pub(super) fn cancel_any_job(&self) {
        if let Some(job) = &self.job {
            job.progress.cancel(CANCELLED);
        }
    }

    /// Asks a live job to make way for something that the guest has done.
    pub(super) fn interrupt_live_job(&self) {
        let is_in_the_way = |job: &&RunningJob| job.is_live && self.handed_over.is_none();
        if let Some(job) = self.job.as_ref().filter(is_in_the_way) {
            (job.progress).cancel(
                "the guest has stopped, reset, given up a device or met a disk error meanwhile",
            );
        }
    }

    /// Blocks until the running job's thread has ended, and with it every use of the machine.
    pub(super) fn join_job(&mut self) {
        if let Some(job) = self.job.take() {
            let _ = job.thread.join();
            if job.is_live && self.handed_over.is_none() {
                self.stop_logging();
            }
        }
    }

    /// Ends the running job along with the VM. It may be waiting for a command of its own, so
    /// commands are dropped meanwhile, which tells their senders that the VM has ended.
    pub(super) fn abandon_job(&mut self) {
        if let Some(job) = self.job.take() {
            job.progress.cancel("the VM has ended");
            while !job.thread.is_finished() {
                let _ = self.inbox.recv_timeout(Duration::from_millis(1));
            }
        }
    }

    /// Runs `command` now, or once the running job has ended.
    pub(super) fn after_job(&mut self, command: Command) {
        match self.job {
            Some(_) => self.deferred.push_back(command),
            None => command(self),
        }
    }

    /// The oldest command that waited for a job, if that job has ended.
    pub(super) fn next_deferred(&mut self) -> Option<Command> {
        match self.job {
            Some(_) => None,
            None => self.deferred.pop_front(),
        }
    }
}
