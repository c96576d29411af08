#!/usr/bin/env bash
# Builds the static release programs and runs the benchmark with the given arguments.
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

"$scripts/setup.sh" build guests tests
"$scripts/fixtures.sh" small-kernel busybox
timed "Building the release programs" build_release husk-vmm husk-jailer husk husk-agent husk-bench
HUSK_BIN_DIR=$release
export HUSK_BIN_DIR
as_root "$release/husk-bench" "$@"
