//! The kernel's command line: the user's text, unchanged, with the VMM's parameters added.

use spec::VmConfig;

use super::description::MachineDescription;

/// The command line of a VM that was given none. It is the same as Firecracker's.
const DEFAULT: &str = "reboot=k panic=1 nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";

pub fn build(machine: &MachineDescription<'_>) -> String {
    let config = machine.config;
    let mode = |read_only| if read_only { "ro" } else { "rw" };
    let mut added = Vec::new();
    if machine.pci.is_none() {
        added.push("pci=off".into());
    }
    if let Some(drive) = config.drives.iter().find(|drive| drive.is_root_device) {
        let is_scsi = drive.effective_bus() == spec::DriveBus::Scsi;
        let device = match &drive.partuuid {
            Some(id) => format!("PARTUUID={id}"),
            None if drive.cdrom => "/dev/sr0".into(),
            None if is_scsi => "/dev/sda".into(),
            None => "/dev/vda".into(),
        };
        added.push(format!("root={device} {}", mode(drive.read_only())));
        // Linux looks for SCSI drives in the background.
        added.extend(is_scsi.then(|| "rootwait".into()));
    }
    if let Some(pmem) = config.pmem.iter().find(|pmem| pmem.root_device) {
        let index = machine.root_pmem_index;
        added.push(format!("root=/dev/pmem{index} {}", mode(pmem.read_only)));
    }
    added.extend(
        machine
            .mmio_devices
            .iter()
            .map(|(base, pin)| format!("virtio_mmio.device=4K@{base:#x}:{pin}")),
    );
    insert(given(config), &added.join(" "))
}

/// Whether the kernel is told to take its interrupts from the legacy PIC.
pub fn disables_io_apic(config: &VmConfig) -> bool {
    parameters(given(config))
        .any(|word| matches!(word, "noapic" | "nolapic" | "nosmp" | "maxcpus=0"))
}

/// The words that are meant for the kernel, and not for init.
pub fn parameters(command_line: &str) -> impl Iterator<Item = &str> {
    let words = command_line.split_ascii_whitespace();
    words.take_while(|word| *word != "--")
}

fn given(config: &VmConfig) -> &str {
    let source = config.boot_source.as_ref();
    source
        .and_then(|source| source.boot_args.as_deref())
        .unwrap_or(DEFAULT)
}

/// Puts `added` last among the kernel's parameters, before the `--` that starts init's.
fn insert(given: &str, added: &str) -> String {
    let (mut quoted, mut position) = (false, 0);
    let ends_word = |c: char| {
        quoted ^= c == '"';
        c.is_ascii_whitespace() && !quoted
    };
    for word in given
        .split_inclusive(ends_word)
        .take_while(|word| word.trim_ascii_end() != "--")
    {
        position += word.len();
    }
    match given.split_at(position) {
        _ if added.is_empty() => given.into(),
        // An open quote would swallow whatever came after it.
        _ if quoted => format!("{added} {given}"),
        (kernel, "") => format!("{kernel} {added}"),
        (kernel, init) => format!("{kernel}{added} {init}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_go_before_the_arguments_of_init() {
        let cases = [
            ("quiet", "quiet X"),
            ("quiet -- a -- b", "quiet X -- a -- b"),
            ("-- a", "X -- a"),
            ("a=\"b -- c\" d--e", "a=\"b -- c\" d--e X"),
            ("a=\"b", "X a=\"b"),
            ("é -- \"ü", "é X -- \"ü"),
        ];
        for (given, expected) in cases {
            assert_eq!(insert(given, "X"), expected);
        }
    }
}
