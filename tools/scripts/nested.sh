#!/usr/bin/env bash
# Runs one command as root on a throw-away Linux host that has a standard /dev/kvm.
#
# Usage: tools/dev nested COMMAND [ARG...]
#
# The host is Debian's cloud kernel on an emulated AMD-V processor, so the real kvm_amd, tun and
# vhost_net work and cgroups are pure v2. It sees this machine's files, but only writes under the
# current folder persist. It has no network, unless HUSK_NESTED_TAP names a tap.
# shellcheck disable=SC2317 # It takes the functions for `trap` and `unshare` to be unreachable.
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

(($#)) || die "usage: tools/dev nested COMMAND [ARG...]"
[[ $PWD != / ]] || die "the current folder is writable in the nested host, so it cannot be /"
"$scripts/setup.sh" guests
"$scripts/fixtures.sh" stock-kernel emulator
if ((EUID != 0)); then
  as_root "$scripts/nested.sh" "$@"
  exit
fi

here=$(pwd -P)
kernel=$(realpath "$fixtures/stock-kernel")
memory=${HUSK_NESTED_MEMORY_MIB:-4096}M
deadline=${HUSK_NESTED_TIMEOUT_S:-1800}
run=$(mktemp -d --tmpdir=/var/tmp husk-nested.XXXXXX)
children=()

clean_up() {
  kill "${children[@]}" 2>/dev/null || true
  wait
  rm -rf --one-file-system "$run"
}
trap clean_up EXIT

make_initramfs() {
  local root=$run/initramfs
  mkdir -p "$root"/{bin,machine,layer,new}
  cp /bin/busybox "$root/bin/"
  cp "$scripts/nested-host/init" "$root/"
  xz -dc "$kernel/modules/kernel/fs/overlayfs/overlay.ko.xz" >"$root/overlay.ko"
  echo "$run" >"$root/run-folder"
  (cd "$root" && find . | cpio --quiet -o -H newc) >"$run/initramfs.cpio"
}

write_command() {
  local kept
  mapfile -d '' kept < <(kept_environment)
  printf 'cd %q && exec env HUSK_NESTED=1' "$here" >"$run/command"
  printf ' %q' "${kept[@]}" "$@" >>"$run/command"
  printf '%s\n' "$here" "$run" >"$run/writable"
  cp "$scripts/nested-host/start" "$run/"
  ln -s "$kernel" "$run/kernel"
}

# Serves the root file system and the project's folders, which may be on others, read-only.
# It runs in a mount namespace of its own.
serve_files() {
  local run=$1 here=$2 view=$1/view folder flat
  mkdir "$view"
  mount --bind -o ro / "$view"
  for folder in "${@:3}"; do
    [[ -d $folder ]] || continue
    mkdir -p "$view$folder" 2>/dev/null || true
    mount --bind -o ro "$folder" "$view$folder"
  done
  for folder in "$here" "$run"; do mount --bind "$folder" "$view$folder"; done
  # It needs a descriptor for each file that the host has seen. It asks for a million, and where it
  # may not have those, it keeps the 1024 that sudo left it.
  ulimit -n hard
  if [[ -x /usr/libexec/virtiofsd ]]; then
    # An overlay cannot cross a submount. Older versions announce none, and lack the flag.
    flat=$(/usr/libexec/virtiofsd --help | grep -om1 -e --no-announce-submounts || true)
    exec /usr/libexec/virtiofsd --socket-path "$run/files.sock" --shared-dir "$view" \
      --cache always --sandbox chroot ${flat:+"$flat"}
  fi
  exec /usr/lib/qemu/virtiofsd --socket-path="$run/files.sock" -o "source=$view,cache=always,sandbox=chroot"
}

start_file_server() {
  local folder mount_points
  mapfile -t mount_points < <(
    for folder in /usr /var /var/tmp "$here" "$repo" "$target" "$HUSK_CACHE" "${HUSK_BIN_DIR:-/}"; do
      [[ ! -d $folder ]] || stat -c %m "$(realpath "$folder")"
    done | grep -vx / | sort -u
  )
  unshare --mount bash -ec "$(declare -f serve_files); serve_files \"\$@\"" bash \
    "$run" "$here" "${mount_points[@]}" 2>"$run/files.log" &
  children+=($!)
  until [[ -S $run/files.sock ]]; do
    kill -0 $! 2>/dev/null || die "virtiofsd did not start: $(<"$run/files.log")"
    sleep 0.05
  done
}

# If the emulator overlooks the timer's interrupt, the host freezes until it gets another one. The
# known cause of that is mended; against any other, a second serial port gets a byte twice a second.
start_heartbeat() {
  mkfifo "$run"/heartbeat.{in,out}
  (while printf . && sleep 0.5; do :; done) 1<>"$run/heartbeat.in" 2>/dev/null &
  children+=($!)
}

# Runs a command with a tmpfs of its own for the host's memory. Huge pages make the emulator quicker,
# and virtiofsd must be able to map them; a memfd would get them only if the machine is set up for it.
# shellcheck disable=SC2016 # The inner shell expands these.
with_huge_pages=(
  unshare --mount bash -ec 'mount -t tmpfs -o "huge=always,size=$1" ram "$2"; exec "${@:3}"'
  bash "$memory" "$run/ram"
)

# The emulator translates code again for each address that it is loaded at, hence norandmaps.
# Its `rep movsb` and AVX are several times slower than the code that programs use without them.
emulator=(
  "${with_huge_pages[@]}" env GLIBC_TUNABLES=glibc.malloc.hugetlb=1
  timeout --foreground "$deadline" "$fixtures/emulator/qemu-system-x86_64"
  -L /usr/share/qemu -L /usr/share/seabios -nodefaults -display none -no-reboot
  -machine 'q35,memory-backend=ram,sata=off,smm=off' -accel tcg
  -cpu 'max,la57=off,erms=off,fsrm=off,avx=off,avx2=off' -smp "${HUSK_NESTED_CPUS:-1}"
  -m "$memory" -object "memory-backend-file,id=ram,mem-path=$run/ram,size=$memory,align=2M,share=on"
  -chardev "socket,id=files,path=$run/files.sock" -device 'vhost-user-fs-pci,chardev=files,tag=machine'
  -device virtio-serial-pci -device 'virtconsole,chardev=console' -device virtio-rng-pci
  -serial "file:$run/kernel.log" -serial "pipe:$run/heartbeat"
  -kernel "$kernel/vmlinux" -initrd "$run/initramfs.cpio"
  -append 'console=ttyS0 quiet panic=-1 mitigations=off norandmaps cryptomgr.notests'
)
if [[ -v HUSK_NESTED_TAP ]]; then
  emulator+=(-netdev "tap,id=net,ifname=$HUSK_NESTED_TAP,script=no,downscript=no"
    -device 'virtio-net-pci,netdev=net,romfile=')
fi

mkdir "$run/ram"
make_initramfs
write_command "$@"
start_file_server
start_heartbeat
if [[ -t 0 && -t 1 ]]; then
  touch "$run/interactive"
  "${emulator[@]}" -chardev stdio,id=console,signal=off || true
else
  # Through a file, because the emulator drops console output that a pipe is slow to take.
  touch "$run/output"
  "${emulator[@]}" -chardev "file,id=console,path=$run/output,append=on" </dev/null &
  children+=($!)
  tail -c +1 -f -s 0.1 --pid=$! "$run/output" &
  children+=($!)
  wait $!
fi

if [[ ! -s $run/status ]]; then
  echo "tools/dev: the nested host crashed or ran past HUSK_NESTED_TIMEOUT_S ($deadline). Its kernel log ends:" >&2
  grep -v '\]  ? ' "$run/kernel.log" | tail -n 50 >&2
  exit 125
fi
exit "$(<"$run/status")"
