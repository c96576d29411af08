#!/usr/bin/env bash
# Builds the static release programs and runs the benchmark with the given arguments.
#
# Usage: tools/dev bench [--intel] [ARG...]
#
# With --intel, it takes the measures with Linux guests, in the Intel host.
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

"$scripts/setup.sh" build guests tests
if [[ ${1:-} == --controller ]]; then
  timed "Building the release programs" build_release husk-controller husk-bench
  HUSK_BIN_DIR=$release HUSK_TEST_WAIT_S=600 exec "$scripts/cluster.sh" --nodes 0 "$release/husk-bench" "$@"
fi
"$scripts/fixtures.sh" small-kernel stock-kernel bench-root helpers
timed "Building the release programs" build_release husk-{vmm,jailer,agent,image,bench} husk
export HUSK_BIN_DIR=$release
if [[ ${1:-} != --intel ]]; then
  as_root "$release/husk-bench" "$@"
  exit
fi

shift
files=("$release"/husk{,-vmm,-jailer,-agent,-image} "$fixtures"/{small-kernel,bench-root,helpers})
files+=(/usr/share/qemu/{bios-microvm.bin,qboot.rom,pvh.bin,kvmvapic.bin,linuxboot_dma.bin})
for program in qemu-system-x86_64 runc ip unshare; do files+=("$(command -v "$program")"); done
# The peers' programs.
for argument; do [[ ! -f $argument || ! -x $argument ]] || files+=("$argument"); done
copies=()
for file in "${files[@]}"; do [[ ! -e $file ]] || copies+=(--copy "$file"); done
version=$(ls "$fixtures/stock-kernel/lib/modules")
"$scripts/intel.sh" "${copies[@]}" "$release/husk-bench" --linux --stock-kernel "/boot/vmlinuz-$version" "$@"
