# shellcheck shell=dash
# workload PAUSE DISK...: a Linux guest checks each disk against its memory, in a loop of its own,
# and echoes what comes to 10.0.0.9:7. Laps are noted in /tmp/DISK.laps, and mismatches in /tmp/faults.
pause=$1
shift
ip link set eth0 up
ip address add 10.0.0.9/24 dev eth0
head -c 256k /dev/urandom >/tmp/data
sum=$(md5sum </tmp/data)
: >/tmp/faults

read_back() { dd if="/dev/$1" bs=64k skip="$2" count=4 iflag=direct; }

check() {
  lap=0
  while sleep "$pause"; do
    # Each lap puts the data at another place, so stale blocks do not match.
    lap=$((lap + 1))
    dd if=/tmp/data of="/dev/$1" bs=64k seek=$((lap % 7)) oflag=direct conv=fsync
    read_back "$1" $((lap % 7)) >"/tmp/$1.copy"
    sleep "$pause"
    [ "$(md5sum <"/tmp/$1.copy")" = "$sum" ] || echo "$1 $lap" >>/tmp/faults
    [ "$(read_back "$1" $((lap % 7)) | md5sum)" = "$sum" ] || echo "$1 $lap again" >>/tmp/faults
    echo $lap >>"/tmp/$1.laps"
  done
}

for disk; do check "$disk" & done
nc -l -p 7 -e /bin/cat
