#!/usr/bin/env bash
# Runs a command in the nested host, which is the one node of a Kubernetes cluster.
#
# Usage: tools/dev cluster COMMAND [ARG...]
#
# The command finds kubectl and `cluster-node` in its PATH, and KUBECONFIG set. The node has
# the image localhost/busybox:test, and Husk's from $HUSK_PACKAGE_DIR if that has been built.
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

(($#)) || die "usage: tools/dev cluster COMMAND [ARG...]"
"$scripts/setup.sh" guests tests
"$scripts/fixtures.sh" stock-kernel kubernetes test-images

export PATH=$scripts/cluster:$fixtures/kubernetes:$PATH HUSK_PACKAGE_DIR=${HUSK_PACKAGE_DIR:-$target/package}
HUSK_CLUSTER_DIR=$(mktemp -d --tmpdir=/var/tmp husk-cluster.XXXXXX)
export HUSK_CLUSTER_DIR
trap 'as_root rm -rf "$HUSK_CLUSTER_DIR"' EXIT
# The namespaces keep the cluster's traffic in, and end its programs when the command ends.
as_root unshare --net --pid --mount-proc --fork --kill-child "$scripts/cluster/control-plane" \
  "$scripts/nested.sh" cluster-node run "$@"
