//! A guest that breaks the rules, on every device and both transports.

use std::fs;

use husk_rig::{Address, Part, Rig, Step, Wiring, catalog};
use husk_tests::*;

use crate::devices::fnv;

/// Name, device id, number of queues, and a queue that the device takes from unasked. The guest's
/// driver library does not know pmem's id, so that has a test of its own.
const DEVICES: [(&str, u8, u8, u8); 8] = [
    ("net", 1, 2, 1),
    ("block", 2, 1, 0),
    ("console", 3, 2, 1),
    ("rng", 4, 1, 0),
    ("scsi", 8, 3, 2),
    ("balloon", 13, 4, 0),
    ("vsock", 19, 3, 1),
    ("mem", 24, 1, 0),
];

/// No device can carry on from these.
const FATAL: [&str; 10] = [
    "loop",
    "stray-next",
    "outside",
    "device-memory",
    "wrap",
    "huge",
    "misordered",
    "indirect-loop",
    "stray-head",
    "index-jump",
];
/// These change nothing for the device.
const HARMLESS: [&str; 4] = ["moved-queue", "stray-queue", "same-head", "reset-at-once"];

struct Victim {
    vmm: Vmm,
    resident_kib: u64,
    _netns: Netns,
}

fn witness() -> Vec<u8> {
    random_bytes(6, 4096)
}

impl Victim {
    fn boot(transport: Transport) -> Self {
        let netns = Netns::new();
        netns.add_tap("tap0", "10.0.0.1/24");
        let mut vmm = Launch::new(transport).netns(&netns).spawn();
        ["disk", "witness", "scsi"]
            .into_iter()
            .for_each(|name| vmm.write(name, &witness()));
        vmm.add_drive("disk", "disk", json!({}));
        vmm.add_drive("witness", "witness", json!({"is_read_only": true}));
        vmm.add_drive("scsi", "scsi", json!({"bus": "scsi"}));
        vmm.api.put(
            "/network-interfaces/eth0",
            json!({"iface_id": "eth0", "host_dev_name": "tap0"}),
        );
        vmm.api.put(
            "/console",
            json!({"ports": [{"console": true, "socket": "console.sock"}]}),
        );
        vmm.api.put("/entropy", json!({}));
        vmm.api.put("/balloon", json!({"amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 1, "free_page_reporting": true}));
        vmm.api
            .put("/vsock", json!({"guest_cid": 3, "uds_path": "v.sock"}));
        vmm.api
            .put("/hotplug/memory", json!({"total_size_mib": 128}));

        if transport == Transport::Pci {
            vmm.api.put("/display", json!({"tablet": true}));
        }

        vmm.boot_guest("shell");
        vmm.process.stdout.expect("guest: ready");
        Self {
            resident_kib: vmm.status().kib("RssAnon"),
            vmm,
            _netns: netns,
        }
    }

    fn run(&mut self, command: &str) -> String {
        self.vmm.process.send(&format!("{command}\n"));
        self.vmm.result(command.split(':').next().unwrap())
    }

    fn assert_unharmed(mut self) {
        assert_eq!(self.run("block-sum:1:0:8"), fnv(&witness()));
        assert_eq!(self.run("rng:4").len(), 8);
        let grown = self
            .vmm
            .status()
            .kib("RssAnon")
            .saturating_sub(self.resident_kib);
        assert!(grown < 48 << 10, "the VMM has grown by {grown} KiB");
        assert_eq!(self.vmm.api.get("/")["state"], "Running");
        self.vmm.process.send("\n");
        assert_eq!(self.vmm.process.exit_code(), 0);
        assert!(self.vmm.process.stderr.finish().lines().count() <= 1000);
        assert!(fs::read(self.vmm.path("witness")).unwrap() == witness());
    }
}

#[test]
fn a_broken_queue_stops_its_own_device_until_that_is_reset() {
    for transport in Transport::BOTH {
        let mut victim = Victim::boot(transport);
        let tablet = (transport == Transport::Pci).then_some(("tablet", 18, 2, 1));
        for (name, id, queues, watched) in DEVICES.into_iter().chain(tablet) {
            let mut abuse = |trick| victim.run(&format!("abuse:{id}:{queues}:{watched}:{trick}"));
            FATAL
                .into_iter()
                .for_each(|trick| assert_eq!(abuse(trick), "needs-reset", "{name}, {trick}"));
            HARMLESS
                .into_iter()
                .for_each(|trick| assert_eq!(abuse(trick), "served", "{name}, {trick}"));
            assert!(matches!(abuse("empty").as_str(), "needs-reset" | "served"));
        }
        assert_eq!(victim.vmm.api.get("/health")["healthy"], true);
        victim.assert_unharmed();
    }
}

#[test]
fn random_accesses_of_any_size_and_alignment_do_no_harm() {
    for transport in Transport::BOTH {
        let mut victim = Victim::boot(transport);
        assert_eq!(victim.run("noise:1:40000"), "ok");
        if transport == Transport::Pci {
            let api = client::Client::new(&victim.vmm.api.socket);
            assert_eq!(
                api.request("GET", "/display/screenshot")
                    .send()
                    .unwrap()
                    .status(),
                200
            );
        }
        victim.assert_unharmed();
    }
}

#[test]
fn bars_can_be_moved_anywhere_and_back() {
    let mut victim = Victim::boot(Transport::Pci);
    assert_eq!(victim.run("move-bars"), "ok");
    assert_eq!(victim.run("block-sum:0:0:8"), fnv(&witness()));
    victim.assert_unharmed();
}

#[test]
fn floods_on_vsock_and_the_console_stay_bounded() {
    for transport in Transport::BOTH {
        let mut victim = Victim::boot(transport);
        let _never_accepts = victim.vmm.listen("v.sock_9");
        assert_eq!(victim.run("console-flood:100000"), "ok");
        for port in [8, 9] {
            assert_eq!(victim.run(&format!("vsock-flood:{port}:1200")), "ok");
        }
        victim.assert_unharmed();
    }
}

#[test]
fn a_broken_queue_stops_pmem_until_that_is_reset() {
    const NEXT: u8 = 1;
    const INDIRECT: u8 = 4;
    let tricks = [
        (Address::NearRings(0x4000), 4, NEXT, 0),
        (Address::NearRings(0x4000), 4, NEXT, 200),
        (Address::NearRings(0), 16, INDIRECT, 0),
        (Address::NearRings(0x4000), u32::MAX, 0, 0),
        (Address::NearEndOfRam(-2), 4, 0, 0),
        (Address::Anywhere(u64::MAX - 1), 4, 0, 0),
    ];
    for wiring in [Wiring::Mmio, Wiring::Pci] {
        let mut rig = Rig::new(wiring, catalog::pmem());
        for (address, len, flags, next) in tricks {
            let (queue, index) = (0, 0);
            rig.apply(&Step::Describe {
                queue,
                index,
                address,
                len,
                flags,
                next,
            });
            rig.apply(&Step::Announce { queue, head: index });
            wait_until("the device to fail", || rig.needs_reset());
            rig.initialise(u64::MAX);
            for (kind, result) in [(0_u32, 0_i32), (7, -1)] {
                rig.offer(0, &[Part::Readable(&kind.to_le_bytes()), Part::Writable(4)]);
                assert_eq!(wait_for("an answer", || rig.take(0)), result.to_le_bytes());
            }
        }
    }
}

#[test]
fn a_device_that_is_no_bus_master_leaves_guest_memory_alone() {
    const COMMAND: u8 = 4;
    const MEMORY_SPACE_ONLY: u8 = 2;
    let mut rig = Rig::new(Wiring::Pci, catalog::rng());
    rig.access_pci_config(COMMAND, &mut [MEMORY_SPACE_ONLY], true);
    rig.offer(0, &[Part::Writable(8)]);
    rig.settle();
    assert_eq!(rig.take(0), None);
}
