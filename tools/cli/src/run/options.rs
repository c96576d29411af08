//! The flags of `husk run`.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use launcher::NetworkRequest;
use manifest::{VOLUMES_FOLDER, Volumes};

use super::disk::{Disk, Source};
use super::plan::{Boot, Kernel, Plan};
use super::seed::{CloudInit, SeedFormat};
use super::{clone, kubevirt};
use crate::{registry, session, units};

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
  serial=TEXT, boot=ORDER, queues=N, direct, on-error=pause|report

Exit status:
  0    the guest powered off         4    the VM was stopped by force
  1    the VMM failed                5    the firmware found nothing to boot
  3    the guest's kernel panicked   125  the VM could not be set up
With a command it is the command's; 126 if that cannot be run, and 127 if it does not exist.

Examples:
  husk run --kernel vmlinuz --rootfs ./root -- uname -a
  husk run --disk debian.qcow2,size=20G,overlay=web.qcow2 --user-data cloud.yaml";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Options {
    /// A KubeVirt manifest that describes the VM; flags win over it
    #[arg(conflicts_with = "kernel")]
    manifest: Option<PathBuf>,
    /// Where the manifest's volumes are
    #[arg(long, value_name = "DIR", default_value = VOLUMES_FOLDER, requires = "manifest")]
    volumes: PathBuf,
    /// Start a clone of what `husk snapshot` saved; its changes to the disks are thrown away
    #[arg(long, value_name = "DIR", conflicts_with_all = [
        "manifest", "kernel", "firmware", "disks", "cpus", "memory", "uuid", "serial_number", "CloudInitFlags",
    ])]
    from_snapshot: Option<PathBuf>,
    /// The VM's name, for the other commands [default: from its disk or root folder]
    #[arg(long, short, env = "HUSK_NAME", value_parser = registry::parse_name)]
    name: Option<String>,
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    cloud_init: CloudInitFlags,
    #[command(flatten)]
    pub supervision: Supervision,
    #[command(flatten)]
    pub how: session::Options,
    /// Run this in the guest, through its agent, and then end the VM
    #[arg(last = true, help_heading = "The command")]
    pub command: Vec<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The machine")]
struct Machine {
    /// Boot this kernel, a bzImage or an ELF file, instead of a disk
    #[arg(long, short, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// The kernel's initial RAM disk
    #[arg(long, value_name = "FILE", requires = "kernel")]
    initrd: Option<PathBuf>,
    /// Add this to the kernel's command line
    #[arg(
        long,
        value_name = "TEXT",
        requires = "kernel",
        allow_hyphen_values = true
    )]
    append: Vec<String>,
    /// Make a copy of this folder the guest's root, in memory, with husk-agent as init
    #[arg(
        long,
        value_name = "DIR",
        requires = "kernel",
        conflicts_with = "initrd"
    )]
    rootfs: Option<PathBuf>,
    /// The kernel's modules, for --rootfs [default: /lib/modules/VERSION]
    #[arg(long, value_name = "DIR", requires = "rootfs")]
    modules: Option<PathBuf>,
    /// The BIOS that boots a disk [default: the installed SeaBIOS]
    #[arg(long, value_name = "FILE", conflicts_with = "kernel")]
    firmware: Option<PathBuf>,
    /// Add a disk; its options are listed below
    #[arg(long = "disk", short, value_name = "IMAGE[,OPTION...]")]
    disks: Vec<Disk>,
    /// The number of vCPUs [default: 1]
    #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=spec::limits::VCPUS.into()))]
    cpus: Option<u8>,
    /// Memory, such as 512M or 2G [default: 512M, or 1G to boot a disk]
    #[arg(long, short, value_name = "SIZE", value_parser = units::mebibytes)]
    memory: Option<u64>,
    /// Add an interface: bridge, masquerade, tc, tap=NAME or none, then any of interface=NAME,
    /// mac=MAC, port=PORT, subnet=CIDR, queues=N and vhost [default: bridge in a pod, else none]
    #[arg(long = "network", value_name = "BINDING[,OPTION...]")]
    networks: Vec<NetworkRequest>,
    /// Have husk-agent set the guest's network up, in place of DHCP; --rootfs implies it
    #[arg(long)]
    agent_network: bool,
    /// The guest's host name [default: the pod's, or the VM's name]
    #[arg(long, value_name = "NAME")]
    hostname: Option<String>,
    /// The system UUID in SMBIOS [default: made from the name]
    #[arg(long)]
    uuid: Option<String>,
    /// The system serial number in SMBIOS
    #[arg(long, value_name = "TEXT")]
    serial_number: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "cloud-init")]
struct CloudInitFlags {
    /// User data, which the guest gets byte for byte
    #[arg(long, value_name = "FILE")]
    user_data: Option<PathBuf>,
    /// Network configuration, in the seed's own format
    #[arg(long, value_name = "FILE")]
    network_data: Option<PathBuf>,
    /// A file of public keys for the default user, or one such key
    #[arg(long = "ssh-key", value_name = "FILE")]
    ssh_keys: Vec<String>,
    /// cloud-init runs again when this changes [default: the system UUID]
    #[arg(long, value_name = "TEXT")]
    instance_id: Option<String>,
    /// The kind of seed disk [default: nocloud]
    #[arg(long, value_name = "FORMAT")]
    seed: Option<SeedFormat>,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Running it")]
pub struct Supervision {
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

impl Options {
    pub fn plan(&mut self) -> Result<Plan> {
        ensure!(
            !self.command.is_empty() || !self.how.are_given(),
            "--tty, --env, --workdir and --user are for a command, which goes after --"
        );
        let flags = &mut self.machine;
        let mut plan = match (&self.manifest, flags.kernel.take()) {
            _ if let Some(folder) = self.from_snapshot.take() => {
                clone::plan(folder, &flags.networks)?
            }
            (Some(path), _) => kubevirt::plan(path, &Volumes(self.volumes.clone()))?,
            (None, Some(kernel)) => Plan::new(Boot::Kernel(Kernel {
                kernel,
                initrd: flags.initrd.take(),
                arguments: flags.append.join(" "),
                rootfs: flags.rootfs.take(),
                modules: flags.modules.take(),
            })),
            (None, None) if flags.disks.is_empty() => {
                bail!("there is nothing to boot: give --disk, --kernel or a manifest")
            }
            (None, None) => Plan::new(Boot::Firmware(None)),
        };
        // A flag wins over the manifest.
        if let Boot::Firmware(firmware) = &mut plan.boot {
            *firmware = flags.firmware.take();
        }
        if let Some(cpus) = flags.cpus {
            (plan.cpus, plan.sockets, plan.smt) = (cpus, None, false);
        }
        if !flags.networks.is_empty() {
            plan.networks = Some(std::mem::take(&mut flags.networks));
        }
        plan.name = self.name.take().or(plan.name);
        // A cloud image learns its host name from the seed.
        let wants_seed = flags.hostname.is_some()
            && self.manifest.is_none()
            && matches!(plan.boot, Boot::Firmware(_));
        plan.hostname = flags.hostname.take().or(plan.hostname);
        plan.memory_mib = flags.memory.or(plan.memory_mib);
        plan.uuid = flags.uuid.take().or(plan.uuid);
        plan.serial_number = flags.serial_number.take().or(plan.serial_number);
        plan.agent_network |= flags.agent_network;
        plan.disks.append(&mut flags.disks);
        plan.disks
            .extend(self.cloud_init.read(wants_seed)?.map(Disk::seed));
        let seeds = plan
            .disks
            .iter()
            .filter(|disk| matches!(disk.source, Source::Seed(_)));
        ensure!(
            seeds.count() < 2,
            "the manifest has a cloud-init volume already, and cloud-init reads only one"
        );
        Ok(plan)
    }
}

impl CloudInitFlags {
    fn read(&self, is_wanted: bool) -> Result<Option<CloudInit>> {
        let files = [&self.user_data, &self.network_data];
        let has_files = files.iter().any(|file| file.is_some()) || !self.ssh_keys.is_empty();
        if !is_wanted && !has_files && self.seed.is_none() && self.instance_id.is_none() {
            return Ok(None);
        }
        let mut ssh_keys = Vec::new();
        for source in &self.ssh_keys {
            ssh_keys.extend(public_keys(source)?);
        }
        Ok(Some(CloudInit {
            format: self.seed.unwrap_or(SeedFormat::Nocloud),
            user_data: self.user_data.as_deref().map(read).transpose()?,
            network_data: self.network_data.as_deref().map(read).transpose()?,
            instance_id: self.instance_id.clone(),
            ssh_keys,
        }))
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    super::seed::read_limited(path).with_context(|| format!("cannot read {}", path.display()))
}

fn public_keys(source: &str) -> Result<Vec<String>> {
    let is_key = |line: &str| line.contains(" AAAA");
    let is_inline = is_key(source) && fs::metadata(source).is_err();
    let text = if is_inline {
        source.into()
    } else {
        String::from_utf8_lossy(&read(source.as_ref())?).into_owned()
    };
    ensure!(
        !text.contains("PRIVATE KEY"),
        "{source} is a private key; give the public one, which ends in .pub"
    );
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let keys: Vec<_> = lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .map(String::from)
        .collect();
    ensure!(
        !keys.is_empty() && keys.iter().all(|key| is_key(key)),
        "{source} does not hold public keys, one to a line, such as `ssh-ed25519 AAAA...`"
    );
    Ok(keys)
}

#[test]
fn key_files_may_come_from_windows_but_may_not_be_private() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let keys = |text: &str| {
        fs::write(&file, text).unwrap();
        public_keys(file.path().to_str().unwrap())
    };
    let both = keys("\u{feff}ssh-rsa AAAA1 me\r\n\r\n# old\r\nssh-ed25519 AAAA2\r\n").unwrap();
    assert_eq!(both, ["ssh-rsa AAAA1 me", "ssh-ed25519 AAAA2"]);
    assert!(
        keys("-----BEGIN OPENSSH PRIVATE KEY-----")
            .unwrap_err()
            .to_string()
            .contains("private")
    );
    assert!(keys("").is_err());
    assert_eq!(public_keys("ssh-rsa AAAA3").unwrap(), ["ssh-rsa AAAA3"]);
}
