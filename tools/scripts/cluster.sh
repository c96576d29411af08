#!/usr/bin/env bash
# Runs a command in the nested host, beside a one-node Kubernetes cluster.
#
# Usage: tools/dev cluster COMMAND [ARG...]
#
# The command finds kubectl and `cluster-node` in its PATH, and KUBECONFIG set. The node has
# the image localhost/busybox:test, and Husk's from $HUSK_PACKAGE_DIR if that has been built.
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

(($#)) || die "usage: tools/dev cluster COMMAND [ARG...]"
# A kubelet rewrites its host's sysctls and cgroups, so it never runs on the machine itself.
if [[ ! -v HUSK_NESTED ]]; then
  "$scripts/setup.sh" guests tests package
  "$scripts/fixtures.sh" kubernetes test-images
  exec "$scripts/nested.sh" "$scripts/cluster.sh" "$@"
fi

export PATH=$scripts/cluster:$fixtures/kubernetes:$PATH KUBECONFIG=/run/cluster/kubeconfig
images=("$fixtures/test-images/busybox.tar")
for image in "${HUSK_PACKAGE_DIR:-$target/package}"/husk-*.oci.tar; do
  [[ ! -f $image ]] || images+=("$image")
done
timed "Starting the cluster" cluster-node up "${images[@]}"
exec "$@"
