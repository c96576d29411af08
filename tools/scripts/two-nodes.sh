#!/usr/bin/env bash
# Tests the package and the controller on a cluster of two nested hosts. It keeps two cores busy for
# longer than CI can spare, so `tools/dev test --all` does not run it.
#
# Usage: tools/dev two-nodes
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

(($# == 0)) || die "usage: tools/dev two-nodes"
export HUSK_PACKAGE_DIR=$target/package
timed "Packaging" "$scripts/package.sh" "$HUSK_PACKAGE_DIR"
"$scripts/setup.sh" tests
"$scripts/fixtures.sh" ansible
cd "$repo/tests"
binary=$(cargo build --workspace --test two_nodes --message-format=json-render-diagnostics |
  jq -r 'select(.profile.test) | .executable')
timed "Testing" "$scripts/cluster.sh" --nodes 2 "$binary" --nocapture
