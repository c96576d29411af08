//! `husk snapshot`

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use spec::{ActionType, EventKind, SnapshotCreate, WantedState};

use super::inventory::Inventory;
use super::{Entry, INDEX, Index, MEMORY, Place, STATE, Stamp, VERSION, sparse};
use crate::api::Api;
use crate::registry::{State, Target};
use crate::terminal::say;
use crate::units::MIB;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(after_help = "`husk run --from-snapshot FOLDER` starts a clone, any number of times.")]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// The folder to make; an earlier snapshot there is replaced once the new one is whole
    folder: PathBuf,
    /// End the VM afterwards, instead of letting it run on
    #[arg(long)]
    stop: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let vm = options.target.find()?;
    let state = vm.state();
    if !matches!(state, State::Running | State::Paused) {
        bail!("{} cannot be saved: it is {state}", vm.name);
    }
    let inventory = Inventory::fetch(&vm)?;
    let folder =
        fs::canonicalize(&options.folder).or_else(|_| std::path::absolute(&options.folder))?;
    ensure_replaceable(&folder)?;
    // The VM must not be left paused, so a signal only asks for the work to end.
    let is_interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, is_interrupted.clone())?;
    }
    let attempt = || {
        let parent = folder.parent().unwrap_or(&folder);
        fs::create_dir_all(parent)?;
        // The guest's memory holds its secrets.
        let private = Permissions::from_mode(0o700);
        let draft = tempfile::Builder::new()
            .prefix(".husk-")
            .permissions(private)
            .tempdir_in(parent)?;
        vm.api.set_state(WantedState::Paused)?;
        save_machine(&vm.api, draft.path())?;
        save_files(inventory, draft.path(), &is_interrupted)?;
        File::open(draft.path())?.sync_all()?;
        if folder.exists() {
            // The old snapshot becomes the draft, and goes with it. Its clones have their files open.
            renameat_with(CWD, draft.path(), CWD, &folder, RenameFlags::EXCHANGE)?;
        } else {
            fs::rename(draft.path(), &folder)?;
        }
        anyhow::Ok(File::open(parent)?.sync_all()?)
    };
    let saved =
        attempt().with_context(|| format!("cannot save {} in {}", vm.name, folder.display()));
    let afterwards = if options.stop && saved.is_ok() {
        // The VMM may end before it answers.
        let _ = vm.api.act(ActionType::PowerOff);
        vm.wait_until_released()
    } else if state == State::Running {
        vm.api
            .set_state(WantedState::Resumed)
            .context("cannot resume the VM")
    } else {
        Ok(())
    };
    saved?;
    say(format_args!("saved {} in {}", vm.name, folder.display()));
    afterwards
}

/// Only what `husk snapshot` made is ever removed.
fn ensure_replaceable(folder: &Path) -> Result<()> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        entries => entries.with_context(|| format!("cannot use {}", folder.display()))?,
    };
    let has_index = folder.join(INDEX).exists();
    for entry in entries {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let is_ours = [INDEX, STATE, MEMORY].contains(&&*name) || name.starts_with("file-");
        ensure!(
            has_index && is_ours,
            "{} holds {name}, which is no part of a snapshot",
            folder.display()
        );
    }
    Ok(())
}

fn save_machine(api: &Api, folder: &Path) -> Result<()> {
    let lend = |name| {
        let path = folder.join(name);
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(&path)?;
        let name = path.to_string_lossy().into_owned();
        api.lend(&name, file.as_fd()).map(|()| (name, file))
    };
    let ((snapshot_path, state), (mem_file_path, memory)) = (lend(STATE)?, lend(MEMORY)?);
    let events = api.events()?;
    std::thread::spawn(move || {
        let mut progress = Progress::new("memory");
        for event in events {
            if let EventKind::SnapshotProgress {
                done_bytes,
                total_bytes,
            } = event.kind
            {
                progress.show(done_bytes, total_bytes);
            }
        }
    });
    api.put(
        "/snapshot/create",
        &SnapshotCreate {
            snapshot_path,
            mem_file_path,
            ..SnapshotCreate::default()
        },
    )?;
    Ok(state.sync_all().and_then(|()| memory.sync_all())?)
}

fn save_files(
    Inventory { recipe, files }: Inventory,
    folder: &Path,
    is_interrupted: &AtomicBool,
) -> Result<()> {
    let carry_on = || {
        if is_interrupted.load(Ordering::Relaxed) {
            bail!("it was interrupted")
        } else {
            Ok(())
        }
    };
    let mut index = Index {
        version: VERSION,
        recipe,
        files: Vec::new(),
    };
    for (number, (item, source)) in files.into_iter().enumerate() {
        // One that has been deleted or replaced since the start is copied instead.
        let is_still_there = |(path, stamp): &(PathBuf, Stamp)| {
            File::open(path).is_ok_and(|file| Stamp::of(&file).ok() == Some(*stamp))
        };
        let place = match item.origin.filter(is_still_there) {
            Some((path, stamp)) => Place::Outside { path, stamp },
            None => {
                let file = PathBuf::from(format!("file-{number}"));
                let target = File::create_new(folder.join(&file))?;
                let mut progress = Progress::new(&item.name);
                sparse::copy(&source, &target, |done, total| {
                    carry_on().map(|()| progress.show(done, total))
                })?;
                target.sync_all()?;
                Place::Inside { file }
            }
        };
        index.files.push(Entry {
            name: item.name,
            place,
        });
    }
    let mut file = File::create_new(folder.join(INDEX))?;
    file.write_all(&serde_json::to_vec_pretty(&index)?)?;
    file.sync_all()?;
    carry_on()
}

/// Says nothing about work that is done within a second.
struct Progress<'a> {
    subject: &'a str,
    last: Instant,
}

impl<'a> Progress<'a> {
    fn new(subject: &'a str) -> Self {
        Self {
            subject,
            last: Instant::now(),
        }
    }

    fn show(&mut self, done: u64, total: u64) {
        if self.last.elapsed() >= PROGRESS_INTERVAL {
            self.last = Instant::now();
            say(format_args!(
                "saving {}: {} of {} MiB",
                self.subject,
                done / MIB,
                total / MIB
            ));
        }
    }
}
