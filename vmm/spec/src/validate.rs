//! The one validator. It judges a configuration without looking at the host.

use std::collections::BTreeSet;
use std::fmt::Display;

use crate::*;

/// The most that one VM can have.
pub mod limits {
    pub const VCPUS: u8 = 32;
    /// 4 TiB.
    pub const MEMORY_MIB: u64 = 4 << 20;
    /// As many as fit on a PCI bus. MMIO has room for fewer.
    pub const DEVICES: usize = 31;
    /// Queues of a drive, or queue pairs of an interface.
    pub const QUEUES: u16 = 32;
    pub const CONSOLE_PORTS: usize = 31;
    pub const BACKING_IMAGES: usize = 32;
    /// Bytes in a drive's serial number.
    pub const DRIVE_SERIAL: usize = 20;
}

/// A value that cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct Invalid {
    pub field: String,
    pub problem: String,
}

type Verdict = Result<(), Invalid>;

/// Judges the fields of the object at one path.
struct Fields(String);

impl Fields {
    fn of(path: impl Display) -> Self {
        Self(format!("{path}."))
    }

    fn require(&self, holds: bool, field: &str, problem: impl Display) -> Verdict {
        if holds {
            return Ok(());
        }
        Err(Invalid {
            field: format!("{}{field}", self.0),
            problem: problem.to_string(),
        })
    }

    fn within<T: PartialOrd + Display>(&self, field: &str, value: T, low: T, high: T) -> Verdict {
        let holds = low <= value && value <= high;
        self.require(
            holds,
            field,
            format_args!("{value} is not between {low} and {high}"),
        )
    }

    fn device_id<'a>(&self, field: &str, id: &'a str, seen: &mut BTreeSet<&'a str>) -> Verdict {
        let legal = |c: char| c.is_alphanumeric() || "_-".contains(c);
        let well_formed = (1..=64).contains(&id.len()) && id.chars().all(legal);
        let rule = format_args!("{id:?} is not 1 to 64 letters, digits, '_' and '-'");
        self.require(well_formed, field, rule)?;
        self.require(seen.insert(id), field, format_args!("{id:?} is used twice"))
    }
}

/// Checks the id of a VM.
pub fn validate_id(id: &str) -> Verdict {
    let legal = |c: char| c.is_ascii_alphanumeric() || c == '-';
    let well_formed = (1..=64).contains(&id.len()) && id.chars().all(legal);
    let rule = format_args!("{id:?} is not 1 to 64 letters, digits and '-'");
    Fields(String::new()).require(well_formed, "id", rule)
}

impl VmConfig {
    /// Checks what is there. A configuration that still lacks its boot source passes.
    pub fn validate(&self) -> Verdict {
        machine(&self.machine)?;
        self.validate_device_count()?;
        self.boot_source.iter().try_for_each(boot_source)?;
        self.console.iter().try_for_each(console)?;
        self.memory_hotplug.iter().try_for_each(memory_hotplug)?;
        self.validate_storage()?;
        self.validate_network()?;
        if let Some(vsock) = &self.vsock {
            Fields::of("vsock").within("guest_cid", vsock.guest_cid, 3, u32::MAX - 1)?;
        }
        if let Some(balloon) = &self.balloon {
            let at = Fields::of("balloon");
            at.within(
                "amount_mib",
                balloon.amount_mib.into(),
                0,
                self.machine.mem_size_mib,
            )?;
            let instead = "not supported; use free_page_reporting";
            at.require(!balloon.free_page_hinting, "free_page_hinting", instead)?;
            let huge = self.machine.huge_pages == HugePages::Hugetlb2M;
            at.require(
                !huge,
                "amount_mib",
                "a balloon cannot free parts of 2M huge pages",
            )?;
        }
        Ok(())
    }

    fn validate_device_count(&self) -> Verdict {
        let counts = [
            ("vsock", self.vsock.iter().len()),
            ("entropy", self.entropy.iter().len()),
            ("balloon", self.balloon.iter().len()),
            ("memory-hotplug", self.memory_hotplug.iter().len()),
            ("console", self.console.iter().len()),
            ("pmem", self.pmem.len()),
            ("network-interfaces", self.network_interfaces.len()),
            ("drives", self.drives.len()),
        ];
        let total: usize = counts.iter().map(|(_, count)| count).sum();
        let most = counts.into_iter().max_by_key(|(_, count)| *count);
        Fields(String::new()).require(
            total <= limits::DEVICES,
            most.unwrap_or_default().0,
            format_args!("a VM has at most {} devices, not {total}", limits::DEVICES),
        )
    }

    fn validate_storage(&self) -> Verdict {
        let mut ids = BTreeSet::new();
        let mut roots = 0;
        let one_root = "another device is the root already";
        for (index, config) in self.drives.iter().enumerate() {
            let at = Fields::of(format_args!("drives[{index}]"));
            at.device_id("drive_id", &config.drive_id, &mut ids)?;
            roots += u32::from(config.is_root_device);
            at.require(roots <= 1, "is_root_device", one_root)?;
            drive(&at, config)?;
        }
        ids.clear();
        for (index, pmem) in self.pmem.iter().enumerate() {
            let at = Fields::of(format_args!("pmem[{index}]"));
            at.device_id("id", &pmem.id, &mut ids)?;
            roots += u32::from(pmem.root_device);
            at.require(roots <= 1, "root_device", one_root)?;
        }
        Ok(())
    }

    fn validate_network(&self) -> Verdict {
        let (mut ids, mut taps, mut macs) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        let taken = "another interface has it already";
        for (index, net) in self.network_interfaces.iter().enumerate() {
            let at = Fields::of(format_args!("network-interfaces[{index}]"));
            at.device_id("iface_id", &net.iface_id, &mut ids)?;
            at.require(!net.host_dev_name.is_empty(), "host_dev_name", "is empty")?;
            at.require(taps.insert(&net.host_dev_name), "host_dev_name", taken)?;
            at.require(
                net.guest_mac.is_none_or(|mac| macs.insert(mac.0)),
                "guest_mac",
                taken,
            )?;
            at.within("mtu", net.mtu.unwrap_or(1500), 68, u16::MAX)?;
            at.within(
                "num_queue_pairs",
                net.num_queue_pairs.unwrap_or(1),
                1,
                limits::QUEUES,
            )?;
            let limited = net.rx_rate_limiter.or(net.tx_rate_limiter).is_some();
            at.require(
                !(net.vhost_net && limited),
                "vhost_net",
                "cannot be rate limited",
            )?;
        }
        let Some(mmds) = &self.mmds_config else {
            return Ok(());
        };
        let at = Fields::of("mmds-config");
        let field = "network_interfaces";
        at.require(!mmds.network_interfaces.is_empty(), field, "is empty")?;
        for id in &mmds.network_interfaces {
            let net = self
                .network_interfaces
                .iter()
                .find(|net| net.iface_id == *id);
            at.require(
                net.is_some(),
                field,
                format_args!("there is no interface {id:?}"),
            )?;
            let bypassed = format_args!("{id:?} uses vhost-net, whose packets the VMM never sees");
            at.require(net.is_some_and(|net| !net.vhost_net), field, bypassed)?;
        }
        let link_local = |address: std::net::Ipv4Addr| {
            address.is_link_local() && (1..255).contains(&address.octets()[2])
        };
        let range = "is not between 169.254.1.0 and 169.254.254.255";
        at.require(
            mmds.ipv4_address.is_none_or(link_local),
            "ipv4_address",
            range,
        )
    }
}

fn machine(config: &MachineConfig) -> Verdict {
    let at = Fields::of("machine-config");
    let vcpus = config.vcpu_count;
    at.within("vcpu_count", vcpus, 1, limits::VCPUS)?;
    at.within("mem_size_mib", config.mem_size_mib, 1, limits::MEMORY_MIB)?;
    let sockets = config.sockets.unwrap_or(1);
    let even = format_args!("{vcpus} vCPUs do not spread evenly over {sockets}");
    at.require(vcpus.is_multiple_of(sockets), "sockets", even)?;
    let paired = !config.smt || vcpus == 1 || (vcpus / sockets).is_multiple_of(2);
    at.require(
        paired,
        "vcpu_count",
        "must be 1, or even in each socket, with smt",
    )?;
    let whole = config.huge_pages == HugePages::None || config.mem_size_mib.is_multiple_of(2);
    at.require(
        whole,
        "mem_size_mib",
        "must be a multiple of 2 with huge_pages",
    )?;
    let template = config.cpu_template.as_deref().unwrap_or("None");
    let instead = format_args!("{template:?} is not supported; put its changes in cpu-config");
    at.require(template == "None", "cpu_template", instead)?;
    let uuid = config.uuid.is_none() || config.uuid_bytes().is_some();
    at.require(
        uuid,
        "uuid",
        "is not of the form 5d307ca9-b3ef-428c-8861-06e72d69f223",
    )?;
    let serial = config.serial_number.as_deref().unwrap_or_default();
    let fits = serial.len() <= 1024 && !serial.contains('\0');
    at.require(
        fits,
        "serial_number",
        "must be at most 1024 bytes, with no NUL",
    )
}

fn boot_source(config: &BootSource) -> Verdict {
    let at = Fields::of("boot-source");
    let firmware = config.firmware_path.is_some();
    let either = "give exactly one of kernel_image_path and firmware_path";
    at.require(
        config.kernel_image_path.is_some() != firmware,
        "kernel_image_path",
        either,
    )?;
    let extras = config.initrd_path.is_some() || config.boot_args.is_some();
    at.require(
        !(firmware && extras),
        "firmware_path",
        "takes no initrd_path or boot_args",
    )?;
    let arguments = config.boot_args.as_deref().unwrap_or_default();
    at.require(!arguments.contains('\0'), "boot_args", "holds a NUL")
}

fn drive(at: &Fields, config: &Drive) -> Verdict {
    let vhost_user = config.socket.is_some();
    let either = "give exactly one of path_on_host and socket";
    at.require(
        config.path_on_host.is_some() != vhost_user,
        "path_on_host",
        either,
    )?;
    let file_settings = [
        ("is_read_only", config.is_read_only.is_some()),
        ("io_engine", config.io_engine.is_some()),
        ("rate_limiter", config.rate_limiter.is_some()),
        ("format", config.format != DiskFormat::Raw),
        ("direct", config.direct),
        ("serial", config.serial.is_some()),
        ("on_error", config.on_error != OnDiskError::default()),
    ];
    for (field, given) in file_settings {
        at.require(
            !(vhost_user && given),
            field,
            "is up to the vhost-user back end",
        )?;
    }
    at.within(
        "num_queues",
        config.num_queues.unwrap_or(1),
        1,
        limits::QUEUES,
    )?;
    at.within("backing", config.backing.len(), 0, limits::BACKING_IMAGES)?;
    let serial = config.serial.as_deref().unwrap_or_default();
    let long = format_args!("is longer than {} bytes", limits::DRIVE_SERIAL);
    at.require(serial.len() <= limits::DRIVE_SERIAL, "serial", long)?;
    // It becomes one word of the kernel command line.
    let partuuid = config.partuuid.as_deref().unwrap_or_default();
    let word = partuuid.chars().all(|c| c.is_ascii_graphic() && c != '"');
    at.require(
        word,
        "partuuid",
        "holds a space, a quote or a character that is not ASCII",
    )?;

    let top = (config.format, &config.data_file);
    let below = config
        .backing
        .iter()
        .map(|image| (image.format, &image.data_file));
    for (depth, (format, data_file)) in std::iter::once(top).chain(below).enumerate() {
        let qcow2 = format == DiskFormat::Qcow2;
        let last = depth == config.backing.len();
        at.require(
            qcow2 || last,
            "backing",
            "only a qcow2 image has images under it",
        )?;
        at.require(
            qcow2 || data_file.is_none(),
            "data_file",
            "only a qcow2 image has one",
        )?;
    }
    Ok(())
}

fn console(config: &ConsoleConfig) -> Verdict {
    Fields::of("console").within("ports", config.ports.len(), 1, limits::CONSOLE_PORTS)?;
    let (mut names, mut sockets) = (BTreeSet::new(), BTreeSet::new());
    for (index, port) in config.ports.iter().enumerate() {
        let at = Fields::of(format_args!("console.ports[{index}]"));
        at.require(
            port.console || port.name.is_some(),
            "name",
            "only a console can go without",
        )?;
        if let Some(name) = &port.name {
            let fits = (1..=255).contains(&name.len()) && !name.contains('\0');
            at.require(fits, "name", "must be 1 to 255 bytes, with no NUL")?;
            at.require(
                names.insert(name),
                "name",
                format_args!("{name:?} is used twice"),
            )?;
        }
        if let Some(socket) = &port.socket {
            at.require(
                port.file.is_none(),
                "socket",
                "give socket or file, not both",
            )?;
            at.require(
                sockets.insert(socket),
                "socket",
                "another port has it already",
            )?;
        }
    }
    Ok(())
}

fn memory_hotplug(config: &MemoryHotplug) -> Verdict {
    let at = Fields::of("memory-hotplug");
    let MemoryHotplug {
        total_size_mib: total,
        slot_size_mib: slot,
        block_size_mib: block,
    } = *config;
    at.require(
        block >= 2 && block.is_power_of_two(),
        "block_size_mib",
        "must be 2, 4, 8, ...",
    )?;
    let rule = "must be at least 128, and a multiple of block_size_mib";
    at.require(
        slot >= 128 && slot.is_multiple_of(block),
        "slot_size_mib",
        rule,
    )?;
    at.within(
        "total_size_mib",
        total.into(),
        slot.into(),
        limits::MEMORY_MIB,
    )?;
    at.require(
        total.is_multiple_of(slot),
        "total_size_mib",
        "must be a multiple of slot_size_mib",
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn verdict(config: &Value) -> Verdict {
        parse::<VmConfig>(config.to_string().as_bytes())
            .unwrap()
            .validate()
    }

    #[test]
    fn each_mistake_is_blamed_on_its_field() {
        let machine = |field: &str, value: Value| {
            let mut config = json!({"machine-config": {"vcpu_count": 3, "mem_size_mib": 65}});
            config["machine-config"][field] = value;
            config
        };
        let root = |id| json!({"drive_id": id, "is_root_device": true, "path_on_host": "a"});
        let drive = |field: &str, value: Value| {
            let mut config = json!({"drives": [root("a")]});
            config["drives"][0][field] = value;
            config
        };
        let cases = [
            (
                machine("vcpu_count", json!(33)),
                "machine-config.vcpu_count",
            ),
            (
                machine("mem_size_mib", json!(u64::MAX)),
                "machine-config.mem_size_mib",
            ),
            (machine("smt", json!(true)), "machine-config.vcpu_count"),
            (machine("sockets", json!(0)), "machine-config.sockets"),
            (
                machine("huge_pages", json!("2M")),
                "machine-config.mem_size_mib",
            ),
            (
                machine("cpu_template", json!("T2")),
                "machine-config.cpu_template",
            ),
            (machine("uuid", json!("1234")), "machine-config.uuid"),
            (json!({"boot-source": {}}), "boot-source.kernel_image_path"),
            (
                json!({"drives": [root("a"), root("b")]}),
                "drives[1].is_root_device",
            ),
            (json!({"drives": [root("a/b")]}), "drives[0].drive_id"),
            (drive("partuuid", json!("1 init=/x")), "drives[0].partuuid"),
            (
                drive("backing", json!([{"path": "b"}])),
                "drives[0].backing",
            ),
            (drive("socket", json!("s")), "drives[0].path_on_host"),
            (
                json!({"vsock": {"guest_cid": 2, "uds_path": "v"}}),
                "vsock.guest_cid",
            ),
            (json!({"console": {"ports": [{}]}}), "console.ports[0].name"),
            (
                json!({"mmds-config": {"network_interfaces": ["x"]}}),
                "mmds-config.network_interfaces",
            ),
            (
                json!({"memory-hotplug": {"total_size_mib": 200}}),
                "memory-hotplug.total_size_mib",
            ),
        ];
        for (config, field) in cases {
            assert_eq!(verdict(&config).unwrap_err().field, field, "{config}");
        }
        assert_eq!(verdict(&machine("sockets", json!(3))), Ok(()));
        assert_eq!(verdict(&drive("format", json!("qcow2"))), Ok(()));
    }
}
