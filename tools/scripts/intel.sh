#!/usr/bin/env bash
# Runs one command as root on a throw-away Linux host with an Intel processor.
#
# Usage: tools/dev intel [--copy PATH]... COMMAND [ARG...]
#
# The host is Debian's cloud kernel on a VT-x processor that Bochs emulates, so the real kvm_intel
# works. It has busybox, and a copy of COMMAND and of each PATH, at the same place as here.
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

copies=()
while [[ ${1:-} == --copy && $# -gt 1 ]]; do
  copies+=("$2")
  shift 2
done
[[ $# -gt 0 && $1 != -* ]] || die "usage: tools/dev intel [--copy PATH]... COMMAND [ARG...]"
[[ $1 != */* ]] || copies+=("$1")
"$scripts/setup.sh" guests tests
"$scripts/fixtures.sh" stock-kernel bochs

kernel=$fixtures/stock-kernel
bochs=$(realpath "$fixtures/bochs")
run=$(mktemp -d --tmpdir=/var/tmp husk-intel.XXXXXX)
root=$run/root
emulator=
trap '[[ -z $emulator ]] || kill "$emulator" 2>/dev/null; rm -rf "$run"' EXIT

# Copies a file or a folder to the same place in the host, with the libraries that its programs load.
copy_in() {
  local path library
  path=$(realpath --no-symlinks "$1")
  [[ -e $path ]] || die "there is no $path to copy"
  mkdir -p "$root${path%/*}"
  cp -RHT --preserve=mode --remove-destination "$path" "$root$path"
  for library in $(find -H "$path" -type f -executable -exec ldd {} \; 2>/dev/null | grep -oP '/\S*(?= \(0x)' | sort -u); do
    install -D "$library" "$root$library"
  done
}

# The host has its kernel where Debian puts it, with the modules that a host or a guest may need.
make_root() {
  local version path kept
  version=$(ls "$kernel/lib/modules")
  mkdir -p "$root"/{bin,boot,dev,proc,sys,run,tmp,var/tmp,"lib/modules/$version","${PWD#/}"}
  cp /bin/busybox "$root/bin/"
  cp "$scripts/intel-host/init" "$root/"
  cp "$kernel/vmlinuz" "$root/boot/vmlinuz-$version"
  (cd "$kernel/modules" && cp -R --parents modules.* kernel/{arch/x86/kvm,virt,net/vmw_vsock} \
    kernel/drivers/{acpi,block,char,input,misc,net/*.ko*,virtio} kernel/net/core "$root/lib/modules/$version/")
  for path in "${copies[@]}"; do copy_in "$path"; done
  mapfile -d '' kept < <(kept_environment)
  printf 'cd %s && exec env' "${PWD@Q}" >"$root/command"
  printf ' %s' "${kept[@]@Q}" "HUSK_NESTED=1" "${@@Q}" >>"$root/command"
}

make_boot_cd() {
  local options='console=ttyS0,115200 loglevel=2 panic=-1 reboot=t nmi_watchdog=0 mitigations=off cryptomgr.notests'
  mkdir -p cd/isolinux
  (cd "$root" && find . | cpio --quiet -o -H newc -R 0:0) >cd/initrd
  cp "$kernel/vmlinuz" cd/
  cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 cd/isolinux/
  echo "default /vmlinuz initrd=/initrd $options" >cd/isolinux/isolinux.cfg
  xorriso -report_about WARNING -as mkisofs -quiet -o boot.iso -b isolinux/isolinux.bin \
    -no-emul-boot -boot-load-size 4 -boot-info-table cd 2>xorriso.log || die "$(<xorriso.log)"
}

configure_bochs() {
  local msr
  cat >bochsrc <<CONFIG
cpu: model=corei7_skylake_x, count=1, ips=400000000, ignore_bad_msrs=1, reset_on_triple_fault=0, msrs=msrs.def
memory: guest=2048, host=2048
romimage: file=$bochs/usr/share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file=$bochs/usr/share/vgabios/vgabios.bin
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
clock: sync=none, time0=utc
com1: enabled=1, mode=file, dev=output
com2: enabled=1, mode=file, dev=status
display_library: term
speaker: enabled=0
sound: driver=dummy
log: log
info: action=ignore
error: action=ignore
panic: action=fatal
CONFIG
  # Servers have a PMU, which changes the MSRs that KVM lists. Linux finds one if these registers
  # keep what is written to them.
  for msr in 0xc{1..8} 0x30{9,a,b} 0x38{d,e,f} 0x390; do echo "$msr 0 0 0 0 0 0 0"; done >msrs.def
  echo continue >debugger-commands
}

make_root "$@"
cd "$run"
make_boot_cd
configure_bochs
touch output status

# Bochs's display needs a terminal, which `script` provides.
libraries=$bochs/usr/lib/x86_64-linux-gnu
launch=("$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$bochs/usr/bin/bochs-bin")
TERM=vt100 LTDL_LIBRARY_PATH=$libraries/bochs/plugins timeout "${HUSK_NESTED_TIMEOUT_S:-1800}" \
  script -qec "exec ${launch[*]@Q} -q -f bochsrc -rc debugger-commands" screen </dev/null >/dev/null &
emulator=$!
tail -c +1 -f --pid="$emulator" output
emulator=

status=$(tr -dc 0-9 <status)
if [[ -z $status ]]; then
  say "The Intel host ended before its command did"
  tail -n 15 log screen >&2
fi
exit "${status:-125}"
