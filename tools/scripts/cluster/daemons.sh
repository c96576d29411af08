# shellcheck shell=bash disable=SC2034
# What the control plane and the node share. Each keeps its logs and process ids in $state.
set -euo pipefail

shared=${HUSK_CLUSTER_DIR:?this runs only under tools/dev cluster}
server_address=10.200.0.1
token=cluster-admin

# These two take the number of a node, from 0.
node_address() { echo "10.200.0.$(($1 + 2))"; }
pod_subnet() { echo "10.244.$1.0/24"; }

start() {
  setsid "$@" </dev/null >>"${state:?}/$1.log" 2>&1 &
  echo $! >"$state/$1.pid"
}

logs() { tail -n 25 "$state"/*.log; }

# await WHAT COMMAND...: polls, giving up when time runs out or one of the programs has died.
await() {
  local deadline=$((SECONDS + 600)) file
  until "${@:2}" >/dev/null 2>&1; do
    for file in "$state"/*.pid; do
      if ((SECONDS > deadline)) || [[ ! -d /proc/$(<"$file") ]]; then
        logs >&2
        echo "tools/dev: gave up waiting for $1" >&2
        exit 1
      fi
    done
    sleep 2
  done
  echo "==> $1 is up after $SECONDS s" >&2
}

api() {
  curl -fsS --noproxy '*' --cacert "$shared/ca.crt" -H "Authorization: Bearer $token" \
    "https://$server_address:6443$1"
}
