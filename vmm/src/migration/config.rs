//! Makes the target's configuration fit the guest that is coming.
//!
//! The result starts as the target's own, and takes named fields from the source's. So the stream
//! cannot name a file, a socket or a tap, even through a field that is added later.

use std::fmt::Debug;

use spec::{CpuConfigSource, Drive, MachineConfig, NetworkInterface, VmConfig};

use crate::error::{Context, Result, ensure};
use crate::precopy;

/// Refuses what has state that a migration cannot follow.
pub fn ensure_movable(config: &VmConfig) -> Result<()> {
    precopy::ensure_writes_are_logged(config)?;
    let id = config
        .pmem
        .iter()
        .find(|pmem| !pmem.read_only)
        .map(|it| &it.id);
    ensure!(
        id.is_none(),
        Unsupported: "{} is a writable pmem file, which has no lock to hand over; detach it first",
        id.map_or("", String::as_str)
    );
    Ok(())
}

/// The configuration that the target runs the guest with. What it must have of its own, such as the
/// memory that its cgroup allows for, has to be the same on both sides.
pub fn reconcile(own: &VmConfig, theirs: &VmConfig) -> Result<VmConfig> {
    ensure_movable(theirs)?;
    let mut config = VmConfig {
        machine: machine(&own.machine, &theirs.machine)?,
        cpu_config: (theirs.cpu_config.clone())
            .filter(|it| matches!(it, CpuConfigSource::Inline(_))),
        drives: pair(
            "drive",
            &own.drives,
            &theirs.drives,
            |it| &it.drive_id,
            drive,
        )?,
        network_interfaces: pair(
            "interface",
            &own.network_interfaces,
            &theirs.network_interfaces,
            |it| &it.iface_id,
            interface,
        )?,
        pmem: pair("pmem device", &own.pmem, &theirs.pmem, |it| &it.id, pmem)?,
        balloon: theirs.balloon,
        entropy: theirs.entropy.clone(),
        watchdog: theirs.watchdog,
        mmds_config: theirs.mmds_config.clone(),
        ..own.clone()
    };
    // A side that has both kinds of firmware follows the source's choice.
    if let Some(source) = (config.boot_source.as_mut()).filter(|it| it.firmware_path.is_some()) {
        match theirs.uefi() {
            Some(_) => source.firmware_path = None,
            None => source.uefi = None,
        }
    }
    let both = (&config, theirs);
    same("the kernel, BIOS, UEFI and SMM", both, |config| {
        let source = config.boot_source.clone().unwrap_or_default();
        let [kernel, bios] =
            [source.kernel_image_path, source.firmware_path].map(|it| it.is_some());
        [kernel, bios, source.uefi.is_some(), config.has_smm()]
    })?;
    same("the pluggable memory", both, |it| it.memory_hotplug)?;
    same("the vsock id", both, |it| {
        Some(it.vsock.as_ref()?.guest_cid)
    })?;
    same("the screen and the tablet", both, |it| {
        [it.display.is_some(), it.has_tablet()]
    })?;
    same("the console's ports", both, |config| {
        let ports = config.console.iter().flat_map(|console| &console.ports);
        Vec::from_iter(ports.map(|port| (port.name.clone(), port.console)))
    })?;
    config.validate()?;
    Ok(config)
}

fn machine(own: &MachineConfig, theirs: &MachineConfig) -> Result<MachineConfig> {
    same("the memory in MiB", (own, theirs), |it| it.mem_size_mib)?;
    same("the most vCPUs", (own, theirs), MachineConfig::max_vcpus)?;
    Ok(MachineConfig {
        vcpu_count: theirs.vcpu_count,
        max_vcpu_count: theirs.max_vcpu_count,
        smt: theirs.smt,
        sockets: theirs.sockets,
        threads_per_core: theirs.threads_per_core,
        cpu_template: theirs.cpu_template.clone(),
        max_device_count: theirs.max_device_count,
        pci_layout: theirs.pci_layout,
        uuid: theirs.uuid.clone(),
        serial_number: theirs.serial_number.clone(),
        ..own.clone()
    })
}

fn drive(own: &Drive, theirs: &Drive) -> Result<Drive> {
    let both = (own, theirs);
    same("whether it is a CD-ROM drive", both, |it| it.cdrom)?;
    same("whether it is read-only", both, Drive::read_only)?;
    let mut drive = Drive {
        drive_id: theirs.drive_id.clone(),
        is_root_device: theirs.is_root_device,
        fixed: theirs.fixed,
        partuuid: theirs.partuuid.clone(),
        cache_type: theirs.cache_type,
        rate_limiter: own.rate_limiter.or(theirs.rate_limiter),
        num_queues: theirs.num_queues,
        boot_order: theirs.boot_order,
        serial: theirs.serial.clone(),
        bus: theirs.bus,
        ..own.clone()
    };
    // The disc has been taken out.
    if theirs.path_on_host.is_none() {
        (drive.path_on_host, drive.data_file) = (None, None);
        (drive.format, drive.backing) = Default::default();
    }
    same("the formats of its images", (&drive, theirs), |drive| {
        let top = drive.path_on_host.iter().map(|_| drive.format);
        Vec::from_iter(top.chain(drive.backing.iter().map(|image| image.format)))
    })?;
    same("the number of its files", (&drive, theirs), |it| {
        [it.top_paths().count(), it.paths().count()]
    })?;
    Ok(drive)
}

fn interface(own: &NetworkInterface, theirs: &NetworkInterface) -> Result<NetworkInterface> {
    same("the number of queues", (own, theirs), |it| {
        it.num_queue_pairs.unwrap_or(1)
    })?;
    Ok(NetworkInterface {
        iface_id: theirs.iface_id.clone(),
        guest_mac: theirs.guest_mac,
        mtu: theirs.mtu,
        rx_rate_limiter: own.rx_rate_limiter.or(theirs.rx_rate_limiter),
        tx_rate_limiter: own.tx_rate_limiter.or(theirs.tx_rate_limiter),
        ..own.clone()
    })
}

fn pmem(own: &spec::Pmem, theirs: &spec::Pmem) -> Result<spec::Pmem> {
    Ok(spec::Pmem {
        id: theirs.id.clone(),
        root_device: theirs.root_device,
        ..own.clone()
    })
}

/// Merges each of the source's devices with the target's of the same id. One that was plugged in
/// under another id gets the first that is left. Those left after that have been unplugged.
fn pair<T>(
    kind: &str,
    own: &[T],
    theirs: &[T],
    id: fn(&T) -> &String,
    merge: fn(&T, &T) -> Result<T>,
) -> Result<Vec<T>> {
    let mut spare = (own.iter()).filter(|own| theirs.iter().all(|theirs| id(theirs) != id(own)));
    let merge_one = |theirs: &T| {
        let name = id(theirs);
        let own = own
            .iter()
            .find(|own| id(own) == name)
            .or_else(|| spare.next());
        let own = own.context(format_args!(
            "the VM has the {kind} {name:?}, and this side has none for it"
        ))?;
        merge(own, theirs).context(format_args!("the {kind} {name:?}"))
    };
    theirs.iter().map(merge_one).collect()
}

fn same<T, V: PartialEq + Debug>(
    what: &str,
    (own, theirs): (&T, &T),
    get: impl Fn(&T) -> V,
) -> Result<()> {
    let (own, theirs) = (get(own), get(theirs));
    ensure!(
        own == theirs,
        "the two sides differ in {what}: {theirs:?} on the source, and {own:?} here"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Every name of a host resource starts with `side`.
    fn config(side: &str, second_drive: &str) -> VmConfig {
        let name = |what: &str| format!("{side}/{what}");
        let drive = |id: &str| {
            json!({
                "drive_id": id, "is_root_device": false, "path_on_host": name(id), "format": "qcow2",
                "data_file": name("data"), "backing": [{"path": name("base")}],
            })
        };
        let uefi = json!({"code_path": name("code"), "vars_path": name("vars")});
        let config = json!({
            "boot-source": {"uefi": uefi, "fw_cfg": [{"name": "opt/a", "path": name("a")}]},
            "drives": [drive("first"), drive(second_drive)],
            "network-interfaces": [{"iface_id": "net", "host_dev_name": format!("{side}0")}],
            "pmem": [{"id": "pmem", "path_on_host": name("pmem"), "read_only": true}],
            "vsock": {"guest_cid": 3, "uds_path": name("vsock")},
            "console": {"ports": [{"name": "port", "file": name("port")}]},
            "display": {"vnc_socket": name("vnc")},
            "serial": {"serial_out_path": name("serial")},
            "logger": {"log_path": name("log")},
            "metrics": {"metrics_path": name("metrics")},
        });
        serde_json::from_value(config).unwrap()
    }

    #[test]
    fn no_name_of_the_sources_gets_into_the_result() {
        let mut theirs = config("theirs", "plugged");
        theirs.cpu_config = Some(CpuConfigSource::Path("theirs/cpu".into()));
        let result = reconcile(&config("own", "spare"), &theirs).unwrap();
        assert!(!json!(result).to_string().contains("theirs"), "{result:?}");
        let second = &result.drives[1];
        let found = (second.drive_id.as_str(), second.path_on_host.as_deref());
        assert_eq!(found, ("plugged", Some("own/spare")));
    }

    #[test]
    fn a_difference_that_the_guest_would_notice_is_named() {
        type Change = fn(&mut VmConfig);
        let changes: [(Change, &str); 4] = [
            (
                |it| it.machine.mem_size_mib = 256,
                "256 on the source, and 128 here",
            ),
            (
                |it| it.drives[0].backing.clear(),
                "\"first\": the two sides differ in the formats",
            ),
            (|it| it.drives.push(Drive::default()), "this side has none"),
            (|it| it.display = None, "the screen"),
        ];
        for (change, expected) in changes {
            let mut theirs = config("theirs", "second");
            change(&mut theirs);
            let error = reconcile(&config("own", "second"), &theirs).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
