#!/bin/bash
# Builds a routed fabric in the caller's own network and mount namespaces, and keeps it until standard input closes.
#
#   a 10.1.0.2 -- leaf-a 10.1.0.1 == spine0..7 == leaf-b -- b 10.2.0.2, and beside b the host c 10.2.0.3
#
# Spine N has 10.101.N.2 towards leaf-a, and 10.102.N.2 towards leaf-b. IPv6 is the same, with fd00:101:N::2 and so on.
# The routers hash UDP ports, and limit their ICMP answers as Linux does by default.
set -eu
mount -t tmpfs none /run

node() {
    ip netns add "$1"
    ip netns exec "$1" sh -ec "ip link set lo up; cd /proc/sys/net
        echo 0 >ipv6/conf/default/accept_dad
        for setting in ipv4/ip_forward ipv6/conf/all/forwarding ipv4/fib_multipath_hash_policy \
            ipv6/fib_multipath_hash_policy; do echo $2 >\$setting; done"
}

# address NODE INTERFACE NETWORK HOST, with a NETWORK such as 101.5
address() {
    ip -n "$1" -batch - <<END
address add 10.$3.$4/24 dev $2
address add fd00:${3/./:}::$4/64 dev $2
link set $2 up
END
}

for leaf in leaf-a leaf-b; do
    node $leaf 1
    ip -n $leaf link add hosts type bridge
done
address leaf-a hosts 1.0 1
address leaf-b hosts 2.0 1
while read -r host leaf network number; do
    node "$host" 0
    ip -n "$leaf" link add "$host-port" up master hosts type veth peer name eth0 netns "$host"
    address "$host" eth0 "$network.0" "$number"
    ip -n "$host" route add default via "10.$network.0.1"
    ip -n "$host" route add default via "fd00:$network::1"
done <<END
a leaf-a 1 2
b leaf-b 2 2
c leaf-b 2 3
END

for n in {0..7}; do node "spine$n" 1; done
for side in a:1:2 b:2:1; do
    IFS=: read -r name near far <<<"$side"
    ipv4=() ipv6=()
    for n in {0..7}; do
        ip -n "leaf-$name" link add "up$n" type veth peer name "to-$name" netns "spine$n"
        address "leaf-$name" "up$n" "10$near.$n" 1
        address "spine$n" "to-$name" "10$near.$n" 2
        ip -n "spine$n" route add "10.$near.0.0/24" via "10.10$near.$n.1"
        ip -n "spine$n" route add "fd00:$near::/64" via "fd00:10$near:$n::1"
        ipv4+=(nexthop via "10.10$near.$n.2")
        ipv6+=(nexthop via "fd00:10$near:$n::2")
    done
    ip -n "leaf-$name" route add "10.$far.0.0/24" "${ipv4[@]}"
    ip -n "leaf-$name" route add "fd00:$far::/64" "${ipv6[@]}"
done

echo "the fabric is ready"
read -r _
