//! The kernel modules that `husk run` packs, and that `husk-agent` loads when it is init.

/// Where a packed root holds them, with their `modules.dep`.
pub const PACKED_FOLDER: &str = "/.husk/modules";

/// The drivers of Husk's devices. A kernel has each built in, as a module, or not at all.
const DRIVERS: [&str; 13] = [
    "pvpanic_mmio",
    "virtio_pci",
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_console",
    "virtio_rng",
    "virtio_balloon",
    "virtio_mem",
    "vmw_vsock_virtio_transport",
    "vmgenid",
    "button",
    "evdev",
];

/// Those of SCSI disks and CD-ROMs. They take time to load, so only a VM that has one gets them.
pub const SCSI_DRIVERS: [&str; 4] = ["virtio_scsi", "sd_mod", "sr_mod", "isofs"];
/// Likewise for shared folders.
pub const FS_DRIVERS: [&str; 1] = ["virtiofs"];
/// Likewise for the watchdog.
pub const WATCHDOG_DRIVERS: [&str; 1] = ["i6300esb"];
/// Likewise for a root on a disk. ext4 needs the checksum without depending on its module.
pub const ROOT_DRIVERS: [&str; 2] = ["crc32c_generic", "ext4"];
/// The variable, on the kernel's command line, that names an ext4 disk for init to make the root.
pub const ROOT_VARIABLE: &str = "HUSK_ROOT";

/// The files of the drivers that every VM gets, in the text of a `modules.dep`, each after the
/// files it needs.
pub fn load_order(modules_dep: &str) -> Vec<&str> {
    load_order_with(modules_dep, &[])
}

/// The same, followed by the files of `more` drivers.
pub fn load_order_with<'a>(modules_dep: &'a str, more: &[&str]) -> Vec<&'a str> {
    load_order_of(modules_dep, &[&DRIVERS[..], more].concat())
}

/// The files of exactly these drivers, each after the files it needs.
pub fn load_order_of<'a>(modules_dep: &'a str, drivers: &[&str]) -> Vec<&'a str> {
    let entries: Vec<_> = modules_dep
        .lines()
        .filter_map(|line| line.split_once(':'))
        .filter(|(file, _)| drivers.iter().any(|driver| is_module(file, driver)))
        .collect();
    let mut order = Vec::new();
    for driver in drivers {
        let Some((file, needs)) = entries.iter().find(|(file, _)| is_module(file, driver)) else {
            continue;
        };
        // A line lists everything that the module needs, the deepest last.
        for file in needs.split_whitespace().rev().chain([*file]) {
            if !order.contains(&file) {
                order.push(file);
            }
        }
    }
    order
}

fn is_module(file: &str, name: &str) -> bool {
    let base = &file.as_bytes()[file.rfind('/').map_or(0, |slash| slash + 1)..];
    base.get(name.len()..)
        .is_some_and(|ending| ending.starts_with(b".ko"))
        && name
            .bytes()
            .zip(base)
            .all(|(want, &have)| want == have || (want, have) == (b'_', b'-'))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_module_follows_what_it_needs() {
        let modules_dep = "\
            kernel/fs/xfs.ko.xz: kernel/lib/crc.ko.xz\n\
            kernel/net/virtio_net.ko.xz: kernel/net_failover.ko.xz kernel/failover.ko.xz kernel/virtio.ko\n\
            kernel/char/virtio-rng.ko.zst: kernel/virtio.ko\n\
            kernel/input/buttons.ko:\n";
        let order = [
            "kernel/virtio.ko",
            "kernel/failover.ko.xz",
            "kernel/net_failover.ko.xz",
            "kernel/net/virtio_net.ko.xz",
            "kernel/char/virtio-rng.ko.zst",
        ];
        assert_eq!(super::load_order(modules_dep), order);
    }
}
