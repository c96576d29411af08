#!/usr/bin/env bash
# Builds the tarball of static programs with a guest kernel, passt and virtiofsd; the OCI image; and the
# install manifest that names it.
#
# Usage: tools/dev package [FOLDER]    (default: target/package)
#
# HUSK_IMAGE names the image; the default is localhost/husk:VERSION.
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=tools/scripts/debian.sh
source "$scripts/debian.sh"
# shellcheck source=tools/scripts/virtiofsd.sh
source "$scripts/virtiofsd.sh"

[[ $# -le 1 && ${1:-} != -* ]] || die "usage: tools/dev package [FOLDER]"
out=$(realpath -m "${1:-$target/package}")
programs=(husk husk-agent husk-controller husk-jailer husk-node husk-vmm)
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$repo/Cargo.toml")
image=${HUSK_IMAGE:-localhost/husk:$version}
[[ $image =~ ^[[:alnum:]._:/-]+:[[:alnum:]._-]+$ ]] || die "HUSK_IMAGE must be NAME:TAG, not '$image'"

"$scripts/setup.sh" build package
timed "Building the release programs" build_release "${programs[@]}" husk-image
"$scripts/fixtures.sh" helpers small-kernel

umask 022
mkdir -p "$out"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
for file in install.yaml controller.yaml; do
  sed "s|: localhost/husk:.*|: $image|" "$repo/resources/kubernetes/$file" >"$out/$file"
done
cp "$repo/resources/kubernetes/datavolumes.yaml" "$out/"

name=husk-$version-x86_64
install -D -t "$name/bin" "${programs[@]/#/$release/}" "$release/husk-image"
install -D -m 644 -t "$name/share/husk" "$fixtures"/small-kernel/vmlinux
install -D -m 644 -t "$name/share/doc/husk/kernel" "$fixtures"/small-kernel/{config,copyright,GPL-2.0,source}
mkdir "$name/libexec"
cp -R "$fixtures/helpers/" "$name/libexec/husk"
cp -R "$repo"/{LICENSE,README.md,docs} "$name/share/doc/husk/"
tar -c --sort=name --owner=0 --group=0 --numeric-owner "$name" | gzip -n >"$out/$name.tar.gz"

debian_unpack seabios seabios
install -D -t image/usr/bin "${programs[@]/#/$release/}"
install -D -m 644 -t image/usr/share/seabios seabios/usr/share/seabios/{bios,bios-256k,vgabios-bochs-display}.bin
install -D -m 644 -t image/usr/share/doc/seabios seabios/usr/share/doc/seabios/copyright
# Debian 13's OVMF is years newer than Debian 12's.
(debian_use trixie && debian_unpack ovmf ovmf)
(cd ovmf && cp -P --parents usr/share/OVMF/OVMF_{CODE_4M{,.secboot,.ms},VARS_4M{,.ms}}.fd \
  usr/share/qemu/firmware/*x86_64{,-secure-enrolled}.json usr/share/doc/ovmf/copyright ../image/)
install -D -m 644 -t image/usr/share/doc/husk "$repo/LICENSE"
install_virtiofsd "$work/image"
mkdir -p image/run/husk
install -d -m 1777 image/tmp image/var/tmp
"$scripts/oci-image.sh" image "$image" "$out/$name.oci.tar" \
  '{"Entrypoint": ["/usr/bin/husk"], "Env": ["PATH=/usr/bin"]}'

printf '%s\n' "$out"/{"$name.tar.gz","$name.oci.tar",install.yaml,controller.yaml,datavolumes.yaml}
