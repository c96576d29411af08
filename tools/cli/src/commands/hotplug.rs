//! `husk attach`, `detach`, `insert`, `eject` and `resize`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use launcher::NetworkRequest;
use manifest::{VOLUMES_FOLDER, Volumes};
use runner::disk::Disk;
use runner::resize::CpuResize;
use runner::share::Share;
use runner::{hotplug, kubevirt, resize, units};

use super::render;
use crate::target::Target;
use crate::terminal;

/// The arguments of `husk attach`.
#[derive(clap::Args)]
#[command(after_help = "\
The new device's id is printed; `husk detach` and `husk resize` take it.

Examples:
  husk attach --disk data.qcow2,write
  husk attach --disk size=10G --id scratch")]
#[command(group = clap::ArgGroup::new("device").args(["disk", "cdrom", "share", "network", "volume"]).required(true))]
pub struct Attach {
    #[command(flatten)]
    target: Target,
    /// A disk, with the options that `husk run --help` lists
    #[arg(long, short, value_name = "IMAGE[,OPTION...]")]
    disk: Option<Disk>,
    /// A CD-ROM drive with this image in it, or none
    #[arg(long, value_name = "IMAGE[,OPTION...]", value_parser = Disk::parse_cdrom)]
    cdrom: Option<Disk>,
    /// A folder, then any of tag=TAG and readonly
    #[arg(long, value_name = "DIR[,OPTION...]")]
    share: Option<Share>,
    /// An existing tap, then any of mac=MAC and queues=N
    #[arg(long, value_name = "tap=NAME[,OPTION...]")]
    network: Option<NetworkRequest>,
    /// The disk of this hotpluggable volume of --manifest
    #[arg(long, value_name = "NAME", requires = "manifest")]
    volume: Option<String>,
    /// A KubeVirt manifest, or - for standard input
    #[arg(long, value_name = "FILE", requires = "volume")]
    manifest: Option<PathBuf>,
    /// Where the manifest's volumes are
    #[arg(long, value_name = "DIR", default_value = VOLUMES_FOLDER, requires = "volume")]
    volumes: PathBuf,
    /// The device's id [default: the first free diskN, cdromN, shareN or ethN]
    #[arg(long)]
    id: Option<String>,
}

pub fn attach(options: Attach) -> Result<()> {
    let vm = options.target.find()?;
    let mut disk = options.disk.or(options.cdrom);
    if let Some((name, manifest)) = options.volume.zip(options.manifest) {
        let (machine, volumes) = (render::read_machine(&manifest)?, Volumes(options.volumes));
        disk = Some(kubevirt::hotpluggable_disk(&machine, &name, &volumes)?);
    }
    let id = match (disk, options.share, options.network) {
        (Some(disk), ..) => hotplug::attach_disk(&vm, options.id, disk)?,
        (_, Some(share), _) => hotplug::attach_share(&vm, options.id, share)?,
        (.., Some(network)) => hotplug::attach_interface(&vm, options.id, network)?,
        (None, None, None) => unreachable!("clap requires one of them"),
    };
    Ok(terminal::print(id + "\n")?)
}

/// The arguments of `husk detach`.
#[derive(clap::Args)]
pub struct Detach {
    #[command(flatten)]
    target: Target,
    /// The id of a device, as `husk status` lists it
    id: String,
    /// How long the guest has to give the device up
    #[arg(long, value_name = "DURATION", value_parser = units::duration, default_value = "30s")]
    timeout: Duration,
    /// Take the device away when that time is over, which loses what the guest has not written
    #[arg(long, short)]
    force: bool,
}

pub fn detach(options: &Detach) -> Result<()> {
    let vm = options.target.find()?;
    hotplug::detach(&vm, &options.id, options.timeout, options.force)?;
    log::info!("detached {} from {}", options.id, vm.name);
    Ok(())
}

/// The arguments of `husk eject`, which `husk insert` has too.
#[derive(clap::Args)]
pub struct Eject {
    #[command(flatten)]
    target: Target,
    /// The CD-ROM drive's id, as `husk status` lists it [default: the VM's only one]
    #[arg(long)]
    id: Option<String>,
    /// How long the guest has to unlock the tray
    #[arg(long, value_name = "DURATION", value_parser = units::duration, default_value = "10s")]
    timeout: Duration,
    /// Take the disc out when that time is over, although the guest is using it
    #[arg(long, short)]
    force: bool,
}

pub fn eject(options: &Eject) -> Result<()> {
    let vm = options.target.find()?;
    let id = hotplug::eject_disc(&vm, options.id.as_deref(), options.timeout, options.force)?;
    log::info!("{id} of {} is empty", vm.name);
    Ok(())
}

/// The arguments of `husk insert`.
#[derive(clap::Args)]
pub struct Insert {
    /// The new disc, with any of format=, backing= and data-file=
    #[arg(value_name = "IMAGE[,OPTION...]", value_parser = Disk::parse_cdrom)]
    disc: Disk,
    #[command(flatten)]
    drive: Eject,
}

pub fn insert(Insert { disc, drive }: Insert) -> Result<()> {
    let vm = drive.target.find()?;
    let id = hotplug::insert_disc(&vm, drive.id, disc, drive.timeout, drive.force)?;
    log::info!("changed the disc in {id} of {}", vm.name);
    Ok(())
}

/// The arguments of `husk resize`.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  husk resize --cpus 4 --memory 8G --disk disk0=40G")]
#[command(group = clap::ArgGroup::new("size").args(["cpus", "memory", "disks"]).required(true).multiple(true))]
pub struct Resize {
    #[command(flatten)]
    target: Target,
    /// The number of vCPUs, up to the VM's --max-cpus
    #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    cpus: Option<u8>,
    /// The memory, from the VM's --memory up to its --max-memory
    #[arg(long, short, value_name = "SIZE", value_parser = units::mebibytes)]
    memory: Option<u64>,
    /// Grow a disk; no disk can shrink
    #[arg(long = "disk", short, value_name = "ID=SIZE", value_parser = parse_disk_size)]
    disks: Vec<(String, u64)>,
    /// How long the guest has to follow each change of vCPUs or memory
    #[arg(long, value_name = "DURATION", value_parser = units::duration, default_value = "30s")]
    timeout: Duration,
}

fn parse_disk_size(text: &str) -> Result<(String, u64), String> {
    let (id, size) = text
        .split_once('=')
        .ok_or("give the disk's id and its new size, as in disk0=40G")?;
    Ok((id.into(), units::bytes(size)?))
}

/// Reports each change as it is made, so that a failure leaves no doubt about the earlier ones.
pub fn resize(options: &Resize) -> Result<()> {
    let vm = options.target.find()?;
    let name = &vm.name;
    if let Some(count) = options.cpus {
        let hint = match resize::resize_cpus(&vm, count, options.timeout)? {
            CpuResize::Done => "",
            CpuResize::NotBroughtOnline => {
                "; it has no agent, so bring the new ones online yourself, as with `chcpu -e`"
            }
        };
        log::info!(
            "{name} has {count} vCPU{}{hint}",
            if count == 1 { "" } else { "s" }
        );
    }
    if let Some(size_mib) = options.memory {
        let size_mib = resize::resize_memory(&vm, size_mib, options.timeout)?;
        log::info!("{name} has {size_mib} MiB of memory");
    }
    for (id, bytes) in &options.disks {
        hotplug::grow_disk(&vm, id, *bytes)?;
        log::info!("{id} of {name} has {} MiB", bytes.div_ceil(units::MIB));
    }
    Ok(())
}
