#!/usr/bin/env bash
# Installs what is missing on a Debian or Ubuntu machine.
#
# Usage: tools/dev setup [GROUP...]    with the groups build, guests, tests, package (default: all)
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

declare -A packages=(
  [build]='build-essential ca-certificates curl git jq'
  [guests]='build-essential busybox-static cpio debian-archive-keyring e2fsprogs fakeroot iproute2 kmod
    libglib2.0-dev mount ninja-build procps python3-venv qemu-system-x86 qemu-utils socat xz-utils zstd'
  [tests]='apparmor bc bison conntrack containernetworking-plugins dosfstools ethtool exfatprogs fdisk flex
    iptables iputils-ping isc-dhcp-client isolinux libelf-dev libssl-dev mmdebstrap mtools nftables
    openssh-client openssl ovmf parted seabios shellcheck skopeo strace syslinux-common xorriso'
  [package]='bc bison debian-archive-keyring flex jq libelf-dev libssl-dev xz-utils'
)

apt_get() { as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 "$@"; }

install_packages() {
  local present package missing=()
  present=$(dpkg-query -W -f ' ${Package}=${db:Status-Status} ' "$@" 2>/dev/null || true)
  for package; do [[ $present == *" $package=installed "* ]] || missing+=("$package"); done
  ((${#missing[@]})) || return 0
  have apt-get || die "this is not Debian or Ubuntu; install the equivalents of: ${missing[*]}"
  say "Installing ${missing[*]}"
  # An unrelated source that cannot be reached is no reason to stop.
  apt_get update || true
  apt_get install -y --no-install-recommends "${missing[@]}" >/dev/null
}

install_rust() {
  local wanted found
  wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$repo/Cargo.toml")
  if ! have cargo; then
    say "Installing Rust with rustup"
    curl --proto '=https' -fsS https://sh.rustup.rs | sh -s -- -y --no-modify-path
  fi
  found=$(cd "$repo" && cargo --version | cut -d' ' -f2)
  printf '%s\n' "$wanted" "$found" | sort -CV ||
    die "Husk needs Rust $wanted or later and cargo is $found; run 'rustup update stable'"
  # rustup's minimal profile, which Rust's container images use, has neither.
  if have rustup && ! (cd "$repo" && cargo clippy --version && cargo fmt --version) &>/dev/null; then
    (cd "$repo" && rustup component add clippy rustfmt)
  fi
}

groups=("$@")
(($#)) || groups=(build guests tests package)
wanted=()
for group in "${groups[@]}"; do
  [[ -v packages[$group] ]] || die "no such group: $group (there are: ${!packages[*]})"
  read -rd '' -a listed <<<"${packages[$group]}" || true
  wanted+=("${listed[@]}")
done
if [[ " ${groups[*]} " == *' tests '* ]]; then
  # Docker brings these two in a package of its own, which the distribution's would remove.
  have runc || wanted+=(runc)
  have containerd || wanted+=(containerd)
fi
install_packages "${wanted[@]}"
# apt makes room for QEMU by removing a qemu-utils of another version; this brings the right one.
install_packages "${wanted[@]}"
# QEMU 7 has its own virtiofsd; after that it is a separate package.
if [[ " ${groups[*]} " == *' guests '* && ! -x /usr/lib/qemu/virtiofsd ]]; then install_packages virtiofsd; fi
if [[ " ${groups[*]} " == *' build '* ]]; then install_rust; fi
