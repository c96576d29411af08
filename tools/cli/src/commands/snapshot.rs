//! `husk snapshot`

use std::io::{self, BufWriter, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use runner::export::Export;
use runner::save::Save;
use runner::units::MIB;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::target::Target;
use crate::{stdio, terminal};

/// Nothing is shown of a save that is done sooner than this.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// The arguments of `husk snapshot`.
#[derive(clap::Args)]
#[command(after_help = "`husk run --from-snapshot FOLDER` starts a clone, any number of times.")]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// The folder to make; an earlier snapshot there is replaced once the new one is whole.
    /// With -, the snapshot goes to standard output as a tar archive, base images included
    folder: PathBuf,
    /// End the VM afterwards, instead of letting it run on
    #[arg(long)]
    stop: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let vm = options.target.find()?;
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let is_streamed = options.folder == Path::new("-");
    ensure!(
        !is_streamed || !io::stdout().is_terminal(),
        "a terminal would garble the archive; redirect it, and leave -t out of `kubectl exec`"
    );
    let folder = match is_streamed {
        true => Export::scratch_folder()?,
        false => options.folder.clone(),
    };
    // A VM that is to stop stays paused, so that it can run on if the snapshot does not arrive.
    let save = Save::begin(&vm, &folder, options.stop)?;
    // Once there is nothing left to remove, a signal may simply end this process.
    let is_taken = Arc::new(OnceLock::new());
    let canceller = save.canceller();
    let may_exit = is_taken.clone();
    thread::spawn(move || {
        for signal in signals.forever() {
            canceller.cancel();
            if may_exit.get().is_some() {
                terminal::exit_by_signal(signal);
            }
        }
    });

    let last_shown = Mutex::new(Instant::now());
    save.write(move |name, done, total| {
        let mut last_shown = last_shown.lock().unwrap();
        if last_shown.elapsed() >= PROGRESS_INTERVAL {
            *last_shown = Instant::now();
            log::info!("saving {name}: {} of {} MiB", done / MIB, total / MIB);
        }
    })?;
    if is_streamed {
        let export = Export::take(save.folder())?;
        is_taken.get_or_init(|| ());
        let output = BufWriter::with_capacity(MIB as usize, stdio::STDOUT);
        export.write(output).context("cannot write the archive")?;
    } else {
        log::info!("saved {} in {}", vm.name, save.folder().display());
    }
    if options.stop {
        save.stop_vm()?;
    }
    Ok(())
}
