//! What older guests and older habits need: the PIC, INTx, the fixed power button and the RTC.

use husk_tests::*;

fn boots_with_noapic_and_obeys_the_fixed_power_button(transport: Transport) {
    let mut vmm = Launch::new(transport).spawn();
    vmm.copy("root.ext4", &fixture("busybox/root.ext4"));
    vmm.add_drive("root", "root.ext4", json!({"is_root_device": true}));
    vmm.boot_stock_kernel("noapic");
    assert_contains(&vmm.shell("grep ' / ' /proc/mounts"), "/dev/vda");
    assert_contains(&vmm.shell("grep acpi /proc/interrupts"), "XT-PIC");
    // The kernel's own name for the fixed button. There is no Generic Event Device to stand in.
    let devices = vmm.shell("ls /sys/bus/acpi/devices");
    assert!(
        devices.contains("LNXPWRBN") && !devices.contains("ACPI0013"),
        "{devices}"
    );
    vmm.shell(
        "until ls -l /proc/$(cat /run/acpid.pid)/fd | grep -q input/event; do sleep 0.1; done",
    );
    vmm.api.action("PressPowerButton");
    assert_eq!(vmm.process.exit_code(), 0);
}

#[test]
fn noapic_on_mmio() {
    boots_with_noapic_and_obeys_the_fixed_power_button(Transport::Mmio);
}

#[test]
fn noapic_on_pci() {
    boots_with_noapic_and_obeys_the_fixed_power_button(Transport::Pci);
}

#[test]
fn the_rtc_raises_its_alarm_and_keeps_the_time_that_was_set_through_a_reboot() {
    let mut vmm = Launch::default().spawn();
    vmm.api
        .patch("/machine-config", json!({"on_reset": "Restart"}));
    vmm.boot_linux("");
    vmm.shell("date -s '2001-02-03 04:05:06'; hwclock -wu");
    let interrupts = "awk '/rtc0/ { print $2 }' /proc/interrupts";
    vmm.shell(&format!(
        "before=$({interrupts}); echo +3 >/sys/class/rtc/rtc0/wakealarm
         until [ $({interrupts}) -gt $before ]; do sleep 0.2; done"
    ));
    vmm.process.send("reboot -f\n");
    vmm.process.stdout.expect("guest: ready");
    vmm.process.stdout.expect("\n");
    assert_eq!(vmm.shell("cat /sys/class/rtc/rtc0/date"), "2001-02-03");
}

#[test]
fn a_guest_without_msi_gets_the_interrupts_of_vhost_net() {
    let netns = Netns::new();
    netns.add_tap("tap0", "10.0.0.1/24");
    let mut vmm = Launch::new(Transport::Pci).netns(&netns).spawn();
    let interface = json!({"iface_id": "eth0", "host_dev_name": "tap0", "vhost_net": true});
    vmm.api.put("/network-interfaces/eth0", interface);
    vmm.boot_linux("pci=nomsi");
    vmm.shell("ip address add 10.0.0.2/24 dev eth0; ip link set eth0 up");
    // The guest is idle, so only an interrupt can make it answer.
    netns.shell("ping -c 3 -w 60 10.0.0.2");
    assert!(!vmm.shell("cat /proc/interrupts").contains("MSI"));
}

#[test]
fn a_disk_takes_segments_as_large_as_freebsd_demands() {
    let mut vmm = Vmm::spawn();
    vmm.boot_linux("");
    assert_eq!(
        vmm.shell("cat /sys/block/vda/queue/max_segment_size"),
        "1048576"
    );
}

/// Linux takes at most 256 bytes in a row, which here ends in the middle of the FIFO.
#[test]
fn the_serial_port_takes_long_lines() {
    let mut vmm = Vmm::spawn();
    vmm.boot_linux("");
    for len in (300..1500).step_by(23) {
        let text = "x".repeat(len);
        assert_eq!(
            vmm.shell(&format!("v={text}; echo ${{#v}}")),
            len.to_string()
        );
    }
}
