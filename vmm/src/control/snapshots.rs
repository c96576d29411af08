//! Starts the jobs that save the VM.

use spec::{EventKind, JobKind, LiveSnapshot, SnapshotCreate, VmState};

use super::{Control, JobResult};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::progress::Progress;
use crate::{device_manager, snapshot, state};

impl Control {
    /// The devices that can never be saved, so that a client need not pause the VM to find out.
    pub fn snapshot_blockers(&self) -> Result<Vec<spec::SnapshotBlocker>> {
        let blocker = |device: &device_manager::ManagedDevice| {
            Some(spec::SnapshotBlocker {
                reason: device.virtio()?.save_blocker()?.into(),
                device: device.id.clone(),
            })
        };
        Ok(self.machine()?.devices.iter().filter_map(blocker).collect())
    }

    /// Starts a job that saves the paused VM.
    pub fn create_snapshot(&mut self, request: &SnapshotCreate) -> Result<JobResult> {
        let machine = self.machine()?;
        ensure!(
            self.state == VmState::Paused,
            WrongState: "the VM is running; pause it first"
        );
        let save = snapshot::Save::prepare(machine, &self.config, &self.host, request)?;
        let progress = self.snapshot_progress();
        self.start_job(JobKind::Snapshot, progress, |progress| save.write(progress))
    }

    /// Starts a job that saves the VM while it runs, and pauses it for the last round. The VM then
    /// runs on: at once, or if it is held, when the hold ends.
    pub fn create_live_snapshot(&mut self, request: &LiveSnapshot) -> Result<JobResult> {
        if let Some(blocker) = self.snapshot_blockers()?.first() {
            let problem = format_args!("{}: {}", blocker.device, blocker.reason);
            return Err(Error::with_kind(ErrorKind::Unsupported, problem));
        }
        let mut save =
            snapshot::LiveSave::prepare(self.machine()?, &self.config, &self.host, request)?;
        let handle = self.handle();
        self.start_live_job(
            JobKind::Snapshot,
            self.snapshot_progress(),
            move |progress| {
                save.precopy(progress)?;
                let must_resume = handle.query(Self::pause_for_snapshot)?;
                let state = handle
                    .query(|control| state::encode(&control.config, control.machine()?.save()?));
                let saved = state.and_then(|state| save.finish(&state, progress));
                if must_resume {
                    handle.query(Self::resume)?;
                }
                saved
            },
        )
    }

    /// Tells whether it is for the job to resume the VM.
    fn pause_for_snapshot(&mut self) -> Result<bool> {
        self.ensure_job_is_wanted()?;
        if self.state != VmState::Running {
            return Ok(false);
        }
        self.pause("for the end of a snapshot")?;
        if let Some(hold) = &mut self.hold {
            hold.resume_on_release = true;
        }
        Ok(self.hold.is_none())
    }

    fn snapshot_progress(&self) -> Progress {
        let handle = self.handle();
        Progress::new(move |done_bytes, total_bytes| {
            handle.emit(EventKind::SnapshotProgress {
                done_bytes,
                total_bytes,
            });
        })
    }
}
