#!/usr/bin/env bash
# Runs the tests that take longer than CI can spare, on the programs that ship.
#
# Usage: tools/dev long [NAME...]    with the names below (default: all)
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

names=(model soak sizes guide released upgrade)
released_commit=6f06acb
work=$target/long

(($#)) || set -- "${names[@]}"
for name; do
  [[ " ${names[*]} " == *" $name "* ]] || die "no such test: $name (there are: ${names[*]})"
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

# Builds the programs and the image of the released commit, with that commit's own script.
package_released() {
  if [[ ! -f $work/source/Cargo.toml ]]; then
    git cat-file -e "$released_commit" 2>/dev/null ||
      die "this clone lacks the released commit $released_commit; run 'git fetch --unshallow'"
    mkdir -p "$work/source"
    git -C "$repo" archive "$released_commit" | tar -x -C "$work/source"
  fi
  CARGO_TARGET_DIR=$work HUSK_IMAGE=localhost/husk:released \
    timed "Packaging the released commit" "$work/source/tools/dev" package "$work/package"
  export HUSK_RELEASED_DIR=$work/${release#"$target"/}
}

run_model() {
  export HUSK_MODEL_STEPS=${HUSK_MODEL_STEPS:-10000} HUSK_MODEL_SEED=${HUSK_MODEL_SEED:-$RANDOM}
  on_any_kvm "$(suite native)" --nocapture model::
}

run_soak() {
  export HUSK_SOAK_MINUTES=${HUSK_SOAK_MINUTES:-30} HUSK_NESTED_CPUS=2
  HUSK_NESTED_TIMEOUT_S=$(((HUSK_SOAK_MINUTES + 20) * 60)) with_linux "$(suite long)" --nocapture soak::
}

run_sizes() {
  export HUSK_MILLION_FILES=$work/million-files
  # They are made here, since the nested host would take many times as long.
  if [[ ! -e $HUSK_MILLION_FILES/1000/1000 ]]; then
    for folder in "$HUSK_MILLION_FILES"/{1..1000}; do
      mkdir -p "$folder"
      (cd "$folder" && touch {1..1000})
    done
  fi
  HUSK_TEST_WAIT_S=900 on_any_kvm env TMPDIR=/var/tmp "$(suite long)" --nocapture --test-threads 1 sizes:: --skip linux
  with_linux "$(suite long)" --nocapture --test-threads 1 sizes::linux
}

run_guide() {
  "$scripts/fixtures.sh" cloud-image
  with_linux "$(suite long)" --nocapture guide::
}

run_released() {
  package_released
  on_any_kvm "$(suite long)" released:: --skip linux
  with_linux "$(suite long)" --test-threads 1 released::linux
}

run_upgrade() {
  package_released
  # A node loads every image that it finds in this folder.
  export HUSK_PACKAGE_DIR=$work/both
  "$scripts/package.sh" "$HUSK_PACKAGE_DIR"
  cp "$work"/package/husk-*.oci.tar "$HUSK_PACKAGE_DIR/husk-released.oci.tar"
  cp "$work/package/install.yaml" "$HUSK_PACKAGE_DIR/released.yaml"
  "$scripts/cluster.sh" --nodes 1 "$(suite long)" --nocapture upgrade::
}

"$scripts/setup.sh" build guests tests
if [[ ! -v HUSK_BIN_DIR ]]; then
  timed "Building the release programs" build_release husk{,-agent,-controller,-image,-jailer,-node,-vmm}
  export HUSK_BIN_DIR=$release
fi
cd "$repo/tests"
built=$(cargo build --workspace --test={native,long} --message-format=json-render-diagnostics)
for name; do (timed "Testing: $name" "run_$name"); done
