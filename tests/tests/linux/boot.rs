//! Every way to boot Linux, and the machine that it finds.

use std::fs;

use husk_tests::*;

fn machine(transport: Transport, config: Value) -> Vmm {
    let vmm = Launch::new(transport).spawn();
    vmm.api.put("/machine-config", config);
    vmm
}

fn add_root_disk(vmm: &Vmm) {
    vmm.copy("root.ext4", &fixture("busybox/root.ext4"));
    vmm.add_drive("root", "root.ext4", json!({"is_root_device": true}));
}

/// The boot protocol that the kernel saw is told by the loader type in its boot parameters.
fn came_through_pvh(vmm: &mut Vmm) -> bool {
    vmm.shell("od -An -tx1 -j 528 -N 1 /sys/kernel/boot_params/data") == "b0"
}

#[test]
fn pvh_with_ram_above_4_gib_a_clock_and_the_power_button() {
    let mut vmm = machine(
        Transport::Pci,
        json!({"vcpu_count": 1, "mem_size_mib": 3584}),
    );
    let before: u64 = shell("date +%s").parse().unwrap();
    vmm.boot_linux("");
    assert!(came_through_pvh(&mut vmm));
    assert_contains(&vmm.shell("grep 'System RAM' /proc/iomem"), "100000000-");
    // Linux hands out the highest memory first.
    assert_eq!(
        vmm.shell("cp /bin/busybox /tmp/copy; cmp /bin/busybox /tmp/copy; echo same"),
        "same"
    );
    assert_contains(
        &vmm.shell("cat /sys/devices/system/clocksource/clocksource0/available_clocksource"),
        "kvm-clock",
    );
    for clock in ["date +%s", "cat /sys/class/rtc/rtc0/since_epoch"] {
        let time: u64 = vmm.shell(clock).parse().unwrap();
        assert!(
            (before - 2..before + wait_timeout().as_secs()).contains(&time),
            "{clock} gives {time}"
        );
    }
    // The nested host's emulated processor misreports the size of its XSAVE area.
    assert_eq!(
        vmm.shell("dmesg | grep -iE 'ACPI.*(error|warning)|firmware bug|WARNING: CPU' | grep -v fpu/xstate || true"),
        ""
    );
    vmm.api.action("PressPowerButton");
    vmm.process.stdout.expect("guest: shutting down");
    assert_eq!(vmm.process.exit_code(), 0);
}

#[test]
fn an_elf_kernel_without_pvh_and_ctrl_alt_del() {
    let mut kernel = fs::read(fixture("small-kernel/vmlinux")).unwrap();
    let word = |at: usize| usize::from(u16::from_le_bytes([kernel[at], kernel[at + 1]]));
    const PT_NOTE: u8 = 4;
    for header in (word(32)..).step_by(word(54)).take(word(56)) {
        if kernel[header] == PT_NOTE {
            kernel[header] = 0;
        }
    }
    let mut vmm = Vmm::spawn();
    vmm.write("vmlinux", &kernel);
    vmm.boot_kernel(
        &vmm.path("vmlinux"),
        Some(&fixture("busybox/initramfs.cpio")),
        "",
    );
    assert!(!came_through_pvh(&mut vmm));
    // This kernel has no virtual terminal to act on the keys, so the test reads them.
    // Each key makes three events of 24 bytes.
    vmm.start_script("exec </dev/input/event1; echo listening; head -c 216 | od -An -v -tu2 -w24 | awk '$9 == 1 {print $10}' | xargs");
    vmm.process.stdout.expect("listening");
    vmm.api.action("SendCtrlAltDel");
    assert_eq!(vmm.finish_script(), "29 56 111");
}

#[test]
fn a_bzimage_with_an_initrd_and_its_command_line() {
    let mut vmm = machine(
        Transport::Pci,
        json!({"vcpu_count": 1, "mem_size_mib": 256}),
    );
    vmm.boot_kernel(
        &fixture("small-kernel/bzImage"),
        Some(&fixture("busybox/initramfs.cpio")),
        r#"words="a b" 'c"#,
    );
    assert_contains(&vmm.shell("cat /proc/cmdline"), r#" words="a b" 'c"#);
}

#[test]
fn a_kernel_panic_has_its_own_status() {
    let mut vmm = Vmm::spawn();
    add_root_disk(&vmm);
    let boot_args = "console=ttyS0 quiet panic=-1 init=/bin/false";
    vmm.api.put(
        "/boot-source",
        json!({"kernel_image_path": fixture("small-kernel/vmlinux"), "boot_args": boot_args}),
    );
    vmm.api.action("InstanceStart");
    vmm.process.stdout.expect("Attempted to kill init");
    assert_eq!(vmm.process.exit_code(), 3);
}

#[test]
fn without_acpi_or_pci_the_mp_table_and_command_line_suffice() {
    let mut vmm = machine(
        Transport::Mmio,
        json!({"vcpu_count": 2, "mem_size_mib": 128}),
    );
    vmm.boot_linux("acpi=off pci=off");
    assert_eq!(
        vmm.shell("test ! -e /sys/firmware/acpi/tables; cat /sys/devices/system/cpu/online"),
        "0-1"
    );
    vmm.process.send("reboot\n");
    assert_eq!(vmm.process.exit_code(), 0);
}

#[test]
fn sockets_cores_and_threads_are_as_configured() {
    let mut vmm = machine(
        Transport::Mmio,
        json!({"vcpu_count": 8, "sockets": 2, "smt": true, "mem_size_mib": 128}),
    );
    vmm.boot_linux("");
    let lists = vmm.shell("cd /sys/devices/system/cpu; cat online cpu[0-7]/topology/thread_siblings_list cpu[07]/topology/package_cpus_list | xargs");
    assert_eq!(lists, "0-7 0-1 0-1 2-3 2-3 4-5 4-5 6-7 6-7 0-3 4-7");
}

#[test]
fn a_core_can_have_more_than_two_threads() {
    let config = json!({"vcpu_count": 6, "threads_per_core": 3, "mem_size_mib": 128});
    let mut vmm = machine(Transport::Mmio, config);
    vmm.boot_linux("");
    let lists =
        vmm.shell("cat /sys/devices/system/cpu/cpu[05]/topology/thread_siblings_list | xargs");
    assert_eq!(lists, "0-2 3-5");
}

#[test]
fn all_32_processors_are_described() {
    let mut vmm = machine(
        Transport::Mmio,
        json!({"vcpu_count": 32, "mem_size_mib": 128}),
    );
    // Starting them all would take long on a small host.
    vmm.boot_linux("maxcpus=1");
    let script = "cd /sys/devices/system/cpu; echo 1 >cpu31/online; cat present online cpu31/topology/core_id cpu31/topology/physical_package_id | xargs";
    assert_eq!(vmm.shell(script), "0-31 0,31 31 0");
}

fn debians_kernel_finds_its_devices(transport: Transport, kernel: &str) {
    let mut vmm = machine(transport, json!({"vcpu_count": 1, "mem_size_mib": 256}));
    add_root_disk(&vmm);
    vmm.api.put("/entropy", json!({}));
    vmm.boot_kernel(
        &fixture(kernel),
        Some(&fixture("busybox/initramfs.cpio")),
        "",
    );
    assert_contains(&vmm.shell("grep ' / ' /proc/mounts"), "/dev/vda");
    assert_eq!(vmm.shell("head -c 64 /dev/hwrng | wc -c"), "64");
    vmm.process.send("poweroff\n");
    assert_eq!(vmm.process.exit_code(), 0);
}

#[test]
fn debians_kernel_on_pci() {
    debians_kernel_finds_its_devices(Transport::Pci, "stock-kernel/vmlinuz");
}

#[test]
fn debians_kernel_on_mmio() {
    debians_kernel_finds_its_devices(Transport::Mmio, "stock-kernel/vmlinux");
}

#[test]
fn the_root_can_be_a_partition() {
    let mut vmm = Vmm::spawn();
    shell(&format!(
        "cd {}; (head -c 1M /dev/zero; cat {}) >disk
        printf 'label-id: 0x0badcafe\\nstart=2048\\n' | sfdisk -q disk",
        vmm.folder.display(),
        fixture("busybox/root.ext4").display()
    ));
    vmm.add_drive(
        "root",
        "disk",
        json!({"is_root_device": true, "partuuid": "0badcafe-01"}),
    );
    vmm.boot_kernel(&fixture("small-kernel/vmlinux"), None, "");
    assert_eq!(vmm.shell("ls /sys/fs/ext4 | grep vd"), "vda1");
}
