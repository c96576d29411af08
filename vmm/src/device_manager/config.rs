//! The devices that a configuration asks for.

use spec::VmConfig;

use super::{console, drive, memory, net};
use crate::error::{Context, Result};
use crate::host::{Access, HostResources};

// The ids of the devices that a VM has at most one of.
pub const BALLOON: &str = "balloon";
pub const CONSOLE: &str = "console";
pub const MEMORY_HOTPLUG: &str = "mem";
pub const VSOCK: &str = "vsock";
pub const TABLET: &str = "tablet";
const ENTROPY: &str = "rng";

pub fn drive_id(id: &str) -> String {
    format!("block:{id}")
}

pub fn filesystem_id(id: &str) -> String {
    format!("fs:{id}")
}

pub fn net_id(id: &str) -> String {
    format!("net:{id}")
}

pub fn pmem_id(id: &str) -> String {
    format!("pmem:{id}")
}

/// The part of a configuration that describes one device.
#[derive(Clone, Copy, PartialEq)]
pub enum DeviceConfig<'a> {
    Drive(&'a spec::Drive),
    Net(&'a spec::NetworkInterface),
    Vsock(&'a spec::Vsock),
    Console(&'a spec::ConsoleConfig),
    Entropy(&'a spec::Entropy),
    Balloon(&'a spec::Balloon),
    MemoryHotplug(&'a spec::MemoryHotplug),
    Pmem(&'a spec::Pmem),
    Watchdog,
    Tablet,
    Filesystem(&'a spec::Filesystem),
}

impl<'a> DeviceConfig<'a> {
    /// Every device. The first boot gives out addresses in this order, and so it decides the
    /// guest's names for them: a new kind of device goes last. The root drive must come first.
    pub fn all(config: &'a VmConfig) -> impl Iterator<Item = Self> {
        let drives = |root| {
            config
                .drives
                .iter()
                .filter(move |drive| drive.is_root_device == root)
        };
        (drives(true).chain(drives(false)).map(Self::Drive))
            .chain(config.network_interfaces.iter().map(Self::Net))
            .chain(config.vsock.iter().map(Self::Vsock))
            .chain(config.console.iter().map(Self::Console))
            .chain(config.entropy.iter().map(Self::Entropy))
            .chain(config.balloon.iter().map(Self::Balloon))
            .chain(config.memory_hotplug.iter().map(Self::MemoryHotplug))
            .chain(config.pmem.iter().map(Self::Pmem))
            .chain(config.watchdog.map(|_| Self::Watchdog))
            .chain(config.has_tablet().then_some(Self::Tablet))
            .chain(config.filesystems.iter().map(Self::Filesystem))
    }

    pub fn find(config: &'a VmConfig, id: &str) -> Option<Self> {
        Self::all(config).find(|device| device.id() == id)
    }

    /// What names the device in the topology, in saved state, in metrics and in messages.
    pub fn id(self) -> String {
        match self {
            Self::Drive(drive) => drive_id(&drive.drive_id),
            Self::Net(interface) => net_id(&interface.iface_id),
            Self::Vsock(_) => VSOCK.into(),
            Self::Console(_) => CONSOLE.into(),
            Self::Entropy(_) => ENTROPY.into(),
            Self::Balloon(_) => BALLOON.into(),
            Self::MemoryHotplug(_) => MEMORY_HOTPLUG.into(),
            Self::Pmem(pmem) => pmem_id(&pmem.id),
            Self::Watchdog => "watchdog".into(),
            Self::Tablet => TABLET.into(),
            Self::Filesystem(filesystem) => filesystem_id(&filesystem.fs_id),
        }
    }

    /// A root device is not, because the kernel's command line names it at every boot.
    pub fn is_hotpluggable(self) -> bool {
        match self {
            Self::Drive(drive) => !drive.is_root_device && !drive.fixed,
            Self::Pmem(pmem) => !pmem.root_device,
            Self::Net(_) | Self::Filesystem(_) => true,
            _ => false,
        }
    }

    /// The names under which descriptors may have been lent for a device that can be unplugged.
    pub fn host_names(self) -> Vec<&'a String> {
        match self {
            Self::Drive(drive) => drive.paths().chain(&drive.socket).collect(),
            Self::Net(interface) => vec![&interface.host_dev_name],
            Self::Pmem(pmem) => vec![&pmem.path_on_host],
            Self::Filesystem(filesystem) => vec![&filesystem.socket],
            _ => Vec::new(),
        }
    }

    fn open_files(self, host: &mut HostResources) -> Result<()> {
        match self {
            Self::Drive(drive) if drive.socket.is_none() => {
                drive::open_image(host, drive).map(drop)
            }
            Self::Net(interface) => net::open_taps(host, interface).map(drop),
            Self::Vsock(vsock) => host.listen(&vsock.uds_path).map(drop),
            Self::Console(ports) => console::open_ports(host, ports).map(drop),
            Self::Pmem(pmem) => memory::open_pmem(host, pmem).map(drop),
            _ => Ok(()),
        }
    }
}

/// Takes a device that can be unplugged out of a configuration.
pub fn remove_from(config: &mut VmConfig, id: &str) {
    config
        .drives
        .retain(|drive| drive_id(&drive.drive_id) != id);
    config
        .network_interfaces
        .retain(|net| net_id(&net.iface_id) != id);
    config.pmem.retain(|pmem| pmem_id(&pmem.id) != id);
    config
        .filesystems
        .retain(|fs| filesystem_id(&fs.fs_id) != id);
    config.mmds_config.take_if(|mmds| {
        mmds.network_interfaces.retain(|net| net_id(net) != id);
        mmds.network_interfaces.is_empty()
    });
}

/// Opens whatever `new` names and `old` did not, so that a mistake shows at once and not at boot.
pub fn check_files(host: &mut HostResources, old: &VmConfig, new: &VmConfig) -> Result<()> {
    if let Some(boot) = new
        .boot_source
        .as_ref()
        .filter(|_| new.boot_source != old.boot_source)
    {
        for path in boot.paths() {
            host.open(path, Access::Read).context("boot-source")?;
        }
    }
    for device in DeviceConfig::all(new) {
        if DeviceConfig::all(old).all(|known| known != device) {
            device.open_files(host).context(device.id())?;
        }
    }
    if let Some(display) = new.display.as_ref().filter(|_| new.display != old.display) {
        if let Some(path) = &display.video_bios_path {
            host.open(path, Access::Read).context("display")?;
        }
        if let Some(socket) = &display.vnc_socket {
            host.listen(socket).context("display")?;
        }
    }
    let serial = new.serial.as_ref().filter(|_| new.serial != old.serial);
    if let Some(path) = serial.and_then(|serial| serial.serial_out_path.as_ref()) {
        host.open_output(path).context("serial")?;
    }
    Ok(())
}
