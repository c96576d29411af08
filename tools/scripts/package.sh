#!/usr/bin/env bash
# Builds the tarball of static programs, the OCI image, and the install manifest that names it.
#
# Usage: tools/dev package [FOLDER]    (default: target/package)
#
# HUSK_IMAGE names the image; the default is localhost/husk:VERSION.
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=tools/scripts/debian.sh
source "$scripts/debian.sh"

[[ $# -le 1 && ${1:-} != -* ]] || die "usage: tools/dev package [FOLDER]"
out=$(realpath -m "${1:-$target/package}")
programs=(husk husk-agent husk-jailer husk-node husk-vmm)
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$repo/Cargo.toml")
image=${HUSK_IMAGE:-localhost/husk:$version}
[[ $image =~ ^[[:alnum:]._:/-]+:[[:alnum:]._-]+$ ]] || die "HUSK_IMAGE must be NAME:TAG, not '$image'"

"$scripts/setup.sh" build package
timed "Building the release programs" build_release "${programs[@]}"

umask 022
mkdir -p "$out"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
sed "s|image: localhost/husk:.*|image: $image|" "$repo/resources/kubernetes/install.yaml" >"$out/install.yaml"

name=husk-$version-x86_64
install -D -t "$name/bin" "${programs[@]/#/$release/}"
cp -R "$repo"/{LICENSE,README.md,docs} "$name/"
tar -c --sort=name --owner=0 --group=0 --numeric-owner "$name" | gzip -n >"$out/$name.tar.gz"

debian_unpack seabios seabios
install -D -t image/usr/bin "$name"/bin/*
install -D -m 644 -t image/usr/share/seabios seabios/usr/share/seabios/bios{,-256k}.bin
install -D -m 644 -t image/usr/share/doc/seabios seabios/usr/share/doc/seabios/copyright
install -D -m 644 -t image/usr/share/doc/husk "$repo/LICENSE"
mkdir -p image/run/husk
install -d -m 1777 image/tmp image/var/tmp
"$scripts/oci-image.sh" image "$image" "$out/$name.oci.tar" \
  '{"Entrypoint": ["/usr/bin/husk"], "Env": ["PATH=/usr/bin"]}'

printf '%s\n' "$out"/{"$name.tar.gz","$name.oci.tar",install.yaml}
