#!/usr/bin/env bash
# Jails a VMM in a stand-in pod, configures it over the API, and has the guest use each device.
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

user=65534
patience=180
work=$(mktemp -d --tmpdir=/var/tmp husk-demo.XXXXXX)
jail=$work/husk-vmm/demo/root

clean_up() {
  # The VMM dies with the pod.
  # shellcheck disable=SC2046
  { kill -KILL $(jobs -p) && wait; } 2>/dev/null || true
  rm -rf --one-file-system "$work"
}
trap clean_up EXIT

await() {
  local deadline=$((SECONDS + patience))
  until "$@"; do
    ((SECONDS < deadline)) || die "gave up waiting for: $*"
    [[ ! -v jailer || -d /proc/$jailer ]] || die "the VMM has ended"
    sleep 0.1
  done
}

# check WHAT FOUND EXPECTED
check() {
  [[ $2 == "$3" ]] || die "$1 is '$2', not '$3'"
  echo "    ok: $1: $2"
}

put() {
  echo "    PUT $1 $2"
  curl -sS --fail-with-body --unix-socket "$jail/api.sock" -X PUT "http://localhost$1" -d "$2"
}

# Shows the serial port's output, up to a line that ends in the given text.
read_serial() {
  local line
  while IFS= read -r -t "$patience" -u "$from_guest" line; do
    line=${line%$'\r'}
    [[ $line != *"$1" ]] || return 0
    echo "    | $line"
  done
  die "the guest never printed '$1'"
}

guest() {
  echo "    guest# $1"
  printf '%s\necho finished\n' "$1" >&"$to_guest"
  read_serial finished
}

in_pod() { nsenter --target "$pod" --net "$@"; }

say "A stand-in pod: a process in namespaces of its own, with a tap"
unshare --net --ipc --uts --pid --cgroup --fork --kill-child sleep infinity &
pod_parent=$!
await pgrep -P "$pod_parent" -x sleep >"$work/pod"
pod=$(<"$work/pod")
in_pod ip tuntap add tap0 mode tap user "$user"
in_pod ip address add 10.0.0.1/24 dev tap0
in_pod ip link set tap0 up

say "The jailer starts the VMM in the pod"
mkfifo "$work"/{input,output}
"$HUSK_BIN_DIR/husk-jailer" --id demo --exec-file "$HUSK_BIN_DIR/husk-vmm" --uid "$user" --gid "$user" \
  --chroot-base-dir "$work" --pod-pid "$pod" -- --api-sock /api.sock --enable-pci --level warn \
  <"$work/input" >"$work/output" &
jailer=$!
exec {to_guest}>"$work/input" {from_guest}<"$work/output"
await test -S "$jail/api.sock"
await test -s "$jail/husk-vmm.pid"
vmm=$(<"$jail/husk-vmm.pid")
check "the VMM's network namespace is the pod's" "$(readlink "/proc/$vmm/ns/net")" "$(readlink "/proc/$pod/ns/net")"
check "its capabilities" "$(awk '/^CapPrm/ { print $2 }' "/proc/$vmm/status")" 0000000000000000

say "The API configures a VM with Debian's stock kernel"
cp "$fixtures"/{stock-kernel/vmlinux,busybox/initramfs.cpio,busybox/root.ext4} "$jail/"
chown "$user" "$jail/root.ext4"
put /machine-config '{"vcpu_count": 1, "mem_size_mib": 256}'
put /boot-source '{"kernel_image_path": "vmlinux", "initrd_path": "initramfs.cpio", "boot_args": "console=ttyS0 quiet panic=-1"}'
put /drives/root '{"drive_id": "root", "path_on_host": "root.ext4", "is_root_device": true, "is_read_only": false}'
put /network-interfaces/eth0 '{"iface_id": "eth0", "host_dev_name": "tap0"}'
put /console '{"ports": [{"console": true, "socket": "console.sock"}]}'
put /vsock '{"guest_cid": 3, "uds_path": "vsock.sock"}'
put /actions '{"action_type": "InstanceStart"}'

say "Linux boots"
read_serial 'guest: ready'
guest 'uname -sr'

say "Disk: the guest writes a file to its root file system"
guest 'echo "hello, disk" >/greeting; grep " / " /proc/mounts'

say "Network: the pod fetches that file from the guest"
guest 'ip address add 10.0.0.2/24 dev eth0; ip link set eth0 up; httpd -h /'
check "http://10.0.0.2/greeting" "$(in_pod curl -sS --noproxy '*' -m "$patience" http://10.0.0.2/greeting)" 'hello, disk'

say "Console: a shell on the virtio console, through a Unix socket"
echo 'cat /greeting' | socat -,ignoreeof "UNIX-CONNECT:$jail/console.sock" >"$work/console" &
await grep -qs hello "$work/console"
check "cat /greeting" "$(tail -n 1 "$work/console")" 'hello, disk'

say "vsock: the guest calls the host"
socat -u "UNIX-LISTEN:$jail/vsock.sock_52,mode=666" "CREATE:$work/vsock" &
await test -S "$jail/vsock.sock_52"
guest 'echo "hello, vsock" | socat -u - VSOCK-CONNECT:2:52'
await test -s "$work/vsock"
check "the host received" "$(<"$work/vsock")" 'hello, vsock'

say "The power button shuts the guest down"
put /actions '{"action_type": "PressPowerButton"}'
read_serial 'Power down'
status=0
wait "$jailer" || status=$?
check "the VMM's exit status" "$status" 0
check "the file in the disk image" "$(debugfs -R 'cat /greeting' "$jail/root.ext4" 2>/dev/null)" 'hello, disk'
say "The demo has passed"
