#!/usr/bin/env bash
# Checks formatting, clippy's lints and every shell script.
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

"$scripts/setup.sh" build tests
cd "$repo"
mapfile -t shell_scripts < <(git grep -lE --untracked '^(#!.*[/ ](ba)?sh$|# shellcheck shell=)' -- ':!*.rs' ':!*.md')
timed shellcheck shellcheck --external-sources "${shell_scripts[@]}"
# The bare-metal guest and the fuzz targets are workspaces of their own.
for folder in . tests/guest tests/fuzz; do
  (cd "$folder" && timed "rustfmt, $folder" cargo fmt --all --check)
done
timed clippy cargo clippy --workspace --all-targets -- -D warnings

cd "$repo/tests/guest"
timed "clippy, bare-metal guest" cargo clippy --release --target-dir "$target/guest" -- -D warnings

cd "$repo/tests/fuzz"
# Nothing is linked, so libFuzzer need not be compiled.
CUSTOM_LIBFUZZER_PATH=/dev/null timed "clippy, fuzz targets" cargo clippy --target-dir "$target" -- -D warnings
