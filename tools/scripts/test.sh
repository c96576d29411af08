#!/usr/bin/env bash
# Builds everything and runs the tests whose names contain FILTER.
#
# Usage: tools/dev test [--all] [FILTER]
# shellcheck source=tools/scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

all=false filter=
for argument; do
  case $argument in
    --all) all=true ;;
    -*) die "usage: tools/dev test [--all] [FILTER]" ;;
    *) filter=$argument ;;
  esac
done

work=$target/dev-test
declare -A background=()

# start NAME COMMAND...: runs a stage beside the others, in a process group of its own.
start() {
  set -m
  timed "$1" "${@:2}" </dev/null &
  set +m
  background[$1]=$!
}

finish() {
  wait "${background[$1]}" || die "failed: $1"
  unset "background[$1]"
}

stop_background() {
  local pid
  for pid in "${background[@]}"; do kill -- "-$pid" 2>/dev/null || true; done
}
trap stop_background EXIT

build_tests() {
  cargo build --workspace --all-targets --message-format=json-render-diagnostics |
    jq -r 'select(.profile.test and .executable) | [.target.name, .executable, .manifest_path] | @tsv' >"$work/binaries"
}

binary_of() {
  awk -F'\t' -v suite="$1" '$1 == suite && $3 ~ /\/tests\/Cargo.toml$/ { print $2; found = 1 } END { exit !found }' \
    "$work/binaries" || die "the suite $1 was not built"
}

# Prints the names of a binary's tests that the filter selects.
tests_in() {
  local listed
  listed=$("$1" --list --format=terse "$filter") || die "$1 cannot list its tests"
  sed -n 's/: test$//p' <<<"$listed"
}

# Prints "BINARY<tab>TEST" for each of a suite's tests that the filter selects.
list_tests() {
  local binary
  binary=$(binary_of "$1")
  tests_in "$binary" | awk -v binary="$binary" '{ print binary "\t" $0 }'
}

# run_and_note NAME COMMAND...: runs a test program, and notes each test's outcome in $work/results.
run_and_note() {
  local log=$work/logs/$1 results=$work/results/$1
  "${@:2}" </dev/null 2>&1 | tee "$log" ||
    grep -q '^test .* FAILED$' "$log" || echo "FAILED $1" >>"$results"
  sed -nE 's/^test (.*) \.\.\. (ok|FAILED)$/\2 \1/p' "$log" >>"$results"
}

# The tests with Linux guests wait a lot, and the lints take only the time that they leave.
run_lints() {
  chrt --idle 0 "$scripts/lint.sh" &>"$work/logs/lints" && return
  cat "$work/logs/lints"
  echo "FAILED lints" >"$work/results/lints"
}

# Runs the unit tests and the `native` suite.
run_quick_tests() {
  local name binary manifest runner selected
  binary_of native >/dev/null
  while IFS=$'\t' read -r name binary manifest; do
    runner=()
    case $name in
      linux | slow | two_nodes | long) continue ;;
      native) if [[ -c /dev/kvm ]]; then runner=(as_root); else runner=("$scripts/nested.sh"); fi ;;
    esac
    selected=$(tests_in "$binary")
    [[ -n $selected ]] || continue
    say "Testing $name"
    (cd "${manifest%/*}" && run_and_note "${binary##*/}" "${runner[@]}" "$binary" "$filter")
  done <"$work/binaries"
}

# The Intel host takes half a minute to start, so its tests share one.
run_intel_tests() {
  local file copies=() names
  for file in "$HUSK_BIN_DIR"/husk{,-vmm,-jailer,-agent} "$repo/tests/fixtures"; do
    copies+=(--copy "$file")
  done
  mapfile -t names < <(cut -f2 "$work/queues/slow-intel")
  run_and_note intel "$scripts/intel.sh" "${copies[@]}" "$(binary_of slow)" --color never --exact "${names[@]}"
}

# Each lane takes the next queue that no other has taken, and then helps with the `linux` tests.
# The controller's tests share one API server. Any other slow test gets a nested host to itself.
run_lane() {
  local queue
  for queue in "$work"/queues/slow-* "$work/queues/linux"; do
    [[ -s $queue ]] || continue
    [[ $queue == */linux ]] || mkdir "$work/claims/${queue##*/}" 2>/dev/null || continue
    if [[ $queue == */slow-controller ]]; then
      "$scripts/cluster.sh" --nodes 0 "$scripts/run-queue.sh" "$queue" "$work" || true
    elif [[ $queue == */slow-intel ]]; then
      (cd "$repo/tests" && run_intel_tests)
    elif have_hardware_kvm; then
      as_root "$scripts/run-queue.sh" "$queue" "$work"
    else
      # One lane may get most of the queue, and each test has a time limit of its own.
      HUSK_NESTED_TIMEOUT_S=${HUSK_NESTED_TIMEOUT_S:-3600} \
        "$scripts/nested.sh" "$scripts/run-queue.sh" "$queue" "$work" || true
    fi
  done
}

# A kubelet's chores take a fixed part of each second, so an emulated node that shares the machine
# has little left for its guest. Alone, and with a second processor, it stays far from its deadlines.
run_cluster_tests() {
  local queue
  for queue in "$work"/queues/slow-*; do
    grep -qs $'\tcluster' "$queue" || continue
    mkdir "$work/claims/${queue##*/}"
    HUSK_NESTED_CPUS=2 "$scripts/cluster.sh" "$scripts/run-queue.sh" "$queue" "$work" || true
  done
}

run_guest_tests() {
  local lane lanes=$(($(nproc) < 4 ? $(nproc) : 4)) pids=()
  (cd "$work" && run_cluster_tests) </dev/null
  have_hardware_kvm || say "This machine has no hardware KVM, so Linux guests run in $lanes nested hosts"
  for ((lane = 0; lane < lanes; lane++)); do
    (cd "$work" && run_lane) </dev/null &
    pids+=($!)
  done
  wait "${pids[@]}"
}

report() {
  local name passed failed
  # A test with no outcome took its host down, or ran out of time.
  cat "$work"/queues/* | cut -f2 | while read -r name; do
    grep -qsxFe "ok $name" -e "FAILED $name" "$work"/results/* || echo "FAILED $name (did not finish)"
  done >"$work/unfinished"
  cat "$work"/results/* "$work/unfinished" >"$work/outcomes"
  passed=$(grep -c '^ok' "$work/outcomes" || true)
  failed=$(grep -c '^FAILED' "$work/outcomes" || true)
  grep '^FAILED' "$work/outcomes" || true
  say "Finished in $SECONDS s; the logs are in $work/logs"
  echo "$passed passed, $failed failed"
  ((passed + failed > 0)) || die "no test's name contains '$filter'"
  ((failed == 0))
}

# A test of this script reads the functions above, and runs nothing.
[[ ${BASH_SOURCE[0]} == "$0" ]] || return 0

cd "$repo"
# Only the cluster's fixture needs it, which is made long after this.
! $all || [[ -d $fixtures/kubernetes ]] || have micromamba ||
  die "--all needs micromamba in the PATH, which Debian does not package; see docs/development.md"
timed "Setting up" "$scripts/setup.sh"
rm -rf "$work" 2>/dev/null || as_root rm -rf "$work"
mkdir -p "$work"/{queues,claims,results,logs}
touch "$work/results/quick"

wanted=(busybox guest-tools helpers installer qemu-agent registry uefi)
have_hardware_kvm && ! $all || wanted+=(emulator)
! $all || wanted+=(ansible bochs cloud-image kubernetes test-images)
start "Small kernel" "$scripts/fixtures.sh" small-kernel
start "Guest images" "$scripts/fixtures.sh" "${wanted[@]}"
timed "Building" build_tests
export HUSK_BIN_DIR=${HUSK_BIN_DIR:-$target/debug}

list_tests linux >"$work/queues/linux"
if $all; then
  list_tests slow | awk -F'\t|::' -v queue="$work/queues/slow-" '
    { print >(queue ($2 == "controller" || $2 == "intel" ? $2 : NR)) }'
fi
if grep -qs '' "$work"/queues/slow-*; then
  export HUSK_PACKAGE_DIR=$target/package
  timed "Packaging" "$scripts/package.sh" "$HUSK_PACKAGE_DIR"
fi
finish "Guest images"
finish "Small kernel"

timed "Unit and native tests" run_quick_tests
[[ -n $filter ]] || start "Lints" run_lints
if grep -qs '' "$work"/queues/*; then
  # The programs that ship are tested too, and they are much quicker on an emulated processor.
  [[ -z ${HUSK_PACKAGE_DIR:-} ]] || HUSK_BIN_DIR=$release
  start "Tests with Linux guests" run_guest_tests
  finish "Tests with Linux guests"
fi
[[ -n $filter ]] || finish "Lints"
report
