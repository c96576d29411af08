#!/usr/bin/env bash
# Makes the fixtures that are missing or whose recipe has changed.
#
# Usage: tools/dev fixtures [NAME...]    (default: all)
#
# A recipe, fixtures/NAME.sh, defines `make_fixture OUT`, which runs in a scratch folder. It may
# list the fixtures that it builds on in `needs`, and the files that it reads in `inputs`.
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=tools/scripts/debian.sh
source "$scripts/debian.sh"

store=$HUSK_CACHE/store

load_recipe() {
  [[ -f $scripts/fixtures/$1.sh ]] || die "no such fixture: $1"
  needs=() inputs=()
  # shellcheck disable=SC1090
  source "$scripts/fixtures/$1.sh"
}

recipe_hash() (
  load_recipe "$1"
  cd "$repo"
  {
    for need in "${needs[@]}"; do recipe_hash "$need"; done
    # Rewording a comment should not cost a kernel build.
    find "tools/scripts/fixtures/$1.sh" "${inputs[@]}" -type f | LC_ALL=C sort | xargs grep -hvP '^ *# (?!CONFIG_)'
  } | sha256sum | cut -c1-16
)

build() {
  local name=$1 made=$2 work=$store/$1.work
  rm -rf "$work" 2>/dev/null || as_root rm -rf --one-file-system "$work"
  mkdir -p "$work/out"
  cd "$work"
  timed "Making the fixture $name" make_fixture "$work/out"
  mv "$work/out" "$made"
  cd "$store"
  rm -rf "$work"
}

provide() (
  local name=$1 made need
  load_recipe "$name"
  for need in "${needs[@]}"; do provide "$need"; done
  made=$name-$(recipe_hash "$name")
  [[ -d $fixtures/$name && $(readlink "$fixtures/$name") == "../store/$made" ]] && return
  mkdir -p "$store" "$fixtures"
  exec 8>"$store/$name.lock"
  flock 8
  [[ -d $store/$made ]] || build "$name" "$store/$made"
  ln -sfn "../store/$made" "$fixtures/.$name"
  mv -T "$fixtures/.$name" "$fixtures/$name"
)

if (($# == 0)); then
  "$scripts/setup.sh" guests tests
  mapfile -t all < <(basename -s .sh "$scripts"/fixtures/*.sh)
  set -- "${all[@]}"
fi
umask 022
for name; do provide "$name"; done
