#!/usr/bin/env bash
# Packs a folder as an OCI image archive of one layer, with no container engine.
#
# Usage: oci-image.sh FOLDER NAME:TAG OUT.tar [CONFIG]
#
# CONFIG is the image's run-time settings as JSON, such as {"Entrypoint": ["/bin/sh"]}. The files
# belong to $OWNER (default 0), and are compressed unless $UNCOMPRESSED is set.
# The same files give the same archive.
set -euo pipefail
folder=$1 name=$2 out=$3 settings=${4:-'{}'}
layout=$(mktemp -d)
trap 'rm -rf "$layout"' EXIT
mkdir -p "$layout/blobs/sha256"
types=application/vnd.oci.image

archive() { tar -c --sort=name --mtime=@0 --numeric-owner --owner="$2" --group="$2" -C "$1" "${@:3}"; }

digest() { echo "sha256:$(sha256sum <"$1" | cut -d' ' -f1)"; }

# blob MEDIA-TYPE: stores standard input and prints its descriptor.
blob() {
  local digest
  cat >"$layout/blob"
  digest=$(digest "$layout/blob")
  jq -nc --arg mediaType "$1" --arg digest "$digest" --argjson size "$(stat -c %s "$layout/blob")" '$ARGS.named'
  mv "$layout/blob" "$layout/blobs/${digest/://}"
}

archive "$folder" "${OWNER:-0}" . >"$layout/layer.tar"
if [[ -v UNCOMPRESSED ]]; then
  layer=$(blob "$types.layer.v1.tar" <"$layout/layer.tar")
else
  layer=$(gzip -n <"$layout/layer.tar" | blob "$types.layer.v1.tar+gzip")
fi
config=$(jq -nc --argjson config "$settings" --arg layer "$(digest "$layout/layer.tar")" \
  '{architecture: "amd64", os: "linux", $config, rootfs: {type: "layers", diff_ids: [$layer]}}' |
  blob "$types.config.v1+json")
manifest=$(jq -nc --arg mediaType "$types.manifest.v1+json" --argjson config "$config" --argjson layer "$layer" \
  '{schemaVersion: 2, $mediaType, $config, layers: [$layer]}' | blob "$types.manifest.v1+json")
jq -nc --argjson manifest "$manifest" --arg name "$name" --arg tag "${name##*:}" \
  '{schemaVersion: 2, manifests: [$manifest + {annotations:
    {"io.containerd.image.name": $name, "org.opencontainers.image.ref.name": $tag}}]}' >"$layout/index.json"
echo '{"imageLayoutVersion":"1.0.0"}' >"$layout/oci-layout"
archive "$layout" 0 oci-layout index.json blobs >"$out"
