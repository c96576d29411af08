//! Memory that comes and goes.

use husk_tests::*;

const MIB: u64 = 1024;

#[test]
fn freed_memory_leaves_the_vmm_and_plugged_memory_reaches_the_guest_also_after_a_move() {
    let mut vmm = Launch::new(Transport::Pci).spawn();
    vmm.api.put(
        "/balloon",
        json!({"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true}),
    );
    vmm.api
        .put("/hotplug/memory", json!({"total_size_mib": 256}));
    // By default Linux reports nothing until 128 MiB are free.
    vmm.boot_linux("memhp_default_state=online_movable page_reporting.page_reporting_order=5");
    let resident = |vmm: &Vmm| vmm.status().kib("RssAnon");
    vmm.shell("dd if=/dev/zero of=/tmp/big bs=1M count=64 2>/dev/null");
    let full = resident(&vmm);
    vmm.shell("rm /tmp/big");
    wait_until("free pages to be reported", || {
        resident(&vmm) < full - 40 * MIB
    });

    let total = |vmm: &mut Vmm| {
        vmm.shell("awk '/MemTotal/ { print $2 }' /proc/meminfo")
            .parse::<u64>()
            .unwrap()
    };
    let before = total(&mut vmm);
    for size in [160, 0] {
        vmm.api
            .patch("/hotplug/memory", json!({"requested_size_mib": size}));
        wait_until("the guest to follow", || {
            vmm.api.get("/hotplug/memory")["plugged_size_mib"] == size
        });
        wait_until("its total to follow", || {
            total(&mut vmm) == before + size * MIB
        });
        if size != 0 {
            // The plugged blocks come along, and the pages that were given back stay so.
            vmm.migrate(&["root"], |target, _| target.write("root.ext4", b""));
            assert!(resident(&vmm) < full - 32 * MIB);
            vmm.shell("mount -o remount,size=200M /tmp; dd if=/dev/zero of=/tmp/big bs=1M count=130 2>/dev/null; rm /tmp/big");
        }
    }
    assert!(resident(&vmm) < full + 16 * MIB);
}
