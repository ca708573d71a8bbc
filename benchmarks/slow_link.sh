#!/bin/sh
# Runs a command in a network namespace of its own, whose loopback is one gigabit that all ranks share.
exec unshare --map-root-user --net sh -ec '
    PATH=$PATH:/usr/sbin:/sbin
    ip link set lo up
    tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 200ms
    SPKIT_SLOW_LINK=1 exec "$@"' slow_link "$@"
