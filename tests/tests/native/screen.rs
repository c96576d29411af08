//! The VNC server, with clients that are in the way; and what a VM with UEFI refuses.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use husk_tests::*;

const ASK_FOR_EVERYTHING: [u8; 10] = [3, 0, 0, 0, 0, 0, 2, 128, 1, 224];
/// The update's header, and 80 tiles of a screen that is switched off.
const PICTURE_LEN: usize = 4 + 80 * 12 + 640 * 480 * 4;

fn start() -> Vmm {
    let mut vmm = Launch::new(Transport::Pci).spawn();
    vmm.api.put(
        "/display",
        json!({"vnc_socket": "vnc.sock", "tablet": true}),
    );
    vmm.boot_guest("shell");
    vmm.process.stdout.expect("guest: ready");
    vmm
}

fn connect(vmm: &Vmm, socket: &str) -> UnixStream {
    let (mut client, mut greeting) = (vmm.connect(socket), [0; 46]);
    client.write_all(b"RFB 003.008\n\x01\x01").unwrap();
    client.read_exact(&mut greeting).unwrap();
    assert!(greeting.ends_with(b"Husk"));
    client
}

fn assert_gets_a_picture(client: &mut UnixStream) {
    client.write_all(&ASK_FOR_EVERYTHING).unwrap();
    let mut picture = vec![0; PICTURE_LEN];
    client.read_exact(&mut picture).unwrap();
    assert_eq!(picture[..4], [0, 0, 0, 80]);
}

#[test]
fn a_viewer_outlasts_other_clients_a_reset_and_a_pause() {
    let vmm = start();
    let mut viewer = connect(&vmm, "vnc.sock");
    let mut never_reads = connect(&vmm, "vnc.sock");
    never_reads
        .write_all(&ASK_FOR_EVERYTHING.repeat(1000))
        .unwrap();
    let mut babbles = connect(&vmm, "vnc.sock");
    babbles.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert_eq!(babbles.read(&mut [0]).unwrap(), 0);
    assert_gets_a_picture(&mut viewer);

    vmm.api.action("Reset");
    assert_gets_a_picture(&mut viewer);
    vmm.api.patch("/vm", json!({"state": "Paused"}));
    assert_gets_a_picture(&mut viewer);
    assert_eq!(vmm.api.get("/health")["healthy"], true);

    let mut files =
        json!({"snapshot_path": vmm.path("state"), "mem_file_path": vmm.path("memory")});
    vmm.api.put("/snapshot/create", files.clone());
    let clone = Launch::new(Transport::Pci).spawn();
    files["vnc_override"] = json!({"path": "other.sock"});
    clone.api.put("/snapshot/load", files);
    assert_gets_a_picture(&mut connect(&clone, "other.sock"));
}

#[test]
fn the_server_sleeps_once_its_last_viewer_has_gone() {
    let vmm = start();
    let mut viewer = connect(&vmm, "vnc.sock");
    assert_gets_a_picture(&mut viewer);
    viewer
        .write_all(&[3, 1, 0, 0, 0, 0, 2, 128, 1, 224])
        .unwrap();
    drop(viewer);
    let server = vmm.status().thread("vnc");
    // The third argument of `ppoll`, or of `poll`, is its timeout.
    wait_until("the server to wait with no timeout", || {
        let call = server.read("syscall");
        matches!(
            call.split(' ').nth(3),
            Some("0x0" | "0xffffffff" | "0xffffffffffffffff")
        )
    });
}

#[test]
fn what_cannot_work_is_refused_with_its_cause() {
    let husk = Husk::new();
    husk.run("truncate -s 1M disk; echo 'my notes' >notes; head -c 1M /dev/urandom >junk.fd");
    let two_mib = "cp /usr/share/OVMF/OVMF_CODE_4M.fd CODE.fd; head -c 4096 /dev/zero >VARS.fd";
    husk.run(two_mib);
    for (flags, cause) in [
        ("--firmware uefi-secure --max-cpus 2", "could get around it"),
        ("--firmware uefi --memory 64M", "UEFI needs at least 128"),
        (
            "--firmware bios --uefi-vars vars",
            "this firmware is a BIOS",
        ),
        ("--firmware junk.fd", "is no part of OVMF"),
        ("--firmware CODE.fd", "template is no part of OVMF"),
        ("--firmware efi", "cannot read efi"),
        ("--uefi-vars notes", "it has 9 bytes"),
        ("--firmware uefi --kernel $GUEST", "has an EFI stub"),
        ("--firmware bios --kernel $GUEST", "not by a BIOS"),
    ] {
        husk.assert_exits(&format!("husk run --disk disk {flags}"), 125, cause);
    }
    assert_eq!(husk.run("cat notes"), "my notes");

    let mut vm = husk.spawn("husk run --kernel $GUEST --append do=shell");
    vm.stdout.expect("guest: ready");
    husk.assert_exits("husk screenshot a.png", 1, "start it with --display");
}
