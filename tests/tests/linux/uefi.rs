//! OVMF, as installed and as Debian 13 has it, with the screen that its menus are on.

use husk_tests::*;
use vnc::VncEncoding;

use crate::viewer::{DOWN, ENTER, Picture, Viewer};

const FIXTURES: [&str; 3] = ["uefi", "stock-kernel", "busybox"];

/// Makes a disk with a GPT and no BIOS boot code, whose EFI system partition holds `folder`.
fn make_disk(husk: &Husk, folder: &str) {
    husk.run(&format!(
        "truncate -s 64M {folder}.img
         printf 'label: gpt\\ntype=uefi\\n' | sfdisk --quiet {folder}.img
         mformat -i {folder}.img@@1M -T 120000 ::
         mcopy -s -i {folder}.img@@1M {folder}/* ::"
    ));
}

#[test]
fn a_disk_for_uefi_gets_it_unasked_and_the_menus_take_keys_after_a_move_and_a_reboot() {
    let husk = Husk::with(&FIXTURES);
    husk.run(
        "mkdir -p esp/EFI/BOOT esp/EFI/debian; cp $FIXTURES/uefi/unsigned-grub.efi esp/EFI/BOOT/BOOTX64.EFI",
    );
    make_disk(&husk, "esp");
    let run = "husk run --disk esp.img --display --memory 256M";
    let mut source = husk.spawn(run);
    source.stdout.expect("grub>");
    // The target has both kinds of firmware too, and follows the source's choice.
    let mut vm = husk.spawn(&format!("{run} --name moved --incoming unix:socket"));
    vm.stderr.expect("is waiting");
    husk.run("husk migrate --name esp unix:socket");
    let mut viewer = Viewer::connect(&husk, VncEncoding::Raw);
    // GRUB asks for the menus by a variable, which must last through the reset.
    viewer.type_line("fwsetup");
    vm.stdout.expect("Boot Maintenance Manager");
    viewer.press(DOWN);
    viewer.press(ENTER);
    vm.stdout.expect("Devices List");
    let menu = viewer.synchronize(&husk);
    assert!(menu.lit_pixels() > 100_000);
}

#[test]
fn secure_boot_runs_only_signed_loaders_and_a_viewer_types_into_grub_and_a_login() {
    let husk = Husk::with(&FIXTURES);
    husk.run(
        "mkdir -p unsigned/EFI/BOOT signed/EFI/BOOT; cd $FIXTURES
         cp uefi/unsigned-grub.efi $WORK/unsigned/EFI/BOOT/BOOTX64.EFI
         cp uefi/shim.efi $WORK/signed/EFI/BOOT/BOOTX64.EFI
         cp uefi/grub.efi $WORK/signed/EFI/BOOT/grubx64.efi
         cp stock-kernel/vmlinuz $WORK/signed/k; cp busybox/initramfs.cpio $WORK/signed/i
         cd $WORK; xz -dc $(find $FIXTURES/stock-kernel/modules/ -name virtio_input.ko.xz) >tablet.ko
         tar -cf modules tablet.ko",
    );
    make_disk(&husk, "unsigned");
    make_disk(&husk, "signed");
    let mut vm = husk.spawn(
        "husk run --name first --display --memory 384M --firmware $FIXTURES/uefi/OVMF_CODE_4M.ms.fd --uefi-vars vars \
         --disk signed.img,boot=2 --disk unsigned.img,boot=1 --disk modules",
    );
    vm.stdout.expect("Access Denied");
    vm.stdout.expect("grub>");
    let mut viewer = Viewer::connect(&husk, VncEncoding::Zrle);
    viewer.type_line("linux /k console=ttyS0 quiet cryptomgr.notests");
    viewer.type_line("initrd /i");
    viewer.type_line("boot");
    vm.stdout.expect("guest: ready");
    vm.send(
        "dmesg | grep -o 'Secure boot .*'; tar -xf /dev/vdc; insmod tablet.ko; passwd -d root
         setsid getty 38400 tty1 & until grep -q login: /dev/vcs1; do sleep 1; done; echo '<ready>'\n",
    );
    assert_contains(&vm.stdout.expect("<ready>"), "Secure boot enabled");
    viewer.type_line("root");
    let prompt = viewer.synchronize(&husk).lit_pixels();
    vm.send("until ps | grep -q ' [-][a-z]*sh'; do sleep 1; done; echo '<logged in>'\n");
    vm.stdout.expect("<logged in>");
    viewer.type_line("echo \"Typed: {$USER}\" | tee /dev/ttyS0");
    vm.stdout.expect("Typed: {root}");
    assert!(viewer.synchronize(&husk).lit_pixels() > prompt);

    // A clone has the picture, and goes on without the file of variables.
    husk.run("husk snapshot saved; husk stop --force");
    assert_eq!(vm.exit_code(), 4);
    let mut clone = husk.spawn("husk run --from-snapshot saved");
    clone.send(
        "exec 3</dev/input/$(ls /sys/bus/virtio/devices/*/input/*/ | grep ^event); echo '<open>'\n",
    );
    clone.stdout.expect("<open>");
    let Picture { width, rgb } = Picture::of(&husk);
    assert!(rgb.iter().filter(|level| **level != 0).count() > prompt);
    let viewer = Viewer::connect(&husk, VncEncoding::Zrle);
    viewer.point(width as u16 - 1, 0, 1);
    clone.send("dd bs=24 count=2 <&3 2>/dev/null | od -An -v -tx2 -w24 | cut -c42-55\n");
    // The right edge, and then the left button.
    clone.stdout.expect("0003 0000 7fff");
    clone.stdout.expect("0001 0110 0001");
}

const WRITE_A_VARIABLE: &str = r#"write() {
    printf "\007\0\0\0$1" >/tmp/value
    cp /tmp/value /sys/firmware/efi/efivars/$1-12345678-1234-1234-1234-123456789abc
}"#;

#[test]
fn only_smm_can_write_the_variables_and_a_restore_needs_those_that_were_saved() {
    let (folder, launch) = (scratch(), || Launch::new(Transport::Pci).spawn());
    let [vars, state, memory] = ["vars", "state", "memory"].map(|name| folder.path().join(name));
    let holds = |text: &str| {
        let store = std::fs::read(&vars).unwrap();
        store.windows(text.len()).any(|at| at == text.as_bytes())
    };
    std::fs::write(&vars, "").unwrap();
    let mut vmm = launch();
    vmm.api.patch(
        "/machine-config",
        json!({"vcpu_count": 2, "mem_size_mib": 2304, "pci_layout": "RootPorts"}),
    );
    vmm.add_modules_drive(folder.path(), "efivarfs");
    let uefi = json!({
        "code_path": "/usr/share/OVMF/OVMF_CODE_4M.secboot.fd",
        "vars_template_path": "/usr/share/OVMF/OVMF_VARS_4M.fd",
        "vars_path": vars, "smm": true,
    });
    vmm.api.put(
        "/boot-source",
        json!({
            "uefi": uefi,
            "kernel_image_path": fixture("stock-kernel/vmlinuz"),
            "initrd_path": fixture("busybox/initramfs.cpio"),
            "boot_args": "console=ttyS0 quiet cryptomgr.notests iomem=relaxed",
        }),
    );
    vmm.api.action("InstanceStart");
    vmm.process.stdout.expect("guest: ready");
    vmm.shell(&format!(
        "tar -xf /dev/vda; insmod efivarfs.ko; mount -t efivarfs none /sys/firmware/efi/efivars
         {WRITE_A_VARIABLE}; write before"
    ));
    assert!(holds("before"));
    assert_eq!(
        vmm.shell("nproc; ls /sys/block/vda/device/../.. | grep ^0000:01"),
        "2\n0000:01:00.0"
    );

    vmm.api.patch("/vm", json!({"state": "Paused"}));
    let mut files = json!({"snapshot_path": state, "mem_file_path": memory});
    vmm.api.put("/snapshot/create", files.clone());
    drop(vmm);
    files["resume_vm"] = true.into();
    let mut vmm = launch();
    vmm.api.put("/snapshot/load", files.clone());

    // The kernel scribbles over the memory controller's registers, sends the commands that erase
    // the first block, and looks into SMRAM.
    let before = std::fs::read(&vars).unwrap();
    let seen = vmm.shell(
        "for noise in urandom zero; do dd if=/dev/$noise of=/sys/bus/pci/devices/0000:00:00.0/config bs=128 seek=1 count=1 2>/dev/null; done
         for command in 0x20 0xd0 0xff; do devmem 0xffc00000 8 $command; done
         devmem 0xffc00028 32; devmem 0x7f000000 32; devmem 0x7ffff000 32",
    );
    let signature = format!("{:#010X}", u32::from_le_bytes(*b"_FVH"));
    assert_eq!(seen, format!("{signature}\n0xFFFFFFFF\n0xFFFFFFFF"));
    assert!(std::fs::read(&vars).unwrap() == before);
    vmm.shell(&format!("{WRITE_A_VARIABLE}; write afterwards"));
    assert!(holds("afterwards"));

    // A migration brings them to a file of the target's own.
    vmm.migrate(&[], |target, config| {
        target.write("own", b"");
        config["boot-source"]["uefi"]["vars_path"] = "own".into();
    });
    assert!(std::fs::read(vmm.path("own")).unwrap() == std::fs::read(&vars).unwrap());
    vmm.shell(&format!("{WRITE_A_VARIABLE}; write moved"));
    let own = String::from_utf8_lossy(&std::fs::read(vmm.path("own")).unwrap()).into_owned();
    assert!(own.contains("moved") && !holds("moved"));

    drop(vmm);
    let refusal = launch().api.request("PUT", "/snapshot/load", files).fault();
    assert_contains(&refusal, "has changed since the snapshot");
}
