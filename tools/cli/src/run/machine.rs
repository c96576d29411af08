//! Turns a plan into the VMM's configuration.

use std::path::Path;

use anyhow::{Result, ensure};
use launcher::GuestInterface;
use spec::{BootSource, ConsoleConfig, ConsolePort, Entropy, MacAddress, MachineConfig};
use spec::{NetworkInterface, OnReset, VmConfig, Vsock};

use super::clone::{self, Restore};
use super::disk::Source;
use super::loans::Loans;
use super::plan::{Boot, Kernel, Plan};
use super::seed::Identity;
use super::{locate, rootfs};
use crate::registry::VSOCK_SOCKET;
use crate::units::MIB;

const KERNEL_MEMORY_MIB: u64 = 512;
const FIRMWARE_MEMORY_MIB: u64 = 1024;
/// The least in which a small kernel and the agent run, beside the root.
const LEAST_MEMORY_MIB: u64 = 48;
const GUEST_CID: u32 = 3;

/// Opens the VM's files. The configuration lacks the interfaces, which the jailer has yet to make.
pub fn prepare(
    plan: &Plan,
    identity: &Identity,
    has_command: bool,
    loans: &mut Loans,
) -> Result<(VmConfig, Option<Restore>)> {
    let (boot_source, mem_size_mib) = match &plan.boot {
        Boot::Snapshot { folder, index } => {
            let (config, restore) = clone::prepare(folder, index, loans)?;
            return Ok((config, Some(restore)));
        }
        Boot::Firmware(given) => {
            let firmware_path =
                Some(loans.open(&given.clone().map_or_else(locate::firmware, Ok)?)?);
            (
                BootSource {
                    firmware_path,
                    ..BootSource::default()
                },
                plan.memory_mib.unwrap_or(FIRMWARE_MEMORY_MIB),
            )
        }
        Boot::Kernel(boot) => kernel_source(boot, plan.memory_mib, has_command, loans)?,
    };
    let drives = plan
        .disks
        .iter()
        .enumerate()
        .map(|(index, disk)| disk.prepare(format!("disk{index}"), identity, loans));
    let mut drives = drives.collect::<Result<Vec<_>>>()?;
    if let (Boot::Kernel(Kernel { arguments, .. }), Some(first), true) =
        (&plan.boot, plan.disks.first(), plan.first_disk_is_root)
    {
        let names_root = arguments
            .split_whitespace()
            .any(|word| word.starts_with("root="));
        drives[0].is_root_device = !names_root && matches!(first.source, Source::Images(_));
    }
    // Polling on the only CPU would take it from the guest. The jailed VMM cannot see its quota.
    let has_one_cpu = std::thread::available_parallelism().is_ok_and(|count| count.get() < 2);
    let agent_port = ConsolePort {
        name: Some(protocol::CONSOLE_PORT.into()),
        ..ConsolePort::default()
    };
    let config = VmConfig {
        boot_source: Some(boot_source),
        machine: MachineConfig {
            vcpu_count: plan.cpus,
            sockets: plan.sockets,
            smt: plan.smt,
            mem_size_mib,
            // A command does not outlive a reboot, and running it again could go on for ever.
            on_reset: if has_command {
                OnReset::Exit
            } else {
                OnReset::Restart
            },
            uuid: Some(identity.uuid.clone()),
            serial_number: plan.serial_number.clone(),
            busy_poll_us: has_one_cpu.then_some(0),
            ..MachineConfig::default()
        },
        drives,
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
    config.validate()?;
    Ok((config, None))
}

/// The boot source, and the memory that goes with it.
fn kernel_source(
    boot: &Kernel,
    given_mib: Option<u64>,
    has_command: bool,
    loans: &mut Loans,
) -> Result<(BootSource, u64)> {
    let Kernel {
        kernel,
        initrd,
        arguments,
        rootfs,
        modules,
    } = boot;
    let kernel_image_path = Some(loans.open(kernel)?);
    let mut initrd_path = initrd
        .as_deref()
        .map(|initrd| loans.open(initrd))
        .transpose()?;
    let mut memory_mib = given_mib.unwrap_or(KERNEL_MEMORY_MIB);
    // A kernel that panics before it has found the pvpanic device resets, instead of hanging.
    let mut words = vec!["console=ttyS0", "panic=-1"];
    let init = format!("rdinit={}", rootfs::INIT);
    if let Some(folder) = rootfs {
        let (name, root_mib) = pack(folder, kernel, modules.as_deref(), loans)?;
        // The archive and its files are in memory together, and tmpfs takes half of what is left.
        let needed = 3 * root_mib + LEAST_MEMORY_MIB;
        memory_mib =
            given_mib.unwrap_or(KERNEL_MEMORY_MIB + (3 * root_mib).next_multiple_of(128) - 128);
        ensure!(
            memory_mib >= needed,
            "a root of {root_mib} MiB needs --memory {needed}M or more"
        );
        initrd_path = Some(name);
        words.push(&init);
    }
    words.extend(has_command.then_some("quiet"));
    // The user's come last, and so win.
    words.extend(Some(arguments.as_str()).filter(|arguments| !arguments.is_empty()));
    let boot_args = Some(words.join(" "));
    Ok((
        BootSource {
            kernel_image_path,
            initrd_path,
            boot_args,
            firmware_path: None,
        },
        memory_mib,
    ))
}

fn pack(
    folder: &Path,
    kernel: &Path,
    modules: Option<&Path>,
    loans: &mut Loans,
) -> Result<(String, u64)> {
    let modules = locate::modules(kernel, modules)?;
    let archive = loans.scratch_file()?;
    let size = rootfs::pack(
        folder,
        &locate::program("husk-agent")?,
        modules.as_deref(),
        &archive,
    )?;
    Ok((
        loans.add(format!("{} (packed)", folder.display()), archive),
        size.div_ceil(MIB),
    ))
}

/// The interfaces that the jailer has made.
pub fn interfaces(vmm: &launcher::Vm) -> Vec<NetworkInterface> {
    let describe = |(index, interface): (usize, &GuestInterface)| NetworkInterface {
        iface_id: format!("eth{index}"),
        host_dev_name: interface.name.clone(),
        guest_mac: interface.mac.map(|mac| MacAddress(mac.0)),
        mtu: interface.mtu.try_into().ok(),
        vhost_net: interface.vhost,
        num_queue_pairs: Some(interface.queue_pairs),
        ..NetworkInterface::default()
    };
    vmm.interfaces().iter().enumerate().map(describe).collect()
}
