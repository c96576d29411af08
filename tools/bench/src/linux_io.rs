//! What each disk request and packet costs with Linux's drivers: the guest's, the host's and the
//! VMM's work together.

use std::fs;
use std::path::Path;
use std::process::Command;

use husk_tests::{Process, fixture, scratch, wait_until};

use crate::io::netns_with_tap;
use crate::linux_start::linux_guest;
use crate::peer::{GuestConfig, Peer};
use crate::process::VmmProcess;
use crate::report::Direction::LowerIsBetter;
use crate::report::Row;
use crate::{Bench, Sample};

const COUNT: usize = 500;

pub fn all(bench: &mut Bench) {
    let rows = |what: &str| {
        [("Time", "µs"), ("Exits", "each")]
            .map(|(measure, unit)| Row::new(&format!("{measure} for {what}"), unit, LowerIsBetter))
    };
    let read = |file| format!("dd if={file} of=/dev/null bs=4k count={COUNT} iflag=direct");
    bench.measure_together(rows("a 4 KiB disk read"), 1, |peer| {
        let folder = scratch();
        Some(cost(
            peer,
            &guest(folder.path(), "true", &read("/dev/vda")),
            folder.path(),
        ))
    });
    bench.measure_together(rows("a packet of a ping"), 1, |peer| {
        let (peer, folder) = (peer.unless_io_uring()?, scratch());
        let set_up = "ifconfig eth0 10.0.0.2 && ping -c1 10.0.0.1";
        let guest = GuestConfig {
            network: true,
            ..guest(
                folder.path(),
                set_up,
                &format!("ping -qA -c{} 10.0.0.1", COUNT / 2),
            )
        };
        Some(netns_with_tap().enter(|| cost(peer, &guest, folder.path())))
    });
    bench.measure_together(rows("a 4 KiB read from a shared folder"), 1, |peer| {
        let (peer, folder) = (peer.if_husk_or_qemu()?, scratch());
        let guest = GuestConfig {
            share: true,
            ..guest(
                folder.path(),
                "mount -t virtiofs share /tmp",
                &read("/tmp/disk"),
            )
        };
        let mut server = Command::new(fixture("helpers/virtiofsd"));
        server.current_dir(folder.path()).args([
            "--socket-path=share",
            "--shared-dir=.",
            "--sandbox=none",
        ]);
        let _server = Process::spawn(&mut server);
        wait_until("virtiofsd", || folder.path().join("share").exists());
        Some(cost(peer, &guest, folder.path()))
    });
}

/// A guest on PCI, whose interrupts cost the fewest exits. It marks where `work` begins and ends.
fn guest(folder: &Path, set_up: &str, work: &str) -> GuestConfig {
    let script = format!("{set_up} && echo BEGIN && {work} >/dev/null 2>&1 && echo END && sleep 9");
    // Linux splits init's arguments at spaces, but not a variable's value within quotes.
    let init = format!("/bin/sh SCRIPT=\"{script}\" /bin/run-script");
    GuestConfig {
        pci: true,
        ..linux_guest(folder, &init)
    }
}

fn cost(peer: &Peer, guest: &GuestConfig, folder: &Path) -> [Sample; 2] {
    let mut vmm = VmmProcess::spawn(&mut peer.command(guest, folder));
    let (began, exits_before) = (vmm.wait_for_output("BEGIN"), exits());
    let (ended, exits_after) = (vmm.wait_for_output("END"), exits());
    [
        (ended - began).as_secs_f64() * 1e6,
        exits_after - exits_before,
    ]
    .map(|total| Sample(total / COUNT as f64, None))
}

/// Of all VMs on the host.
fn exits() -> f64 {
    let text = fs::read_to_string("/sys/kernel/debug/kvm/exits").expect("debugfs is mounted");
    text.trim().parse().unwrap()
}
