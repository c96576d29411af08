//! The one validator. It judges a configuration without looking at the host.

mod drive;

use std::collections::BTreeSet;
use std::fmt::Display;

use crate::*;

/// The most that one VM can have.
pub mod limits {
    pub const VCPUS: u8 = 254;
    /// 4 TiB.
    pub const MEMORY_MIB: u64 = 4 << 20;
    /// The least memory in which OVMF boots anything.
    pub const UEFI_MEMORY_MIB: u64 = 128;
    /// On PCI. MMIO has room for fewer.
    pub const DEVICES: usize = 160;
    /// Queues of a drive, or queue pairs of an interface.
    pub const QUEUES: u16 = 32;
    pub const FW_CFG_FILES: usize = 8;
    pub const CONSOLE_PORTS: usize = 31;
    pub const BACKING_IMAGES: usize = 32;
    /// Bytes in the serial number of a virtio-blk drive.
    pub const DRIVE_SERIAL: usize = 20;
    /// Bytes in the tag of a file system.
    pub const FILESYSTEM_TAG: usize = 36;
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
        self.validate_uefi()?;
        self.console.iter().try_for_each(console)?;
        self.memory_hotplug.iter().try_for_each(memory_hotplug)?;
        Fields::of("memory-hotplug").require(
            self.memory_hotplug.is_none() || self.machine.huge_pages != HugePages::Hugetlb1G,
            "total_size_mib",
            "memory cannot be added in parts of 1G huge pages",
        )?;
        self.validate_storage()?;
        self.validate_filesystems()?;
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
            let huge = self.machine.huge_pages.hugetlb_mib().is_some();
            at.require(
                !huge,
                "amount_mib",
                "a balloon cannot free parts of 2M or 1G huge pages",
            )?;
        }
        Ok(())
    }

    /// How many devices the VM has.
    pub fn device_count(&self) -> usize {
        self.device_counts().iter().map(|(_, count)| count).sum()
    }

    fn device_counts(&self) -> [(&'static str, usize); 11] {
        [
            ("vsock", self.vsock.iter().len()),
            ("entropy", self.entropy.iter().len()),
            ("balloon", self.balloon.iter().len()),
            ("memory-hotplug", self.memory_hotplug.iter().len()),
            ("console", self.console.iter().len()),
            ("watchdog", self.watchdog.iter().len()),
            ("display", self.has_tablet().into()),
            ("filesystems", self.filesystems.len()),
            ("pmem", self.pmem.len()),
            ("network-interfaces", self.network_interfaces.len()),
            ("drives", self.drives.len()),
        ]
    }

    fn validate_device_count(&self) -> Verdict {
        let total = self.device_count();
        if let Some(most) = self.machine.max_device_count.map(usize::from) {
            let at = Fields::of("machine-config");
            at.within("max_device_count", most, 0, limits::DEVICES)?;
            at.require(
                total <= most,
                "max_device_count",
                format_args!("{most} is too few for {total} devices"),
            )?;
        }
        let most = self
            .device_counts()
            .into_iter()
            .max_by_key(|(_, count)| *count);
        Fields(String::new()).require(
            total <= limits::DEVICES,
            most.unwrap_or_default().0,
            format_args!("a VM has at most {} devices, not {total}", limits::DEVICES),
        )
    }

    fn validate_uefi(&self) -> Verdict {
        let at = Fields::of("machine-config");
        let is_only_uefi = (self.boot_source.as_ref())
            .is_some_and(|source| source.uefi.is_some() && source.firmware_path.is_none());
        at.require(
            !is_only_uefi || self.machine.mem_size_mib >= limits::UEFI_MEMORY_MIB,
            "mem_size_mib",
            format_args!("UEFI needs at least {}", limits::UEFI_MEMORY_MIB),
        )?;
        // The firmware moves each vCPU's SMM entry point into protected memory when it boots. One
        // that came later would have it where the guest's kernel can write.
        at.require(
            !self.has_smm() || self.machine.max_vcpu_count.is_none(),
            "max_vcpu_count",
            "vCPUs cannot be added to a VM with Secure Boot, since they could get around it",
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
            drive::validate(&at, config)?;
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

    fn validate_filesystems(&self) -> Verdict {
        let (mut ids, mut tags, mut sockets) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for (index, Filesystem { fs_id, tag, socket }) in self.filesystems.iter().enumerate() {
            let at = Fields::of(format_args!("filesystems[{index}]"));
            at.device_id("fs_id", fs_id, &mut ids)?;
            // Linux refuses a tag with a newline.
            let most = limits::FILESYSTEM_TAG;
            let fits = (1..=most).contains(&tag.len()) && !tag.contains(['\0', '\n']);
            let rule = format_args!("{tag:?} is not one line of 1 to {most} bytes");
            at.require(fits, "tag", rule)?;
            at.require(
                tags.insert(tag),
                "tag",
                format_args!("{tag:?} is used twice"),
            )?;
            let taken = "another file system has it already";
            at.require(sockets.insert(socket), "socket", taken)?;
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
    let vcpus = config.max_vcpus();
    at.within("vcpu_count", config.vcpu_count, 1, limits::VCPUS)?;
    at.within("max_vcpu_count", vcpus, 1, limits::VCPUS)?;
    let too_many = format_args!("{} is more than max_vcpu_count, {vcpus}", config.vcpu_count);
    at.require(config.vcpu_count <= vcpus, "vcpu_count", too_many)?;
    at.within("mem_size_mib", config.mem_size_mib, 1, limits::MEMORY_MIB)?;
    at.within("vcpu_affinity", config.vcpu_affinity.len(), 0, vcpus.into())?;
    let sockets = config.sockets.unwrap_or(1);
    let even = format_args!("{vcpus} vCPUs do not spread evenly over {sockets}");
    at.require(vcpus.is_multiple_of(sockets), "sockets", even)?;
    if let Some(threads) = config.threads_per_core {
        let even = format_args!(
            "{} vCPUs in a socket do not make cores of {threads}",
            vcpus / sockets
        );
        at.require(
            (vcpus / sockets).is_multiple_of(threads),
            "threads_per_core",
            even,
        )?;
        at.require(
            !config.smt || threads > 1,
            "threads_per_core",
            "must be more than 1 with smt",
        )?;
    }
    let paired = (vcpus / sockets).is_multiple_of(config.threads());
    at.require(
        paired,
        "vcpu_count",
        "must be 1, or even in each socket, with smt",
    )?;
    let page_mib = config.huge_pages.hugetlb_mib().unwrap_or(2);
    let whole =
        config.huge_pages == HugePages::None || config.mem_size_mib.is_multiple_of(page_mib);
    at.require(
        whole,
        "mem_size_mib",
        format_args!("must be a multiple of {page_mib} with huge_pages"),
    )?;
    let template = config.cpu_template.as_deref().unwrap_or("None");
    let is_known = template == "None"
        || STATIC_CPU_TEMPLATES.contains(&template)
        || CPU_MODELS.contains(&template);
    let choices =
        format_args!("{template:?} is none of None, C3, T2, T2S, T2CL, T2A and x86-64-v2 to -v4");
    at.require(is_known, "cpu_template", choices)?;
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
    let (kernel, bios) = (
        config.kernel_image_path.is_some(),
        config.firmware_path.is_some(),
    );
    at.require(
        kernel != bios || !kernel && config.uefi.is_some(),
        "kernel_image_path",
        "give exactly one of kernel_image_path and firmware_path, or uefi",
    )?;
    let extras = config.initrd_path.is_some() || config.boot_args.is_some();
    at.require(
        kernel || !extras,
        if bios { "firmware_path" } else { "uefi" },
        "takes no initrd_path or boot_args without a kernel",
    )?;
    at.within("fw_cfg", config.fw_cfg.len(), 0, limits::FW_CFG_FILES)?;
    let mut names = BTreeSet::new();
    for FwCfgFile { name, .. } in &config.fw_cfg {
        let is_legal = name.starts_with("opt/") && name.len() < 56 && !name.contains('\0');
        let rule = format_args!("{name:?} must start with opt/, and have at most 55 bytes");
        at.require(is_legal, "fw_cfg", rule)?;
        at.require(
            names.insert(name),
            "fw_cfg",
            format_args!("{name:?} is used twice"),
        )?;
    }
    let arguments = config.boot_args.as_deref().unwrap_or_default();
    at.require(!arguments.contains('\0'), "boot_args", "holds a NUL")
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
mod tests;
