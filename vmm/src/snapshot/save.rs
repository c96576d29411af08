//! Saves a paused machine, in two steps: a quick one that needs the machine, and a slow one that
//! only needs its memory.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use spec::{SnapshotCreate, SnapshotType, VmConfig};

use super::memory_file;
use super::replace::{self, Replacement};
use crate::error::{Context, Result, ensure};
use crate::host::HostResources;
use crate::machine::Machine;
use crate::memory::{DirtyPages, Memory, SwapCheck};
use crate::progress::Progress;
use crate::state;

/// The two files of a snapshot that is being written.
pub(super) struct Files {
    pub memory: Replacement,
    state: Replacement,
}

impl Files {
    pub fn open(host: &HostResources, memory: &str, state: &str, diff: bool) -> Result<Self> {
        ensure!(memory != state, "the state and the memory need a file each");
        replace::recover(memory, state)?;
        Ok(Self {
            memory: Replacement::begin(host, memory, diff)?,
            state: Replacement::begin(host, state, false)?,
        })
    }

    /// Adds the state to the memory, and puts both in their places.
    pub fn commit(self, state: &[u8], progress: &Progress) -> Result<()> {
        (self.state.file.write_all_at(state, 0))
            .context(format_args!("cannot write {:?}", self.state.target))?;
        progress.check_cancelled()?;
        replace::commit(self.memory, self.state)
    }
}

/// A snapshot whose device state has been taken and whose files are open, but not yet written.
pub struct Save {
    state: Vec<u8>,
    memory: Arc<Memory>,
    diff: bool,
    swap: SwapCheck,
    files: Files,
}

impl Save {
    /// The machine must be paused, and stay so until `write` has returned.
    pub fn prepare(
        machine: &Machine,
        config: &VmConfig,
        host: &HostResources,
        request: &SnapshotCreate,
    ) -> Result<Self> {
        let diff = request.snapshot_type == SnapshotType::Diff;
        Ok(Self {
            state: state::encode(config, machine.save()?)?,
            memory: machine.memory.clone(),
            diff,
            swap: SwapCheck::new(host),
            files: Files::open(host, &request.mem_file_path, &request.snapshot_path, diff)?,
        })
    }

    /// Writes both files. If that fails or is cancelled, the previous snapshot is left whole.
    pub fn write(self, progress: &Progress) -> Result<()> {
        let (memory, target) = (&self.memory, &self.files.memory);
        let dirty = DirtyPages::new(memory.clone());
        let addresses = match (dirty.take()?, self.diff) {
            (_, false) => memory.pages_in_use(&self.swap)?,
            (written, true) if memory.tracks_dirty_pages => written,
            // Without tracking, any page may have been written.
            (_, true) => memory.layout.regions(),
        };
        target.copy_old_contents(progress)?;
        memory_file::write(memory, addresses, &target.file, self.diff, progress)
            .context(format_args!("cannot write {:?}", target.target))?;
        self.files.commit(&self.state, progress)?;
        dirty.mark_saved();
        Ok(())
    }
}
