#!/usr/bin/env bash
# Runs the tests that take longer than CI can spare.
#
# Usage: tools/dev long [NAME...]    with the names model, sizes and released (default: all)
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

released_commit=6f06acb

(($#)) || set -- model sizes released
for name; do
  [[ $name =~ ^(model|sizes|released)$ ]] || die "usage: tools/dev long [model|sizes|released]..."
done

# Prints the path of a suite's program.
suite() {
  jq -r --arg name "$1" 'select(.profile.test and .target.name == $name) | .executable' <<<"$built"
}

on_any_kvm() { if [[ -c /dev/kvm ]]; then as_root "$@"; else "$scripts/nested.sh" "$@"; fi; }

with_linux() {
  "$scripts/fixtures.sh" busybox helpers small-kernel
  if have_hardware_kvm; then as_root "$@"; else "$scripts/nested.sh" "$@"; fi
}

run_model() {
  export HUSK_MODEL_STEPS=${HUSK_MODEL_STEPS:-10000} HUSK_MODEL_SEED=${HUSK_MODEL_SEED:-$RANDOM}
  on_any_kvm "$(suite native)" --nocapture model::
}

run_sizes() {
  with_linux "$(suite long)" --nocapture sizes::linux
}

run_released() {
  local source=$target/released/source
  if [[ ! -f $source/Cargo.toml ]]; then
    git cat-file -e "$released_commit" 2>/dev/null ||
      die "this clone lacks the released commit $released_commit; run 'git fetch --unshallow'"
    mkdir -p "$source"
    git -C "$repo" archive "$released_commit" | tar -x -C "$source"
  fi
  (cd "$source" && timed "Building the released programs" cargo build --locked --target-dir .. \
    --package=husk{,-vmm,-jailer,-agent})
  export HUSK_RELEASED_DIR=$target/released/debug
  on_any_kvm "$(suite long)" released:: --skip linux
  with_linux "$(suite long)" --test-threads 1 released::linux
}

"$scripts/setup.sh" build guests tests
cd "$repo/tests"
built=$(cargo build --workspace --bin=husk{,-vmm,-jailer,-agent,-image} --test={native,long} \
  --message-format=json-render-diagnostics)
for name; do (timed "Testing: $name" "run_$name"); done
