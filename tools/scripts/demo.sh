#!/usr/bin/env bash
# Gets everything ready for the demo, and runs it where Linux can boot.
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

(($# == 0)) || die "usage: tools/dev demo"
"$scripts/setup.sh" build guests
"$scripts/fixtures.sh" busybox
cd "$repo"
[[ -v HUSK_BIN_DIR ]] || timed "Building the VMM and the jailer" cargo build -p husk-vmm -p husk-jailer
export HUSK_BIN_DIR=${HUSK_BIN_DIR:-$target/debug}

if have_hardware_kvm; then
  as_root "$scripts/demo-vm.sh"
else
  say "This machine has no hardware KVM, so the demo runs in the nested host. That takes about a minute"
  "$scripts/nested.sh" "$scripts/demo-vm.sh" </dev/null
fi
