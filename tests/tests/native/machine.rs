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

#[test]
fn a_pinned_vcpu_has_its_cpu_to_itself_even_after_a_reset() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..1024).rfind(|cpu| allowed.is_set(*cpu)).unwrap();
    let mut vmm = Vmm::spawn();
    vmm.api
        .patch("/machine-config", json!({"vcpu_affinity": [cpu]}));
    vmm.api.put("/entropy", json!({}));
    vmm.boot_guest("shell");
    vmm.process.stdout.expect("guest: ready");
    vmm.api.action("Reset");
    let cpus_of = |name| {
        let thread = vmm.status().thread(name);
        rustix::thread::sched_getaffinity(rustix::process::Pid::from_raw(thread.0 as i32)).ok()
    };
    // A thread from before the reset may still be ending, and a new one still starting.
    wait_until("the vCPU to have its CPU", || {
        cpus_of("vcpu0").is_some_and(|it| it.is_set(cpu) && it.count() == 1)
    });
    wait_until("the worker to keep off it", || {
        cpus_of("rng").is_some_and(|it| it.count() == (allowed.count() - 1).max(1))
    });
}
