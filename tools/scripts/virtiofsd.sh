# shellcheck shell=bash disable=SC2154
# Debian 13's virtiofsd, for Husk's image and for the tests. Debian 12 has only QEMU's old one.

# shellcheck source=tools/scripts/guest-root.sh
source "$scripts/guest-root.sh"

# install_virtiofsd ROOT: adds /usr/bin/virtiofsd, its libraries and their licences.
install_virtiofsd() (
  local root=$1 from package packages=(virtiofsd libc6 libcap-ng0 libseccomp2 gcc-14-base)
  from=$(mktemp -d)
  trap 'rm -rf "$from"' EXIT
  debian_use trixie
  debian_unpack "$from" "${packages[@]}" libgcc-s1
  ln -s usr/lib "$from/lib"
  (cd "$from" && copy_programs "$from" "$root" usr/libexec/virtiofsd)
  for package in "${packages[@]}"; do
    install -D -m 644 -t "$root/usr/share/doc/$package" "$from/usr/share/doc/$package/copyright"
  done
)
