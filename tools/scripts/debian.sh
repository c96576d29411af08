# shellcheck shell=bash
# Fetches Debian's packages without installing them, whatever this machine runs.

debian_mirror=${HUSK_DEBIAN_MIRROR:-http://deb.debian.org}

# debian_use SUITE: chooses the release for the functions below. It is Debian 12 at first.
debian_use() {
  debian_suite=$1
  debian_state=$HUSK_CACHE/apt/$1
}
debian_use bookworm

debian_sources() {
  local key='[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]'
  echo "deb $key $debian_mirror/debian $debian_suite main"
  echo "deb $key $debian_mirror/debian-security $debian_suite-security main"
}

# debian_apt PROGRAM ARG...: runs apt-get or apt-cache on a private, empty package database.
debian_apt() {
  "$1" -o "Dir::State=$debian_state" -o "Dir::State::status=$debian_state/status" \
    -o "Dir::Cache=$debian_state" -o "Dir::Etc::SourceList=$debian_state/sources.list" \
    -o "Dir::Etc::SourceParts=$debian_state/none" -o "Dir::Etc::PreferencesParts=$debian_state/none" \
    -o Dir::Cache::pkgcache=pkgcache.bin -o Acquire::Languages=none -o Acquire::Retries=3 \
    -o APT::Install-Recommends=false -o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=true "${@:2}"
}

# The mirror drops superseded packages, so an old index names files that are gone.
debian_update() (
  mkdir -p "$debian_state"/{lists/partial,archives/partial,none}
  exec 9>"$debian_state/lock"
  flock 9
  [[ -z $(find "$debian_state" -maxdepth 1 -name updated -mmin -60) ]] || return 0
  touch "$debian_state/status"
  debian_sources | sed 'p; s/^deb/deb-src/' >"$debian_state/sources.list"
  debian_apt apt-get -qq update --error-on=any
  touch "$debian_state/updated"
)

# debian_unpack FOLDER PACKAGE...: unpacks exactly these packages.
debian_unpack() (
  local folder deb downloads
  mkdir -p "$1"
  folder=$(realpath "$1")
  downloads=$(mktemp -d "$folder.XXXXXX")
  cd "$downloads" || return
  debian_update
  debian_apt apt-get -qq download "${@:2}"
  for deb in *.deb; do dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C "$folder"; done
  rm -r "$downloads"
)

# debian_source FOLDER PACKAGE: unpacks a source package, with Debian's patches applied.
debian_source() {
  debian_update
  debian_apt apt-get -qq source --download-only "$2"
  dpkg-source --no-check -x "$2"_*.dsc "$1" >/dev/null
}

# Prints the packages that installing the named ones on an empty system brings, themselves included.
debian_closure() {
  debian_update
  debian_apt apt-get --simulate install "$@" | awk '$1 == "Inst" { print $2 }'
}

# Prints the package that holds the current cloud kernel.
debian_kernel_package() {
  debian_update
  debian_apt apt-cache depends linux-image-6.12-cloud-amd64 |
    awk '$1 == "Depends:" && $2 ~ /^linux-image/ && !seen++ { print $2 }'
}
