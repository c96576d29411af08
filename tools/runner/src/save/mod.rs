//! Saves a running VM as a snapshot folder.

mod draft;
mod files;
mod frozen;
mod sparse;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, anyhow, bail, ensure};
use client::Hold;
use spec::{ActionType, EventKind, LiveSnapshot, SnapshotBlocker, SnapshotCreate, VmConfig};

use crate::inventory::Inventory;
use crate::registry::{State, Vm};
use crate::snapshot::{INDEX_FILE, MEMORY_FILE, STATE_FILE};
use draft::Draft;
use frozen::FrozenFiles;

/// Is told the name of what is being saved, how many of its bytes are done, and of how many.
type ProgressListener = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

/// One save of a VM. Its memory and disks are copied while it runs, and it is paused only for what
/// it has written last.
///
/// Nobody else can change the VM meanwhile. The VMM enforces that, and lets the VM run again even if
/// this process is killed.
pub struct Save {
    vm: Vm,
    folder: PathBuf,
    /// Otherwise the VM is paused from the start.
    is_live: bool,
    /// Whether the VM is to stay as it was saved, until this is dropped or stops it.
    stays_paused: bool,
    canceller: Canceller,
}

/// Cancels a [`Save`] from another thread.
#[derive(Clone)]
pub struct Canceller {
    hold: Arc<Hold>,
    is_cancelled: Arc<AtomicBool>,
}

impl Canceller {
    /// Lets the VM run again at once, and makes [`Save::write`] fail.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::SeqCst);
        // This also cancels the VMM's part of the work.
        self.hold.release();
    }
}

impl Save {
    /// Takes hold of the VM. `folder` must be absent, empty, or an earlier snapshot.
    pub fn begin(vm: &Vm, folder: &Path, stays_paused: bool) -> Result<Self> {
        let state = vm.settled_state();
        if !matches!(state, State::Running | State::Paused) {
            bail!("{} cannot be saved: it is {state}", vm.name);
        }
        let folder = fs::canonicalize(folder).or_else(|_| std::path::absolute(folder))?;
        ensure_replaceable(&folder)?;
        ensure_savable(vm).with_context(|| cannot_save(vm, &folder))?;
        // What virtiofsd writes to guest memory is not logged.
        let is_live = vm.api.get::<VmConfig>("/vm/config")?.filesystems.is_empty();
        let hold = match is_live {
            true => vm.api.hold_running("a snapshot"),
            false => vm.api.hold("a snapshot"),
        };
        let hold = hold.map_err(|error| match error {
            // Only a VMM from before holds refuses without giving a kind.
            client::Error::Api(_) if error.kind().is_none() => {
                anyhow!("its VMM is of an earlier release; save it with the husk of that release")
            }
            error => error.into(),
        });
        Ok(Self {
            canceller: Canceller {
                hold: Arc::new(hold.with_context(|| cannot_save(vm, &folder))?),
                is_cancelled: Arc::default(),
            },
            vm: vm.clone(),
            folder,
            is_live,
            stays_paused,
        })
    }

    /// The snapshot's absolute path.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Writes the snapshot. An earlier one is replaced only once the new one is whole.
    ///
    /// `progress` is told the name of what is being saved, how many of its bytes are done, and of
    /// how many.
    pub fn write(&self, progress: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Result<()> {
        self.write_and_commit(Arc::new(progress))
            // Whatever failed after a cancellation failed because of it.
            .or_else(|error| self.check_cancelled().and(Err(error)))
            .with_context(|| cannot_save(&self.vm, &self.folder))
    }

    /// Ends the VM without letting it run again, and waits until it has gone.
    pub fn stop_vm(self) -> Result<()> {
        // The VMM may end before it answers.
        let _ = self.vm.api.action(ActionType::PowerOff);
        // The VMM takes commands in order, so this cannot resume the VM any more. Before it exits,
        // it waits a while for open requests, and the hold is one.
        self.canceller.hold.release();
        self.vm.wait_until_gone()
    }

    fn write_and_commit(&self, progress: ProgressListener) -> Result<()> {
        let inventory = Inventory::fetch(&self.vm)?;
        inventory.ensure_complete()?;
        let mut draft = Draft::new(&self.folder)?;
        let report = |name: &str, done, total| {
            progress(name, done, total);
            self.check_cancelled()
        };
        let frozen = FrozenFiles::create(&inventory, &mut draft, self.is_live)?;
        self.write_state_and_memory(&mut draft, &frozen, progress.clone())?;
        frozen.copy_the_rest(&inventory, report)?;
        // If the VM was stopped by force, another may have written to its disks during the copy.
        ensure!(
            self.canceller.hold.is_intact(),
            "the VM was stopped meanwhile"
        );
        if !self.stays_paused {
            self.canceller.hold.release();
        }
        let index = files::save(inventory, frozen, &mut draft, report)?;
        draft
            .create(INDEX_FILE)?
            .write_all(&serde_json::to_vec_pretty(&index)?)?;
        draft.sync()?;
        self.check_cancelled()?;
        Ok(draft.commit()?)
    }

    /// This part is the VMM's.
    fn write_state_and_memory(
        &self,
        draft: &mut Draft,
        frozen: &FrozenFiles,
        progress: ProgressListener,
    ) -> Result<()> {
        let api = self.canceller.hold.client();
        let lend = |part: &str, file: &File| {
            // The name is for the VMM's messages. It must not be that of a file that the VM uses.
            let name = format!("{} (new)", self.folder.join(part).display());
            api.lend(&name, &[file.as_fd()]).map(|()| name)
        };
        let snapshot_path = lend(STATE_FILE, &draft.create(STATE_FILE)?)?;
        let mem_file_path = lend(MEMORY_FILE, &draft.create(MEMORY_FILE)?)?;
        let mut image_copies = Vec::new();
        for copy in frozen.0.iter().filter(|copy| copy.is_live) {
            image_copies.push(spec::ImageCopy {
                path: copy.name.clone(),
                copy_path: lend(&copy.part, &copy.file)?,
            });
        }
        let subject = match image_copies.is_empty() {
            true => "memory",
            false => "memory and disks",
        };
        // The stream starts with the events of earlier saves.
        let now_ms = UNIX_EPOCH.elapsed()?.as_millis() as u64;
        let events = api.events()?.filter(move |event| event.time_ms >= now_ms);
        thread::spawn(move || {
            for event in events {
                match event.kind {
                    EventKind::SnapshotProgress {
                        done_bytes,
                        total_bytes,
                    } => progress(subject, done_bytes, total_bytes),
                    EventKind::Resumed => break,
                    _ => {}
                }
            }
        });
        if self.is_live {
            let request = LiveSnapshot {
                snapshot_path,
                mem_file_path,
                image_copies,
            };
            api.put("/snapshot/live", &request)?;
        } else {
            let request = SnapshotCreate {
                snapshot_path,
                mem_file_path,
                ..SnapshotCreate::default()
            };
            api.put("/snapshot/create", &request)?;
        }
        Ok(())
    }

    fn check_cancelled(&self) -> Result<()> {
        let is_cancelled = self.canceller.is_cancelled.load(Ordering::SeqCst);
        ensure!(!is_cancelled, "it was interrupted");
        Ok(())
    }
}

impl Drop for Save {
    fn drop(&mut self) {
        self.canceller.hold.release();
    }
}

/// Finds what would make the save fail, while the guest still runs.
fn ensure_savable(vm: &Vm) -> Result<()> {
    // A VMM that cannot answer this cannot be held either, which gives the better message.
    let Ok(blockers) = vm.api.get::<Vec<SnapshotBlocker>>("/snapshot/blockers") else {
        return Ok(());
    };
    if let Some(SnapshotBlocker { device, reason }) = blockers.first() {
        bail!("{device}: {reason}");
    }
    Inventory::fetch(vm)?.ensure_complete()
}

fn cannot_save(vm: &Vm, folder: &Path) -> String {
    format!("cannot save {} in {}", vm.name, folder.display())
}

/// Only what `husk snapshot` made is ever removed.
fn ensure_replaceable(folder: &Path) -> Result<()> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        entries => entries.with_context(|| format!("cannot use {}", folder.display()))?,
    };
    let has_index = folder.join(INDEX_FILE).exists();
    for entry in entries {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let is_ours =
            [INDEX_FILE, STATE_FILE, MEMORY_FILE].contains(&&*name) || name.starts_with("file-");
        ensure!(
            has_index && is_ours,
            "{} holds {name}, which is no part of a snapshot",
            folder.display()
        );
    }
    Ok(())
}
