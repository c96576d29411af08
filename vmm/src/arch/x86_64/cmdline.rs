//! The kernel's command line: the user's text, unchanged, with the VMM's parameters added.

use super::Plan;

/// Firecracker's.
const DEFAULT: &str = "reboot=k panic=1 nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";

pub fn build(plan: &Plan<'_>) -> String {
    let config = plan.config;
    let mode = |read_only| if read_only { "ro" } else { "rw" };
    let mut added = Vec::new();
    if !plan.pci {
        added.push("pci=off".into());
    }
    if let Some(drive) = config.drives.iter().find(|drive| drive.is_root_device) {
        let device = drive
            .partuuid
            .as_ref()
            .map_or("/dev/vda".into(), |id| format!("PARTUUID={id}"));
        added.push(format!("root={device} {}", mode(drive.read_only())));
    }
    if let Some((index, pmem)) = config
        .pmem
        .iter()
        .enumerate()
        .find(|(_, pmem)| pmem.root_device)
    {
        added.push(format!("root=/dev/pmem{index} {}", mode(pmem.read_only)));
    }
    added.extend(
        plan.mmio_devices()
            .map(|(base, pin)| format!("virtio_mmio.device=4K@{base:#x}:{pin}")),
    );
    let given = config
        .boot_source
        .as_ref()
        .and_then(|source| source.boot_args.as_deref());
    insert(given.unwrap_or(DEFAULT), &added.join(" "))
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
