//! Today's programs with those of the released commit, and with what those have stored.

use std::fs;

use husk_tests::*;

use crate::{LINUX, SHELL, released, with_root};

const OLD_HUSK: &str = "$HUSK_RELEASED_DIR/husk";
const SUM: &str = "block-sum:0:0:2048";

/// Saves the VM through the API, and carries on with it in today's VMM.
fn restore_in_todays_vmm(mut old: Vmm, folder: &TempDir) -> Vmm {
    let [state, memory] = ["state", "memory"].map(|name| folder.path().join(name));
    let mut files = json!({"snapshot_path": state, "mem_file_path": memory});
    old.api.patch("/vm", json!({"state": "Paused"}));
    old.api.put("/snapshot/create", files.clone());
    old.api.action("PowerOff");
    old.process.wait();
    let new = Vmm::spawn();
    files["resume_vm"] = true.into();
    new.api.put("/snapshot/load", files);
    new
}

/// A released VMM with a new disk of 1 MiB in `folder`.
fn old_vmm_with_a_disk(transport: Transport, folder: &TempDir) -> Vmm {
    let vmm = Launch::new(transport).program(released("husk-vmm")).spawn();
    let disk = folder.path().join("disk");
    fs::write(&disk, random_bytes(1, 1 << 20)).unwrap();
    vmm.add_drive("data", disk.to_str().unwrap(), json!({}));
    vmm
}

#[test]
fn its_snapshots_and_overlays_run_and_move() {
    let husk = Husk::new();
    husk.run("seq 300000 | head -c 1M >base.raw");
    let disk = "--disk base.raw,overlay=own.qcow2";
    let mut old = husk.spawn(&format!("{OLD_HUSK} {SHELL} {disk}"));
    assert_eq!(old.ask("block-write:0:100:300:1"), "ok");
    let sum = old.ask(SUM);
    husk.run(&format!("{OLD_HUSK} snapshot --stop saved"));

    let mut again = husk.spawn(&format!("husk {SHELL} {disk}"));
    assert_eq!(again.ask(SUM), sum);
    let mut clone = husk.spawn("husk run --name clone --from-snapshot saved");
    assert_eq!(clone.ask(SUM), sum);
    let mut moved =
        husk.spawn("husk run --name moved --from-snapshot saved --incoming unix:socket");
    husk.run("husk migrate clone unix:socket; husk snapshot --stop moved saved");
    moved.wait();
    let mut second = husk.spawn("husk run --from-snapshot saved");
    assert_eq!(second.ask(SUM), sum);
}

#[test]
fn its_state_files_and_config_files_load_on_both_transports() {
    for transport in Transport::BOTH {
        let folder = scratch();
        let mut old = old_vmm_with_a_disk(transport, &folder);
        old.boot_guest("shell");
        assert_eq!(old.process.ask("block-write:0:7:9:1"), "ok");
        let sum = old.process.ask(SUM);
        let config = folder.path().join("vm.json");
        fs::write(&config, old.api.get("/vm/config").to_string()).unwrap();

        let mut restored = restore_in_todays_vmm(old, &folder);
        assert_eq!(restored.process.ask(SUM), sum);
        drop(restored);
        let flags = ["--config-file".as_ref(), config.as_os_str()];
        let mut booted = Launch::new(transport).args(flags).spawn();
        assert_eq!(booted.process.ask(SUM), sum);
    }
}

/// A pod runs the manifest in its annotation, with whichever `husk` its image has by then.
#[test]
fn a_pod_that_it_rendered_gives_the_guest_the_same_machine_today() {
    let husk = Husk::new();
    let kernel = json!({"image": "kernel", "kernelPath": "/guest"});
    let manifest = json!({
        "apiVersion": "kubevirt.io/v1",
        "kind": "VirtualMachineInstance",
        "metadata": {"name": "web"},
        "spec": {
            "domain": {
                "memory": {"guest": "64Mi"},
                "firmware": {"kernelBoot": {"kernelArgs": "do=shell", "container": kernel}},
                "devices": {"autoattachPodInterface": false, "disks": [{"name": "data", "serial": "A"}]},
            },
            "volumes": [
                {"name": "data", "persistentVolumeClaim": {"claimName": "data"}},
                {"name": "spare", "emptyDisk": {"capacity": "2Mi"}},
            ],
        },
    });
    fs::write(husk.path("vm.json"), manifest.to_string()).unwrap();
    let rendered = husk.run(&format!("{OLD_HUSK} render --image husk vm.json"));
    let pod: Value = serde_saphyr::from_str(&rendered).unwrap();
    let instance = pod["metadata"]["annotations"]["husk.io/instance"].as_str();
    fs::write(husk.path("instance.json"), instance.unwrap()).unwrap();
    husk.run(
        "mkdir -p v/.kernel v/data; cp $GUEST v/.kernel/guest; yes | head -c 1M >v/data/disk.img",
    );

    let [old, new] = [OLD_HUSK, "husk"].map(|program| {
        let mut run = husk.spawn(&format!("{program} run instance.json --volumes v"));
        let commands = ["devices", "memory", "block-info:0", "block-info:1", SUM];
        let seen = commands.map(|command| run.ask(command));
        let socket = husk.path("run/web/api.sock");
        let uuid = Api { socket }.get("/machine-config")["uuid"].clone();
        husk.run(&format!("{program} stop --force"));
        (seen, uuid.as_str().unwrap().to_owned())
    });
    assert_eq!(new, old);
}

#[test]
fn each_husk_controls_the_vms_of_the_other() {
    for (runner, client) in [(OLD_HUSK, "husk"), ("husk", OLD_HUSK)] {
        let husk = Husk::new();
        let mut run = husk.spawn(&format!("{runner} {SHELL}"));
        run.ask("date");
        for (command, state) in [("pause", "paused"), ("resume", "running")] {
            let status = husk.json(&format!("{client} {command}; {client} status --json"));
            assert_eq!(status["state"], state);
        }
        husk.run(&format!("{client} stop --force"));
        assert_eq!(run.exit_code(), 4);
        husk.assert_nothing_is_left();
    }
}

/// A node gives a pod both its jailer and its VMM, so an upgrade pairs them with the other `husk`.
#[test]
fn each_husk_in_a_pod_starts_under_the_jailer_and_the_vmm_of_the_other() {
    for (in_pod, on_node) in [
        (released("husk"), program("husk")),
        (program("husk"), released("husk")),
    ] {
        let husk = Husk::new();
        let line = format!(
            "exec setpriv --bounding-set -all --inh-caps -all {} {SHELL} --disk size=1M \
             --network none --pod-socket pod.sock",
            in_pod.display()
        );
        let mut pod = Pod::run(Netns::new(), &mut husk.command(&line));
        wait_until("the launcher's socket", || husk.path("pod.sock").exists());
        husk.run(&format!(
            "{0}-jailer --pod-socket pod.sock --exec-file {0}-vmm --uid 107 --gid 107",
            on_node.display()
        ));
        assert_eq!(pod.process.ask("block-write:0:0:8:1"), "ok");
        pod.process.send("pvpanic\n");
        assert_eq!(pod.process.exit_code(), 3);
    }
}

#[test]
fn a_vm_that_needs_more_than_the_released_vmm_has_is_told_so() {
    let husk = Husk::new();
    husk.run("mkdir -p usr/bin; cp $(command -v husk) $HUSK_RELEASED_DIR/husk-vmm $HUSK_RELEASED_DIR/husk-jailer usr/bin");
    let line = format!("usr/bin/husk {SHELL} --max-cpus 2");
    husk.assert_exits(&line, 125, "husk-vmm is older than husk");
}

#[test]
fn linux_is_cloned_from_its_snapshot_with_the_old_agent() {
    let husk = with_root();
    let _old = husk.spawn(&format!(
        "{OLD_HUSK} {LINUX} --cpus 2 -m 128 --disk size=1M"
    ));
    husk.run(
        "husk probe --ping --wait 5m
         husk exec -- sh -c 'echo memory >/note; echo disk | dd of=/dev/vda conv=fsync'",
    );
    husk.run(&format!("{OLD_HUSK} snapshot --stop saved"));
    let script = "cat /note; dd if=/dev/vda iflag=direct count=1 | head -n 1; nproc";
    let seen = husk.run(&format!(
        "husk run --from-snapshot saved -- sh -c '{script}'"
    ));
    assert_eq!(seen, "memory\ndisk\n2");
}

#[test]
fn linux_carries_on_from_its_state_files_on_mmio_and_under_firmware() {
    const READ: &str = "cat /note; dd if=/dev/vda iflag=direct bs=64k 2>/dev/null | md5sum";
    let (kernel, initrd) = (
        fixture("small-kernel/bzImage"),
        fixture("busybox/initramfs.cpio"),
    );
    for transport in Transport::BOTH {
        let folder = scratch();
        let mut old = old_vmm_with_a_disk(transport, &folder);
        if transport == Transport::Mmio {
            old.boot_kernel(&fixture("small-kernel/vmlinux"), Some(&initrd), "");
        } else {
            shell(&format!(
                "cd {}; mkdir files; cp {} files/linux; cp {} files/initrd
                 cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 files
                 echo 'default linux initrd=initrd console=ttyS0 quiet' >files/isolinux.cfg
                 xorriso -as mkisofs -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table \
                   -isohybrid-mbr /usr/lib/ISOLINUX/isohdpfx.bin -o boot files",
                folder.path().display(),
                kernel.display(),
                initrd.display()
            ));
            let boot = folder.path().join("boot");
            old.add_drive("boot", boot.to_str().unwrap(), json!({"boot_order": 1}));
            let firmware = json!({"firmware_path": "/usr/share/seabios/bios-256k.bin"});
            old.api.put("/boot-source", firmware);
            old.api.action("InstanceStart");
            old.process.stdout.expect("guest: ready");
            old.process.stdout.expect("\n");
        }
        let seen = old.shell(&format!("echo remembered >/note; {READ}"));
        assert_contains(&seen, "remembered");
        assert_eq!(restore_in_todays_vmm(old, &folder).shell(READ), seen);
    }
}
