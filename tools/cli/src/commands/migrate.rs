//! `husk migrate` and `husk cpu-baseline`

use std::fs;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use runner::migration::{self, Address, Key, Outgoing, describe};
use runner::registry::Vm;
use runner::{cpu_model, units};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use spec::{MigrationPhase, MigrationSend, MigrationStatus};

use super::report::print_json;
use crate::stdio;
use crate::target::Target;

/// How often progress is logged where there is no terminal to draw it on.
const LOG_INTERVAL: Duration = Duration::from_secs(5);
const BAR_WIDTH: u64 = 20;

const AFTER_HELP: &str = "\
Examples:
  on the target:  husk run --disk /shared/web.qcow2,write --incoming 0.0.0.0:4444
  on the source:  HUSK_MIGRATION_KEY=... husk migrate node-2:4444";

/// The arguments of `husk migrate`.
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
#[command(group = clap::ArgGroup::new("action").args(["address", "cancel", "rollback"]).required(true))]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Where `husk run --incoming` waits: unix:PATH or HOST:PORT
    address: Option<Address>,
    #[command(flatten)]
    key: KeyFlag,
    /// Pause the guest only once the rest can be sent in this time [default: 300ms]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    max_downtime: Option<Duration>,
    /// Send at most this much a second while the guest runs, such as 100M
    #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
    bandwidth: Option<u64>,
    /// Give up after this long, and leave the VM running here [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// End the migration that is under way, and leave the VM with its source
    #[arg(long)]
    cancel: bool,
    /// Take back a VM whose migration is unresolved, once you know that the target has ended
    #[arg(long)]
    rollback: bool,
}

/// Where a migration's key comes from. It is never an argument, since any user can read those.
#[derive(Clone, clap::Args)]
pub struct KeyFlag {
    /// A file with the key for a migration over TCP, or - for standard input [default: the
    /// variable HUSK_MIGRATION_KEY]
    #[arg(long, value_name = "FILE")]
    migration_key: Option<PathBuf>,
}

impl KeyFlag {
    pub fn read(&self) -> Result<Option<Key>> {
        let text = match &self.migration_key {
            Some(path) if path == Path::new("-") => io::stdin().lines().next().transpose()?,
            Some(path) => Some(
                fs::read_to_string(path)
                    .with_context(|| format!("cannot read the key in {}", path.display()))?,
            ),
            None => std::env::var("HUSK_MIGRATION_KEY").ok(),
        };
        text.map(|text| text.parse()).transpose()
    }
}

pub fn run(options: &Options) -> Result<()> {
    let vm = options.target.find()?;
    match &options.address {
        Some(address) => send(&vm, address, options),
        None if options.cancel => cancel(&vm),
        None => {
            migration::roll_back(&vm.api)?;
            log::info!("{} stays here", vm.name);
            Ok(())
        }
    }
}

fn cancel(vm: &Vm) -> Result<()> {
    migration::cancel(&vm.api)?;
    while migration::status(&vm.api).is_some_and(|status| status.phase.is_active()) {
        thread::sleep(Duration::from_millis(10));
    }
    log::info!("the migration of {} is cancelled", vm.name);
    Ok(())
}

fn send(vm: &Vm, address: &Address, options: &Options) -> Result<()> {
    let millis = |duration: Duration| duration.as_millis() as u64;
    let defaults = MigrationSend::new(String::new());
    let limits = MigrationSend {
        max_downtime_ms: options
            .max_downtime
            .map_or(defaults.max_downtime_ms, millis),
        bandwidth_bytes: options.bandwidth,
        timeout_ms: options.timeout.map_or(defaults.timeout_ms, millis),
        ..defaults
    };
    let outgoing = Outgoing::begin(vm, address, options.key.read()?.as_ref(), limits)?;
    // To end at once could cut the stream just as the VM changes hands.
    let (mut signals, api) = (Signals::new([SIGHUP, SIGINT, SIGTERM])?, vm.api.clone());
    thread::spawn(move || {
        signals
            .forever()
            .for_each(|_| drop(migration::cancel(&api)))
    });

    let last = outgoing.follow(progress_display())?;
    let (name, cause) = (&vm.name, last.error.unwrap_or_default());
    match last.phase {
        MigrationPhase::Completed => {
            log::info!(
                "{name} has moved to {address} in {:.2} s, and was paused for {} ms",
                last.elapsed_ms as f64 / 1000.0,
                last.downtime_ms.unwrap_or_default()
            );
            vm.wait_until_gone()
        }
        MigrationPhase::Unresolved => bail!(
            "it is unknown whether the target has {name}, so it stays paused here: {cause}\n\
             If `husk status` shows it on the target, run `husk stop --force --name {name}` here.\n\
             If the target has ended, run `husk migrate --rollback --name {name}`."
        ),
        _ => bail!("{name} has not moved, and stays here: {cause}"),
    }
}

/// Draws a bar on a terminal, and elsewhere logs a line now and then.
fn progress_display() -> impl FnMut(&MigrationStatus) {
    const CLEAR_LINE: &str = "\r\x1b[K";
    let (is_terminal, mut last_logged) = (io::stderr().is_terminal(), Instant::now());
    move |status| {
        if is_terminal {
            let line = status
                .phase
                .is_active()
                .then(|| bar(status) + &describe(status));
            let _ = stdio::STDERR.put(format!("{CLEAR_LINE}{}", line.unwrap_or_default()));
        } else if status.phase.is_active() && last_logged.elapsed() >= LOG_INTERVAL {
            last_logged = Instant::now();
            log::info!("{}", describe(status));
        }
    }
}

fn bar(status: &MigrationStatus) -> String {
    let total = status.transferred_bytes + status.remaining_bytes;
    let done = "#".repeat((status.transferred_bytes * BAR_WIDTH / total.max(1)) as usize);
    format!("[{done:<width$}] ", width = BAR_WIDTH as usize)
}

/// The arguments of `husk cpu-baseline`.
#[derive(clap::Args)]
#[command(after_help = "`husk run --cpu-model FILE` takes what this prints.")]
pub struct CpuBaseline {
    /// What this command has printed on each host [default: describe this host]
    files: Vec<PathBuf>,
}

pub fn cpu_baseline(CpuBaseline { files }: &CpuBaseline) -> Result<()> {
    let templates = match files.is_empty() {
        true => vec![cpu_model::of_this_host()?],
        false => (files.iter().map(|file| cpu_model::read(file))).collect::<Result<_>>()?,
    };
    print_json(&cpu_model::baseline(templates))
}
