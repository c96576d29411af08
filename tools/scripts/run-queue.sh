#!/usr/bin/env bash
# run-queue.sh QUEUE WORK: runs the tests in QUEUE that nobody else has claimed, one at a time.
set -euo pipefail
queue=$1 work=$2
cd "$(dirname "$0")/../../tests"

while IFS=$'\t' read -r binary name; do
  file=${queue##*/}.${name//::/.}
  mkdir "$work/claims/$file" 2>/dev/null || continue
  started=$SECONDS outcome=ok
  timeout --kill-after=10 "${HUSK_TEST_TIMEOUT_S:-1200}" "$binary" --exact --nocapture "$name" \
    </dev/null >"$work/logs/$file" 2>&1 || outcome=FAILED
  echo "$outcome $name" >"$work/results/$file"
  echo "test $name ... $outcome ($((SECONDS - started)) s)"
  [[ $outcome == ok ]] || tail -n 100 "$work/logs/$file"
done <"$queue"
