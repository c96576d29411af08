//! Memory, the serial port, the clock and the ways a VM ends, with the bare-metal guest.

use husk_tests::*;

#[test]
fn ram_lies_on_both_sides_of_the_hole() {
    let mut vmm = Vmm::spawn();
    vmm.api.put(
        "/machine-config",
        json!({"vcpu_count": 1, "mem_size_mib": 5 * 1024}),
    );
    vmm.boot_guest("memory");
    let bound = |text| u64::from_str_radix(text, 16).unwrap();
    let listed = vmm.result("memory");
    let ranges: Vec<_> = listed
        .split(' ')
        .map(|range| range.split_once('-').unwrap())
        .map(|(start, end)| (bound(start), bound(end)))
        .collect();
    let [(low_start, low_end), (high_start, high_end)] = ranges[..] else {
        panic!("RAM is {listed}")
    };
    assert_eq!((low_start, high_start), (1 << 20, 1 << 32));
    assert_eq!(low_end + (high_end - high_start), 5 << 30);
}

#[test]
fn the_clock_shows_the_day_in_utc() {
    let before = shell("date -u +%F");
    let mut vmm = Vmm::spawn();
    vmm.boot_guest("date");
    let date = vmm.result("date");
    assert!(
        date == before || date == shell("date -u +%F"),
        "the guest's date is {date}"
    );
}

#[test]
fn serial_input_that_comes_early_or_in_bulk_is_not_lost() {
    let mut vmm = Vmm::spawn();
    vmm.process.send(&("date\n".repeat(500) + "\n"));
    vmm.boot_guest("shell");
    assert_eq!(vmm.process.exit_code(), 0);
    assert_eq!(vmm.process.stdout.finish().matches("date: ").count(), 500);
}

#[test]
fn a_serial_port_that_nobody_reads_does_not_stall_the_guest() {
    let (_unread, output) = std::io::pipe().unwrap();
    rustix::pipe::fcntl_setpipe_size(&output, 4096).unwrap();
    let mut vmm = Launch::default().stdout(output).spawn();
    vmm.boot_guest("serial-flood:160");
    assert_eq!(vmm.process.exit_code(), 0);
}

#[test]
fn a_paused_guest_does_nothing_until_it_is_resumed() {
    let mut vmm = Vmm::spawn();
    vmm.write("disk", &[0; 512]);
    vmm.add_drive("disk", "disk", json!({}));
    vmm.boot_guest("shell");
    assert_eq!(vmm.result("guest"), "ready");
    vmm.api.patch("/vm", json!({"state": "Paused"}));
    vmm.process.send("block-write:0:0:1:1\n");
    std::thread::sleep(std::time::Duration::from_millis(200));
    assert_eq!(std::fs::read(vmm.path("disk")).unwrap(), [0; 512]);
    vmm.api.patch("/vm", json!({"state": "Resumed"}));
    assert_eq!(vmm.result("block-write"), "ok");
}

#[test]
fn a_panic_has_its_own_exit_status() {
    let mut vmm = Vmm::spawn();
    vmm.boot_guest("pvpanic");
    assert_eq!(vmm.process.exit_code(), 3);
}
