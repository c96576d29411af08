//! Turns a plan into the VMM's configuration.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use protocol::modules::{FS_DRIVERS, ROOT_DRIVERS, ROOT_VARIABLE, SCSI_DRIVERS, WATCHDOG_DRIVERS};
use spec::{BootSource, ConsoleConfig, ConsolePort, Entropy, MachineConfig};
use spec::{MemoryHotplug, OnReset, VmConfig, Vsock, limits};

use crate::cache::Cache;
use crate::clone::{self, RestoreFiles};
use crate::disk::DiskSource;
use crate::passed_fds::PassedFds;
use crate::plan::{Boot, Kernel, Plan, Root};
use crate::registry::{VNC_SOCKET, VSOCK_SOCKET};
use crate::seed::GuestIdentity;
use crate::units::MIB;
use crate::{locate, rootfs, unpack};

const KERNEL_MEMORY_MIB: u64 = 512;
const DISK_MEMORY_MIB: u64 = 1024;
/// The least in which a small kernel and the agent run, beside the root.
const MIN_MEMORY_MIB: u64 = 48;
/// Linux adds memory in sections of this size.
const HOTPLUG_SLOT_MIB: u32 = 128;
/// The step in which memory can be plugged: one huge page.
const HOTPLUG_BLOCK_MIB: u32 = 2;
const GUEST_CID: u32 = 3;
/// A distribution's kernel would otherwise test each of its ciphers, and wait for a few ticks of its
/// clock in each RCU grace period, of which a boot has dozens.
const QUICK_BOOT: [&str; 2] = ["cryptomgr.notests", "rcupdate.rcu_expedited=1"];

/// Opens the VM's files. The configuration lacks the interfaces, which the jailer has yet to make.
pub fn prepare(
    plan: &Plan,
    identity: &GuestIdentity,
    has_command: bool,
    cache: Option<&Cache>,
    fds: &mut PassedFds,
) -> Result<(VmConfig, Option<RestoreFiles>)> {
    let (mut boot_source, mem_size_mib) = match &plan.boot {
        Boot::Snapshot { folder, index } => {
            let shared_memory = plan.needs_shared_memory();
            let (config, restore) = clone::prepare(folder, index, shared_memory, fds)?;
            return Ok((config, Some(restore)));
        }
        Boot::Drive => (
            BootSource::default(),
            plan.memory_mib.unwrap_or(DISK_MEMORY_MIB),
        ),
        Boot::Kernel(boot) => kernel_source(boot, plan, has_command, cache, fds)?,
    };
    (plan.firmware).open(plan.uefi_vars.as_deref(), &mut boot_source, fds)?;
    // UEFI firmware starts a kernel through its EFI stub, which the unpacked copy lacks.
    if let (Boot::Kernel(boot), Some(name), None, Some(cache)) = (
        &plan.boot,
        &boot_source.kernel_image_path,
        &boot_source.uefi,
        cache,
    ) && let Some(unpacked) = unpack::kernel(&boot.kernel, cache)
    {
        fds.substitute(name, unpacked);
    }
    for (name, contents) in &plan.fw_cfg {
        let (name, mut file) = (name.clone(), fds.scratch_file()?);
        file.write_all(contents)?;
        let path = fds.add(&name, file);
        boot_source.fw_cfg.push(spec::FwCfgFile { name, path });
    }
    let display = plan.display.then(|| display(plan, &boot_source, fds));
    let drives = plan.disks.iter().enumerate().map(|(index, disk)| {
        let earlier = plan.disks[..index]
            .iter()
            .filter(|other| other.id.is_none());
        let number = earlier.filter(|other| other.cdrom == disk.cdrom).count();
        let numbered = || format!("{}{number}", disk.id_prefix());
        disk.prepare(disk.id.clone().unwrap_or_else(numbered), identity, fds)
    });
    let mut drives = drives.collect::<Result<Vec<_>>>()?;
    if let (Boot::Kernel(Kernel { arguments, .. }), Some(first), true) =
        (&plan.boot, plan.disks.first(), plan.first_disk_is_root)
    {
        let names_root = arguments
            .split_whitespace()
            .any(|word| word.starts_with("root="));
        let is_image = matches!(first.source, DiskSource::Images(_));
        drives[0].is_root_device = !names_root && is_image && !first.cdrom;
    }
    // The agent mounts an image, so the VMM cannot tell that its drive is the root.
    if let Boot::Kernel(Kernel {
        root: Some(Root::Image),
        ..
    }) = &plan.boot
    {
        drives[0].fixed = true;
    }
    // Busy polling on the only CPU would take it from the guest. This is decided here because
    // the jailed VMM cannot read the cgroup's CPU quota.
    let has_one_cpu = std::thread::available_parallelism().is_ok_and(|count| count.get() < 2);
    let agent_port = ConsolePort {
        name: Some(protocol::CONSOLE_PORT.into()),
        ..ConsolePort::default()
    };
    let mut config = VmConfig {
        boot_source: Some(boot_source),
        machine: MachineConfig {
            vcpu_count: plan.cpus,
            max_vcpu_count: plan.max_cpus,
            max_device_count: plan.max_devices,
            sockets: plan.sockets,
            smt: plan.smt,
            threads_per_core: plan.threads_per_core,
            mem_size_mib,
            shared_memory: plan.needs_shared_memory(),
            // A reboot would kill the command, and starting it again could loop for ever.
            on_reset: if has_command {
                OnReset::Exit
            } else {
                OnReset::Restart
            },
            uuid: Some(identity.uuid.clone()),
            serial_number: plan.serial_number.clone(),
            huge_pages: plan.huge_pages,
            vcpu_affinity: plan.vcpu_affinity.clone(),
            pci_layout: plan.pci_layout,
            busy_poll_us: has_one_cpu.then_some(0),
            ..MachineConfig::default()
        },
        drives,
        display: display.transpose()?,
        balloon: plan.balloon,
        filesystems: (plan.shares.iter().enumerate())
            .map(|(index, share)| share.describe(&format!("share{index}")))
            .collect(),
        watchdog: plan.watchdog.map(|action| spec::Watchdog { action }),
        memory_hotplug: memory_hotplug(mem_size_mib, plan.max_memory_mib)?,
        vsock: Some(Vsock {
            guest_cid: GUEST_CID,
            uds_path: VSOCK_SOCKET.into(),
            vsock_id: None,
        }),
        entropy: plan.rng.then(Entropy::default),
        console: Some(ConsoleConfig {
            ports: vec![agent_port],
        }),
        ..VmConfig::default()
    };
    if let Some(model) = &plan.cpu_model {
        model.apply(&mut config);
    }
    config.validate()?;
    Ok((config, None))
}

fn display(plan: &Plan, source: &BootSource, fds: &mut PassedFds) -> Result<spec::Display> {
    let video_bios = source
        .firmware_path
        .as_ref()
        .map(|_| fds.open(&locate::video_bios()?));
    Ok(spec::Display {
        vnc_socket: Some(VNC_SOCKET.into()),
        video_bios_path: video_bios.transpose()?,
        tablet: plan.tablet,
    })
}

/// The virtio-mem device through which the memory can grow from `boot_mib` to `max_mib`.
fn memory_hotplug(boot_mib: u64, max_mib: Option<u64>) -> Result<Option<MemoryHotplug>> {
    let Some(max_mib) = max_mib.filter(|max_mib| *max_mib != boot_mib) else {
        return Ok(None);
    };
    ensure!(
        (boot_mib..=limits::MEMORY_MIB).contains(&max_mib),
        "--max-memory must be from the VM's {boot_mib} MiB of memory to {} MiB",
        limits::MEMORY_MIB
    );
    Ok(Some(MemoryHotplug {
        total_size_mib: ((max_mib - boot_mib) as u32).next_multiple_of(HOTPLUG_SLOT_MIB),
        slot_size_mib: HOTPLUG_SLOT_MIB,
        block_size_mib: HOTPLUG_BLOCK_MIB,
    }))
}

/// The boot source, and the memory that goes with it.
fn kernel_source(
    boot: &Kernel,
    plan: &Plan,
    has_command: bool,
    cache: Option<&Cache>,
    fds: &mut PassedFds,
) -> Result<(BootSource, u64)> {
    let Kernel {
        kernel,
        initrd,
        arguments,
        root,
        modules,
    } = boot;
    let (given_mib, has_memory_hotplug) = (plan.memory_mib, plan.max_memory_mib.is_some());
    let kernel_image_path = Some(fds.open(kernel)?);
    let mut initrd_path = initrd
        .as_deref()
        .map(|initrd| fds.open(initrd))
        .transpose()?;
    let mut memory_mib = given_mib.unwrap_or(KERNEL_MEMORY_MIB);
    // A kernel that panics before it has found the pvpanic device resets, instead of hanging.
    let mut words = vec!["console=ttyS0", "panic=-1"];
    let init = format!("rdinit={}", rootfs::INIT);
    let root_disk = format!("{ROOT_VARIABLE}=/dev/vda");
    if let Some(root) = root {
        let (name, root_mib) = pack(root, kernel, modules.as_deref(), plan, cache, fds)?;
        // The archive and its files are in memory together, and tmpfs takes half of what is left.
        let needed = 3 * root_mib + MIN_MEMORY_MIB;
        memory_mib = given_mib.unwrap_or(match root {
            Root::Folder(_) => KERNEL_MEMORY_MIB + (3 * root_mib).next_multiple_of(128) - 128,
            Root::Image => DISK_MEMORY_MIB,
        });
        ensure!(
            memory_mib >= needed,
            "a root of {root_mib} MiB needs --memory {needed}M or more"
        );
        initrd_path = Some(name);
        words.push(&init);
        words.extend(QUICK_BOOT);
        words.extend(matches!(root, Root::Image).then_some(&*root_disk));
    }
    // Plugged memory is of use only once it is online, and can be unplugged only if it is movable.
    words.extend(has_memory_hotplug.then_some("memhp_default_state=online_movable"));
    words.extend(has_command.then_some("quiet"));
    // The user's arguments come last, so they override ours.
    words.extend(Some(arguments.as_str()).filter(|arguments| !arguments.is_empty()));
    let boot_args = Some(words.join(" "));
    Ok((
        BootSource {
            kernel_image_path,
            initrd_path,
            boot_args,
            ..BootSource::default()
        },
        memory_mib,
    ))
}

/// Packs the initramfs into a scratch file. Gives its name, and its unpacked size in MiB.
fn pack(
    root: &Root,
    kernel: &Path,
    modules: Option<&Path>,
    plan: &Plan,
    cache: Option<&Cache>,
    fds: &mut PassedFds,
) -> Result<(String, u64)> {
    let modules = locate::modules(kernel, modules)?;
    let mut more_drivers = Vec::new();
    if (plan.disks.iter()).any(|disk| disk.cdrom || disk.bus == spec::DriveBus::Scsi) {
        more_drivers.extend(SCSI_DRIVERS);
    }
    if plan.needs_shared_memory() {
        more_drivers.extend(FS_DRIVERS);
    }
    if plan.watchdog.is_some() {
        more_drivers.extend(WATCHDOG_DRIVERS);
    }
    let (folder, name) = match root {
        Root::Folder(folder) => (Some(&**folder), format!("{} (packed)", folder.display())),
        Root::Image => {
            more_drivers.extend(ROOT_DRIVERS);
            (None, "initramfs".into())
        }
    };
    // Each module costs time at boot, and every device of `husk run` is on PCI.
    let mut absent_drivers = vec!["virtio_mmio"];
    absent_drivers.extend(plan.balloon.is_none().then_some("virtio_balloon"));
    absent_drivers.extend(plan.max_memory_mib.is_none().then_some("virtio_mem"));
    let drivers = modules.as_deref().map(|folder| rootfs::Drivers {
        folder,
        more: &more_drivers,
        absent: &absent_drivers,
        cache,
    });
    let archive = fds.scratch_file()?;
    let size = rootfs::pack(folder, &locate::program("husk-agent")?, drivers, &archive)?;
    Ok((fds.add(name, archive), size.div_ceil(MIB)))
}
