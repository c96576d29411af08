//! `husk logs`, `wait` and `rm`: the commands for VMs that were started with `--detach`.

use std::io;

use anyhow::{Result, bail, ensure};
use protocol::frame::Frame;
use runner::record::{self, Record};
use runner::registry;
use runner::shutdown::{self, StopMode};

use crate::target::parse_name;
use crate::{stdio, terminal};

/// Which detached VM a command is for. It may have ended.
#[derive(clap::Args)]
pub struct Recorded {
    /// The VM's name, which can also be a plain argument; not needed when there is only one
    #[arg(long, short, env = "HUSK_NAME", value_parser = parse_name)]
    name: Option<String>,
}

impl Recorded {
    fn find(&self) -> Result<Record> {
        if let Some(name) = &self.name {
            return find(name);
        }
        let mut all = record::list()?;
        let names = Vec::from_iter(all.iter().map(|record| &*record.name)).join(", ");
        match all.pop() {
            Some(record) if all.is_empty() => Ok(record),
            Some(_) => bail!("there are several detached VMs ({names}); name one"),
            None => bail!("no VM has been started with --detach"),
        }
    }
}

fn find(name: &str) -> Result<Record> {
    match Record::open(name)? {
        Some(record) => Ok(record),
        None if registry::find(Some(name)).is_ok() => {
            bail!(
                "{name} was started without --detach, so its `husk run` has its output and status"
            )
        }
        None => bail!("there is no VM named {name}; `husk list --all` shows them"),
    }
}

/// The arguments of `husk logs`.
#[derive(clap::Args)]
pub struct Logs {
    #[command(flatten)]
    vm: Recorded,
    /// Go on until the VM ends
    #[arg(long, short)]
    follow: bool,
}

pub fn logs(options: &Logs) -> Result<()> {
    Ok(options.vm.find()?.read_output(options.follow, show)?)
}

/// Writes recorded output to the stream that it came from.
pub fn show(frame: Frame) -> io::Result<()> {
    match frame {
        Frame::Output(bytes) => terminal::print(bytes),
        Frame::ErrorOutput(bytes) => stdio::STDERR.put(bytes),
        _ => Ok(()),
    }
}

/// Gives the VM's exit status.
pub fn wait(vm: &Recorded) -> Result<u8> {
    Ok(vm.find()?.wait()?)
}

/// The arguments of `husk rm`.
#[derive(clap::Args)]
pub struct Remove {
    /// The VMs' names
    #[arg(required_unless_present = "all", value_parser = parse_name)]
    names: Vec<String>,
    /// Every detached VM that has ended; with --force, the running ones too
    #[arg(long, short, conflicts_with = "names")]
    all: bool,
    /// Stop a VM that is running, without asking its guest
    #[arg(long, short)]
    force: bool,
}

pub fn remove(options: &Remove) -> Result<()> {
    let records = match options.all {
        true => record::list()?,
        false => (options.names.iter().map(|name| find(name))).collect::<Result<_>>()?,
    };
    for record in records {
        if let Ok(vm) = registry::find(Some(&record.name)) {
            if options.all && !options.force {
                continue;
            }
            let name = &vm.name;
            ensure!(options.force, "{name} is running; stop it, or give --force");
            shutdown::stop(&vm, StopMode::Force)?;
        }
        record.remove()?;
    }
    Ok(())
}
