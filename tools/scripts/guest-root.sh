# shellcheck shell=bash disable=SC2154
# Helpers for the recipes that assemble a guest's root folder.

# copy_programs FROM ROOT PATH...: copies programs, with the shared libraries that they load.
copy_programs() {
  local from=$1 root=$2 libraries=lib/x86_64-linux-gnu program library
  mkdir -p "$root/$libraries" "$root/lib64"
  cp -L "$from/$libraries/ld-linux-x86-64.so.2" "$root/lib64/"
  for program in "${@:3}"; do
    install -D "$from/$program" "$root/usr/bin/${program##*/}"
    "$from/$libraries/ld-linux-x86-64.so.2" --inhibit-cache \
      --library-path "$from/$libraries:$from/usr/$libraries" --list "$from/$program" >loaded
    awk '$2 == "=>" && $1 !~ /ld-linux/ { print $3 }' loaded | while read -r library; do
      cp -L "$library" "$root/$libraries/"
    done
  done
}

# pack_root OUT DISK-SIZE: makes initramfs.cpio and root.ext4 from OUT/root.
# The archive is not compressed: unpacking is slow on an emulated processor.
pack_root() {
  (cd "$1/root" && find . | LC_ALL=C sort | cpio --quiet -o -H newc -R 0:0) >"$1/initramfs.cpio"
  fakeroot mke2fs -q -t ext4 -b 4096 -L root -E lazy_itable_init=0,lazy_journal_init=0 \
    -d "$1/root" "$1/root.ext4" "$2" >/dev/null
}
