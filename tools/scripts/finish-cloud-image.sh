#!/usr/bin/env bash
# finish-cloud-image.sh ROOT DISK SIGNED: turns an installed Debian into a raw disk that a BIOS boots,
# and UEFI with Secure Boot.
# SIGNED holds Debian's signed shim and GRUB.
set -euo pipefail
root=$1 disk=$2 signed=$3
files=$(dirname "$0")/cloud-image
uuid=$(sed -n 's/.*root=UUID=\([^ ]*\).*/\1/p' "$files/boot/grub/grub.cfg")
version=$(ls "$root/lib/modules")
inside() { chroot "$root" "$@"; }

cp -R "$files/." "$root/"
echo "UUID=$uuid / ext4 defaults,discard 0 0" >"$root/etc/fstab"
echo debian >"$root/etc/hostname"
: >"$root/etc/machine-id"
: >"$root/etc/resolv.conf"
rm "$root"/etc/ssh/ssh_host_*
inside mktirfs -o "/boot/initrd.img-$version" -m no -M no \
  --include-modules=virtio_pci,virtio_scsi,sd_mod,sr_mod,virtio_blk,virtio_net,virtio_console,virtio_rng,button,evdev "$version"

# What follows only saves time on an emulated processor, where starting any program is dear.
inside systemctl --quiet enable systemd-networkd
inside systemctl --quiet mask apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer \
  e2scrub_reap.service fstrim.timer networking.service ifupdown-pre.service getty.target getty-static.service \
  serial-getty@ttyS0.service cloud-config.service cloud-init-hotplugd.socket ldconfig.service \
  dev-hugepages.mount dev-mqueue.mount sys-kernel-{debug,tracing,config}.mount sys-fs-fuse-connections.mount \
  proc-sys-fs-binfmt_misc.{auto,}mount modprobe@.service kmod-static-nodes.service \
  systemd-{binfmt,firstboot,sysusers,pstore,modules-load,update-utmp,update-utmp-runlevel}.service \
  systemd-{journal-flush,journal-catalog-update,random-seed,network-generator,machine-id-commit}.service \
  systemd-tmpfiles-setup-dev.service systemd-tmpfiles-clean.timer
rm -rf "$root/var/log/journal" "$root/lib/udev/hwdb.bin"
find "$root/lib/systemd/system-generators" -mindepth 1 ! -name 'cloud-init*' -delete
find "$root/lib/udev/rules.d" -type f ! -name '*qemu*' ! -name 50-udev-default.rules \
  ! -name 60-persistent-storage.rules ! -name 70-power-switch.rules \
  ! -name 75-net-description.rules ! -name 80-net-setup-link.rules ! -name 99-systemd.rules -delete
# A cluster in the nested host is slow to import each megabyte.
find "$root/lib/modules/$version/kernel" -name '*.ko' -regextype posix-extended \
  ! -regex '.*(virtio|vsock|failover|pvpanic|/fs/(fat|fuse|isofs|nls|autofs|efivarfs)/|/drivers/(acpi|input|cdrom|char)/|/(scsi|sd|sr)_(mod|common)|fw_cfg|crc|t10-pi|i6300|/watchdog\\.).*' -delete
inside depmod "$version"
rm -rf "$root"/usr/{share/{perl,i18n},lib/{udev/hwdb.d,x86_64-linux-gnu/{perl,gconv}}}

inside grub-mkimage -O i386-pc -o /boot/grub/core.img -p '(hd0,msdos1)/boot/grub' \
  biosdisk part_msdos ext2 normal linux serial terminal echo gzio
truncate -s 2G "$disk"
# The EFI system partition comes first, so that the root can grow. It has the number 2.
printf '%s\n' 'start=34816, type=83, bootable' 'start=2048, size=32768, type=ef' | sfdisk --quiet "$disk"
esp=$disk@@1M
mformat -i "$esp" -T 32768 ::
mmd -i "$esp" ::/EFI ::/EFI/BOOT ::/EFI/debian
mcopy -i "$esp" "$signed/usr/lib/shim/shimx64.efi.signed" ::/EFI/BOOT/BOOTX64.EFI
mcopy -i "$esp" "$signed/usr/lib/grub/x86_64-efi-signed/grubx64.efi.signed" ::/EFI/BOOT/grubx64.efi
printf '%s\n' "search --set=root --fs-uuid $uuid" 'configfile /boot/grub/grub.cfg' |
  mcopy -i "$esp" - ::/EFI/debian/grub.cfg
# Debian 12's GRUB does not know the features that later e2fsprogs turn on.
mke2fs -q -F -t ext4 -O '^metadata_csum_seed' -U "$uuid" -d "$root" \
  -E offset=$((17 << 20)),lazy_itable_init=0,lazy_journal_init=0 "$disk" 2031M
dd if="$root/usr/lib/grub/i386-pc/boot.img" of="$disk" bs=440 count=1 conv=notrunc status=none
dd if="$root/boot/grub/core.img" of="$disk" bs=512 seek=1 conv=notrunc status=none
chmod a+r "$disk"
