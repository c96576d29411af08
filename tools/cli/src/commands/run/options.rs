//! The flags of `husk run`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use launcher::NetworkRequest;
use runner::cpu_model::CpuModel;
use runner::disk::Disk;
use runner::migration::Address;
use runner::network::PublishedPort;
use runner::share::Share;
use runner::units;

use super::cloud_init::CloudInitFlags;
use crate::commands::migrate::KeyFlag;
use crate::{session, target};

const AFTER_HELP: &str = "\
Options of --disk, after commas:
  (none)           the image stays as it is, and the guest's changes are thrown away
  overlay=FILE     keep the changes in FILE, which is made if it is not there
  write            write to the image itself
  create           the same, and make an empty image if it is not there; needs size=
  readonly         the guest cannot write
  size=SIZE        grow the disk; with no image, an empty disk that is thrown away
  format=FORMAT    raw or qcow2
  backing=FILE     the image under a qcow2 image; repeat it for a chain
  data-file=FILE   the external data file of a qcow2 image
  bus=BUS          virtio or scsi
  shareable        other VMs may write the raw image too
  serial=TEXT, boot=ORDER, queues=N, direct, on-error=pause|report

Exit status:
  0    the guest shut down or moved  4    the VM was stopped by force
  1    the VMM failed                5    the firmware found nothing to boot
  3    the guest's kernel panicked   124  --timeout ran out
                                     125  the VM could not be set up
With a command it is the command's; 126 if that cannot be run, and 127 if it does not exist.

Examples:
  husk run --image debian:12 -v .:/src -w /src -p 8080:80 -- make test
  husk run --kernel vmlinuz --rootfs ./root -- uname -a
  husk run --disk debian.qcow2,size=20G,overlay=web.qcow2 --user-data cloud.yaml";

/// The arguments of `husk run`.
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Options {
    /// A KubeVirt manifest that describes the VM; flags win over it
    #[arg(conflicts_with_all = ["kernel", "rootfs"])]
    pub manifest: Option<PathBuf>,
    /// Where the manifest's volumes are [default: /volumes]
    #[arg(long, value_name = "DIR")]
    pub volumes: Option<PathBuf>,
    /// Run this OCI image: a name in a registry, oci-archive:FILE, docker-archive:FILE or oci:DIR
    #[arg(long, value_name = "IMAGE", conflicts_with_all = ["manifest", "rootfs", "initrd"])]
    pub image: Option<String>,
    /// When to ask the registry for the image [default: missing]
    #[arg(long, value_name = "WHEN", value_parser = ["missing", "always", "never"])]
    pub pull: Option<String>,
    /// Run this in place of the image's entry point and command
    #[arg(long, value_name = "PROGRAM")]
    pub entrypoint: Option<String>,
    /// Start a clone of what `husk snapshot` saved; its changes to the disks are thrown away
    #[arg(long, value_name = "DIR", conflicts_with_all = [
        "manifest", "image", "kernel", "firmware", "cdroms", "cpus", "max_cpus", "memory",
        "max_memory", "max_devices", "uefi_vars", "display", "watchdog", "uuid", "serial_number",
        "cpu_model", "rootfs", "CloudInitFlags",
    ])]
    pub from_snapshot: Option<PathBuf>,
    /// The VM's name, for the other commands [default: from its image, disk or root folder]
    #[arg(long, short, env = "HUSK_NAME", value_parser = target::parse_name)]
    pub name: Option<String>,
    #[command(flatten)]
    pub machine: Machine,
    #[command(flatten)]
    pub cloud_init: CloudInitFlags,
    #[command(flatten)]
    pub run_flags: RunFlags,
    #[command(flatten)]
    pub exec_flags: session::Options,
    /// Run this in the guest, through its agent, and then end the VM
    #[arg(last = true, help_heading = "The command")]
    pub command: Vec<String>,
}

/// The flags that describe the machine.
#[derive(clap::Args)]
#[command(next_help_heading = "The machine")]
pub struct Machine {
    /// Boot this kernel, a bzImage or an ELF file, instead of a disk [default for --image and
    /// --rootfs: Husk's own, or else the host's]
    #[arg(long, short, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// The kernel's initial RAM disk
    #[arg(long, value_name = "FILE", requires = "kernel")]
    pub initrd: Option<PathBuf>,
    /// Add this to the kernel's command line
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub append: Vec<String>,
    /// Make a copy of this folder the guest's root, in memory, with husk-agent as init
    #[arg(long, value_name = "DIR", conflicts_with = "initrd")]
    pub rootfs: Option<PathBuf>,
    /// The kernel's modules, for --image and --rootfs [default: /lib/modules/VERSION]
    #[arg(long, value_name = "DIR")]
    pub modules: Option<PathBuf>,
    /// bios, uefi, uefi-secure, or a file of SeaBIOS or OVMF [default: none for --kernel; else
    /// bios, or uefi if the disks boot only by that]
    #[arg(long, value_name = "KIND|FILE")]
    pub firmware: Option<PathBuf>,
    /// Keep the UEFI variables in this file, which is made if it is not there
    #[arg(long, value_name = "FILE")]
    pub uefi_vars: Option<PathBuf>,
    /// Add a screen with a keyboard and a tablet, for `husk vnc` and `husk screenshot`
    #[arg(long)]
    pub display: bool,
    /// Add a disk; its options are listed below
    #[arg(long = "disk", short, value_name = "IMAGE[,OPTION...]")]
    pub disks: Vec<Disk>,
    /// Add a CD-ROM drive with this image in it, or none; firmware tries it after the disks
    #[arg(long = "cdrom", value_name = "IMAGE[,OPTION...]", value_parser = Disk::parse_cdrom)]
    pub cdroms: Vec<Disk>,
    /// Share a folder, which the guest mounts with `mount -t virtiofs TAG`; then any of tag=TAG and
    /// readonly [default tag: the folder's name]
    #[arg(long = "share", value_name = "DIR[,OPTION...]")]
    pub shares: Vec<Share>,
    /// Mount a folder of the host's in the guest
    #[arg(long = "volume", short = 'v', value_name = "HOST:GUEST[:ro]", value_parser = Share::parse_volume)]
    pub mounts: Vec<Share>,
    /// Let `husk attach` share folders later, in a VM that starts with none
    #[arg(long)]
    pub shared_memory: bool,
    /// The number of vCPUs [default: 1]
    #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=spec::limits::VCPUS.into()))]
    pub cpus: Option<u8>,
    /// Let `husk resize` change the vCPUs, up to this many
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=spec::limits::VCPUS.into()))]
    pub max_cpus: Option<u8>,
    /// Show the guest only these features, so that it can move to any host that has them:
    /// x86-64-v2, x86-64-v3, x86-64-v4, or a file from `husk cpu-baseline` [default: the host's]
    #[arg(long, value_name = "NAME|FILE", value_parser = CpuModel::parse)]
    pub cpu_model: Option<CpuModel>,
    /// Memory, such as 512M or 2G [default: 512M, or 1G for a disk or an image]
    #[arg(long, short, value_name = "SIZE", value_parser = units::mebibytes)]
    pub memory: Option<u64>,
    /// Let `husk resize` add memory, up to this much in all
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    pub max_memory: Option<u64>,
    /// Leave room for `husk attach` to bring the devices to this many [default: 4 more]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=spec::limits::DEVICES as i64))]
    pub max_devices: Option<u8>,
    /// Add an i6300esb watchdog, and do this when the guest stops reloading it
    #[arg(long, value_name = "ACTION")]
    pub watchdog: Option<WatchdogAction>,
    /// Add an interface: user, bridge, masquerade, tc, tap=NAME or none, then any of mac=MAC,
    /// host-loopback, interface=NAME, port=PORT, subnet=CIDR, address=CIDR, gateway=ADDRESS,
    /// queues=N and vhost [default: user with --image or -p, else bridge in a pod, else none]
    #[arg(long = "network", value_name = "BINDING[,OPTION...]")]
    pub networks: Vec<NetworkRequest>,
    /// Pass a port of the host's on to the guest
    #[arg(
        long = "publish",
        short = 'p',
        value_name = "[ADDRESS:]HOST:GUEST[/udp]"
    )]
    pub published_ports: Vec<PublishedPort>,
    /// A DNS server for the guest, in place of the host's
    #[arg(long = "dns", value_name = "ADDRESS")]
    pub dns_servers: Vec<IpAddr>,
    /// Have husk-agent set the guest's network up, in place of DHCP; --rootfs and address= imply it
    #[arg(long)]
    pub agent_network: bool,
    /// The guest's host name [default: the pod's, or the VM's name]
    #[arg(long, value_name = "NAME")]
    pub hostname: Option<String>,
    /// The system UUID in SMBIOS [default: made from the name]
    #[arg(long)]
    pub uuid: Option<String>,
    /// The system serial number in SMBIOS
    #[arg(long, value_name = "TEXT")]
    pub serial_number: Option<String>,
}

/// The values of `--watchdog`.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum WatchdogAction {
    Reset,
    PowerOff,
    Shutdown,
}

impl From<WatchdogAction> for spec::WatchdogAction {
    fn from(action: WatchdogAction) -> Self {
        match action {
            WatchdogAction::Reset => Self::Reset,
            WatchdogAction::PowerOff => Self::PowerOff,
            WatchdogAction::Shutdown => Self::Shutdown,
        }
    }
}

/// The flags that say how the VM is run, not what it is.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Running it")]
pub struct RunFlags {
    /// Run in the background, and print the VM's name once it is up; see `husk logs` and `husk wait`
    #[arg(long)]
    pub detach: bool,
    #[arg(long, hide = true, requires = "detach")]
    pub detached_child: bool,
    /// Accepted as a habit from Docker: a VM that is not detached leaves nothing behind anyway
    #[arg(long, hide = true, conflicts_with = "detach")]
    rm: bool,
    /// Stop the VM after this long, as SIGTERM would, and exit with 124
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub timeout: Option<Duration>,
    /// Do not boot, but wait for `husk migrate` to send the VM: unix:PATH or HOST:PORT
    #[arg(long, value_name = "ADDRESS", conflicts_with = "command")]
    pub incoming: Option<Address>,
    #[command(flatten)]
    pub key: KeyFlag,
    /// How long the guest has to shut down after SIGTERM [default: 25s]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub grace_period: Option<Duration>,
    /// How long a command waits for the guest's agent to start
    #[arg(long, value_name = "DURATION", value_parser = units::duration, default_value = "10m")]
    pub agent_timeout: Duration,
    /// Wait for `husk-jailer --pod-socket PATH`, instead of starting the jailer
    #[arg(long, value_name = "PATH")]
    pub pod_socket: Option<PathBuf>,
    /// Where throw-away disks and the packed root go [default: $TMPDIR, or /var/tmp]
    #[arg(long, value_name = "DIR", env = "HUSK_SCRATCH_DIR")]
    pub scratch_dir: Option<PathBuf>,
    /// How much the VMM logs
    #[arg(long, value_name = "LEVEL", default_value = "warning", value_parser = ["off", "error", "warning", "info", "debug", "trace"])]
    pub log_level: String,
    /// The form of log lines, on standard error
    #[arg(long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"])]
    pub log_format: String,
    /// Say nothing unless something goes wrong
    #[arg(long, short)]
    pub quiet: bool,
}
