#!/bin/sh
# Applies a lease for dhclient and prints it. Unlike the stock script, it writes no file.
# shellcheck disable=SC2154 # dhclient sets the variables.
set -e

add_classless_routes() {
  while [ $# -gt 0 ]; do
    length=$1 destination=
    shift
    for octet in 0 8 16 24; do
      if [ "$length" -gt "$octet" ]; then
        destination=$destination.$1
        shift
      else
        destination=$destination.0
      fi
    done
    if [ "$1" = 0 ]; then
      ip route add "${destination#.}/$length" dev "$interface"
    else
      ip route add "${destination#.}/$length" via "$1.$2.$3.$4" dev "$interface"
    fi
    shift 4
  done
}

case $reason in
  BOUND)
    ip link set "$interface" mtu "$new_interface_mtu"
    ip address add "$new_ip_address/$new_subnet_mask" dev "$interface"
    # shellcheck disable=SC2086 # One word for each byte.
    add_classless_routes $new_classless_routes
    ;;
  BOUND6) ip address add "$new_ip6_address/128" dev "$interface" nodad ;;
  *) exit ;;
esac
env | grep ^new_
echo bound
