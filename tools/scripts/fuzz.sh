#!/usr/bin/env bash
# Runs coverage-guided fuzzing, one target on each core at a time.
#
# Usage: tools/dev fuzz [--seconds N] [TARGET...]    (default: 300 s for each of all targets)
# shellcheck source=tools/scripts/common.sh
source "$(dirname "$0")/common.sh"

seconds=300
if [[ ${1:-} == --seconds ]]; then
  [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || die "--seconds needs a number"
  seconds=$2
  shift 2
fi
sources=$repo/tests/fuzz work=$target/fuzz
mapfile -t known < <(basename -s .rs "$sources"/src/bin/*.rs)
(($#)) || set -- "${known[@]}"
for name; do
  [[ -f $sources/src/bin/$name.rs ]] || die "no such target: $name (there are: ${known[*]})"
done

# The other targets build their input from structured steps, and need no seeds.
sow() {
  local options ok='{"return":{}}' unknown='{"error":{"class":"CommandNotFound","desc":""}}'
  cc -nostdlib -static -s -Wl,-N,-Ttext=0x100000,--build-id=none,--no-warn-rwx-segments \
    -o "$work/idle.elf" "$sources/idle.s"
  cd "$work/corpus"
  cp "$work/idle.elf" kernel/
  head -c 32K "$fixtures/stock-kernel/vmlinuz" >kernel/bzImage
  # As the kernel cache makes them: the real-mode part, and then an ELF file as the payload.
  perl -0777 -e '($_, $elf) = <>; $_ = substr($_, 0, (ord(substr $_, 0x1f1) + 1) * 512);
    substr($_, 0x248, 8) = pack "VV", 0, length $elf; substr($_, 0x258, 8) = pack "Q", 0x100000;
    print $_, $elf' kernel/bzImage "$work/idle.elf" >kernel/unpacked
  cp "$repo"/tools/kubevirt/tests/manifests/samples/* manifest/
  grep -aoP '\{"boot-source.*\}(?=\x00|\x01)' "$repo/tests/fixtures/version-1/bare-metal.state" | head -n 1 >api_bodies/config
  echo '{"cpu-config":{"cpuid_modifiers":[{"leaf":"0x1","subleaf":"0","flags":0,"modifiers":[{"register":"eax","bitmap":"0bx1"}]}]}}' >api_bodies/cpu
  printf 'a/virtualmachines/b/portforward/22/tcp' >subresources/path
  echo '{"dryRun":["All"],"unfreezeTimeout":"5m0s"}' >subresources/body
  printf 'PUT /a?b HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}GET / HTTP/1.1\r\n\r\n' >http/two
  printf 'POST / HTTP/1.1\r\n\r\n2\r\nab\r\n0\r\n\r\n' >http/chunked
  printf '%s\n|' '0{"return":{"version":"1","supported_commands":[{"name":"a","enabled":true}]}}' >agent_replies/info
  printf '%s\n|' "1$unknown" '{"return":{"pid":1}}' '{"return":{"exited":true,"exitcode":0,"out-data":"YQ=="}}' >agent_replies/exec
  printf '%s\n|' "2$unknown" '{"return":1}' '{"return":{"count":1,"buf-b64":"YQ==","eof":true}}' "$ok" >agent_replies/read
  printf '%s\n|' "3$unknown" '{"return":1}' '{"return":{"count":7,"eof":false}}' "$ok" "$ok" >agent_replies/write
  printf '1{"return":{"pid":1}}\n\1\0\0\0\1a' >agent_replies/stream
  seq 1 900 >"$work/base.raw"
  truncate -s 64K "$work/base.raw"
  for options in compat=0.10 refcount_bits=1 compression_type=zstd; do
    qemu-img convert -c -O qcow2 -o "cluster_size=512,$options" "$work/base.raw" "disk/$options"
  done
  qemu-img convert -O qcow2 -o cluster_size=512 "$work/base.raw" disk/plain
  qemu-img create -qu -f qcow2 -o cluster_size=512 -b base -F raw disk/overlay 64K
  mkdir -p "$work/layer/folder"
  (cd "$work/layer" && echo text >folder/file && touch .wh.link folder/.wh..wh..opq && ln -f folder/file hard && ln -sfn folder link)
  tar -c -b 1 --format=gnu -f layers/gnu -C "$work/layer" .
  tar -c -b 1 --format=pax --pax-option=SCHILY.xattr.user.a:=b -f layers/pax -C "$work/layer" link hard -C / dev/null
  cat layers/{gnu,pax,gnu} >layers/three
  cd "$repo"
  git grep -hoP '"\K[A-Za-z][\w./-]{2,40}(?=")|pub \K\w+(?=:)' vmm/spec tools/kubevirt/src tools/agent/protocol |
    sort -u | sed 's/.*/"&"/' | cat "$sources/dictionary" - >"$work/dictionary"
}

# In a network namespace of its own, since some targets make a tap.
fuzz() {
  local name=$1 log=$work/logs/$1 outcome=ok
  (cd "$work" && as_root unshare --net "x86_64-unknown-linux-gnu/release/$name" "corpus/$name" \
    -max_total_time="$seconds" -timeout=30 -malloc_limit_mb=512 -dict=dictionary \
    -print_final_stats=1 -artifact_prefix="findings/$name-") </dev/null &>"$log" || outcome="FAILED, see $log"
  echo "$name: $(sed -n 's/^stat::number_of_executed_units: *//p' "$log") runs," \
    "$(grep -oP ' cov: \K\d+' "$log" | tail -n 1) edges: $outcome" | tee -a "$work/outcomes"
}

"$scripts/setup.sh" build guests
"$scripts/fixtures.sh" stock-kernel
have cargo-fuzz || timed "Installing cargo-fuzz" cargo install --locked cargo-fuzz
# Stable Rust has no sanitizers. Overflow checks and debug assertions are on.
timed "Building the targets" cargo fuzz build --fuzz-dir "$sources" --target-dir "$work" \
  --sanitizer none --codegen-units 16
mkdir -p "$work"/{logs,findings} "${known[@]/#/$work/corpus/}"
(sow)
: >"$work/outcomes"
say "Fuzzing $# targets for $seconds s each"
for name; do
  while (($(jobs -rp | wc -l) >= $(nproc))); do wait -n; done
  fuzz "$name" &
done
wait
! grep -q FAILED "$work/outcomes" || die "the inputs that fail are in $work/findings"
