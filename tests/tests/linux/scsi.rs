//! SCSI disks and CD-ROMs, with both firmwares and a distribution's drivers.

use husk_tests::*;

use crate::attach::{guest, wait_for_agent};
use crate::run::with_root;

/// The disc stays in the drive, so the second boot also shows that a disk comes before it.
fn install_and_boot(firmware: &str, has_efi: &str) {
    let husk = Husk::with(&["installer"]);
    let mut run = husk.spawn(&format!(
        "husk run --firmware {firmware} -m 384 --cdrom $FIXTURES/installer/installer.iso \
         --disk system.qcow2,create,size=128M,bus=scsi"
    ));
    run.stdout.expect("installer: done");
    run.stdout.expect("guest: ready");
    run.send(
        "ls /sys/firmware | grep -cx efi; awk '$2 == \"/\" { print $1 }' /proc/mounts; poweroff\n",
    );
    assert!(run.stdout.expect("/dev/sda2").trim().ends_with(has_efi));
    assert_eq!(run.exit_code(), 0);
    husk.run("qemu-img check system.qcow2");
}

#[test]
fn an_iso_installs_a_system_that_then_boots_by_bios() {
    install_and_boot("bios", "0");
}

#[test]
fn an_iso_installs_a_system_that_then_boots_by_uefi() {
    install_and_boot("uefi", "1");
}

#[test]
fn a_guest_uses_its_disks_and_discs_while_they_change_and_so_does_its_clone() {
    let (husk, serial) = (with_root(), "5d307ca9-b3ef-428c-8861-06e72d69f223");
    husk.link_fixtures(&["helpers", "guest-tools"]);
    husk.run(
        "for name in first second; do echo $name >name; xorriso -as mkisofs -V $name -o $name.iso name; done
         echo '#cloud-config' >user-data; mkdir root/mnt root/tools",
    );
    let _run = husk.spawn(&format!(
        "husk run --kernel $FIXTURES/stock-kernel/vmlinux --modules $FIXTURES/stock-kernel/modules \
         --rootfs root --append quiet -m 256 --disk a.raw,create,size=8M,bus=scsi,serial={serial} \
         --cdrom first.iso --seed-cdrom --user-data user-data --share $FIXTURES/guest-tools/root,tag=tools,readonly"
    ));
    wait_for_agent(&husk);
    let guest = |script: &str| guest(&husk, script);
    let name_of = |serial: &str| {
        let script = format!("grep -ls {serial} /sys/block/s*/device/vpd_pg80 | cut -d/ -f4");
        let name = wait_for(serial, || Some(guest(&script)).filter(|it| !it.is_empty()));
        format!("/dev/{name}")
    };
    let [disk, disc, seed] = [serial, "cdrom0", "cdrom1"].map(name_of);

    // udev makes its links from what these two say.
    let probed = guest(&format!(
        "mount -t virtiofs tools /tools; mount --bind /dev /tools/dev; mount --bind /sys /tools/sys
         chroot /tools /lib/udev/scsi_id --export --whitelisted -d {disk}
         chroot /tools /lib/udev/cdrom_id {disc}
         findfs LABEL=cidata; mount -r {seed} /mnt; cat /mnt/user-data; umount /mnt"
    ));
    assert_contains(&probed, &format!("ID_SERIAL=0HUSK_HARDDISK_{serial}\n"));
    assert_contains(&probed, "ID_CDROM_MEDIA_TRACK_COUNT_DATA=1\n");
    assert!(
        probed.ends_with(&format!("{seed}\n#cloud-config")),
        "{probed}"
    );

    let used_kib = || husk.run("du -k a.raw | cut -f1").parse::<u32>().unwrap();
    guest(&format!("yes | head -c 2097152 >{disk}; sync"));
    assert!(used_kib() >= 2048);
    guest(&format!("blkdiscard -o 4096 {disk}"));
    assert!(used_kib() < 64);

    husk.run(
        "husk attach --id extra --disk b.raw,create,size=1M,bus=scsi; husk resize --disk disk0=16M",
    );
    guest(&format!("echo kept >{}", name_of("extra")));
    husk.run("husk detach --timeout 5m extra");
    assert_eq!(husk.run("head -1 b.raw"), "kept");
    wait_until("the disk's new size", || {
        guest(&format!("blockdev --getsz {disk}")) == "32768"
    });

    // A mounted disc is locked in its drive.
    let mount = format!("mount -r -t iso9660 {disc} /mnt; cat /mnt/name");
    assert_eq!(guest(&mount), "first");
    husk.run("husk snapshot --stop saved");
    let _clone = husk.spawn("husk run --from-snapshot saved");
    wait_for_agent(&husk);
    husk.assert_exits(
        "husk insert --id cdrom0 --timeout 0s second.iso",
        1,
        "locked the tray",
    );
    guest(&format!(
        "umount /mnt; mount -t proc proc /tools/proc; chroot /tools eject --no-unmount {disc}"
    ));
    husk.run("husk insert --id cdrom0 second.iso");
    assert_eq!(guest(&mount), "second");
    husk.run("husk eject --id cdrom0 --timeout 0s --force");
    let said = guest(&format!("umount /mnt; cat {disc} 2>&1 || head -1 {disk}"));
    assert!(said.ends_with("No medium found\ny"), "{said}");
    assert_eq!(
        guest("dmesg | grep -ci \"sd.*\\(error\\|fail\\|assum\\)\" || true"),
        "0"
    );
}
