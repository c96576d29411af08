#!/usr/bin/env bash
# Checks formatting, clippy's lints and every shell script.
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

"$scripts/setup.sh" build tests
cd "$repo"
mapfile -t shell_scripts < <(git grep -lE --untracked '^(#!.*[/ ](ba)?sh$|# shellcheck shell=)' -- ':!*.rs' ':!*.md')
timed shellcheck shellcheck --external-sources "${shell_scripts[@]}"
timed rustfmt cargo fmt --all --check
timed clippy cargo clippy --workspace --all-targets -- -D warnings

cd "$repo/tests/guest"
timed "rustfmt, bare-metal guest" cargo fmt --check
timed "clippy, bare-metal guest" cargo clippy --release --target-dir "$target/guest" -- -D warnings

cd "$repo/tests/fuzz"
timed "rustfmt, fuzz targets" cargo fmt --check
timed "clippy, fuzz targets" cargo clippy --target-dir "$target" -- -D warnings
