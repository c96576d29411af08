#!/usr/bin/env bash
# Runs a command in the nested host, which is the one node of a Kubernetes cluster.
#
# Usage: tools/dev cluster COMMAND [ARG...]
#        tools/dev cluster --nodes N COMMAND [ARG...]
#
# The command finds kubectl and `cluster-node` in its PATH, and KUBECONFIG set. The node has
# the image localhost/busybox:test, and Husk's from $HUSK_PACKAGE_DIR if that has been built.
#
# With --nodes, the command runs at full speed beside the control plane, and the cluster has N nested
# hosts, which may be none. They have all the images that tests use.
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

if [[ ${1:-} == --nodes ]]; then
  [[ ${2:-} == [0-9] && $# -gt 2 ]] || die "usage: tools/dev cluster --nodes N COMMAND [ARG...], with N from 0 to 9"
  nodes=$2 command=("$scripts/cluster/with-nodes" "${@:2}")
  wanted=(stock-kernel test-images guest-image emulator)
else
  (($#)) || die "usage: tools/dev cluster [--nodes N] COMMAND [ARG...]"
  nodes=1 command=(env HUSK_NESTED_TAP=node0 "$scripts/nested.sh" cluster-node run "$@")
  wanted=(stock-kernel test-images)
fi
((nodes > 0)) || wanted=()
"$scripts/setup.sh" guests tests
"$scripts/fixtures.sh" kubernetes "${wanted[@]}"

export PATH=$scripts/cluster:$fixtures/kubernetes:$PATH HUSK_PACKAGE_DIR=${HUSK_PACKAGE_DIR:-$target/package}
# A guest here shares its emulated processor with the kubelet, and the cluster's test boots it twice.
export HUSK_TEST_TIMEOUT_S=${HUSK_TEST_TIMEOUT_S:-2400} HUSK_NESTED_TIMEOUT_S=${HUSK_NESTED_TIMEOUT_S:-2700}
HUSK_CLUSTER_DIR=$(mktemp -d --tmpdir=/var/tmp husk-cluster.XXXXXX)
export HUSK_CLUSTER_DIR
trap 'as_root rm -rf "$HUSK_CLUSTER_DIR"' EXIT
# The namespaces keep the cluster's traffic in, and end its programs when the command ends.
as_root unshare --net --pid --mount-proc --fork --kill-child "$scripts/cluster/control-plane" "$nodes" "${command[@]}"
