# shellcheck shell=bash
# What every part of tools/dev shares.
set -euo pipefail
shopt -s inherit_errexit

scripts=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
repo=${scripts%/tools/scripts}
HUSK_CACHE=$(realpath -m "${HUSK_CACHE:-$HOME/.cache/husk}")
export HUSK_CACHE
# shellcheck disable=SC2034 # The scripts that source this file use these two.
fixtures=$HUSK_CACHE/fixtures target=$(realpath -m "${CARGO_TARGET_DIR:-$repo/target}")

for folder in /usr/sbin /sbin "${CARGO_HOME:-$HOME/.cargo}/bin"; do
  [[ :$PATH: == *:$folder:* ]] || PATH+=:$folder
done

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'tools/dev: %s\n' "$*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

# timed LABEL COMMAND...: runs a stage and reports how long it took.
timed() {
  local label=$1 started=$SECONDS
  say "$label"
  "${@:2}"
  say "$label: done in $((SECONDS - started)) s"
}

# Prints, as NAME=VALUE and separated by NULs, the variables that follow a command
# through sudo and into the nested host.
kept_environment() {
  local name
  for name in PATH TERM "${!HUSK_@}" "${!RUST_@}" "${!PROPTEST_@}"; do
    [[ ! -v $name ]] || printf '%s=%s\0' "$name" "${!name}"
  done
}

as_root() {
  if ((EUID == 0)); then
    "$@"
    return
  fi
  have sudo || die "$1 needs root, and sudo is not installed"
  local kept
  mapfile -d '' kept < <(kept_environment)
  sudo env "${kept[@]}" "$@"
}

# A /dev/kvm without the processor's help is PVM, which cannot boot a stock Linux kernel.
have_hardware_kvm() { [[ -c /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo; }

# Builds the named packages as static release programs, into $release.
# shellcheck disable=SC2034
release=$target/x86_64-unknown-linux-gnu/release
build_release() {
  (cd "$repo" && RUSTFLAGS='-C target-feature=+crt-static' \
    cargo build --release --target x86_64-unknown-linux-gnu "${@/#/--package=}")
}
