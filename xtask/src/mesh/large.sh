# Builds many hosts with no daemons. It runs in namespaces of its own, where every mount below is private.
# $1 is rdmakit, $2 the number of hosts, and $3 the shaping of each link.
set -euo pipefail
program=$1 count=$2 shape=$3
[[ $PPID == 1 ]] || { echo "not in the suite's namespaces" >&2; exit 1; }

exec 3<"$program"
mount -t tmpfs -o mode=755 run /run
mount -t tmpfs -o mode=755 bin /usr/local/bin
mkdir -p /run/mesh/out
cat <&3 >/usr/local/bin/rdmakit
chmod 755 /usr/local/bin/rdmakit
exec 3<&-

# The kernel's table of learnt neighbours is shared by all namespaces, and too small. So this namespace routes
# between the hosts, and each link has one fixed neighbour.
router=02:00:00:00:00:01 host=02:00:00:00:00:02 gateway=198.18.255.254
echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6 || true
echo 1 >/proc/sys/net/ipv4/ip_forward
for n in $(seq "$count"); do
    here="netns add node$n" there="link set lo up"
    for net in admin:198.19 rail0:198.18; do
        link=${net%:*} address=${net#*:}.$((n >> 7)).$((n % 128 + 1))
        here+="
            link add $link-$n address $router up type veth peer name $link address $host netns node$n
            route add $address dev $link-$n
            neighbour add $address lladdr $host dev $link-$n"
        there+="
            link set $link addrgenmode none
            link set $link up
            address add $address/16 dev $link noprefixroute
            neighbour add $gateway lladdr $router dev $link
            route add ${net#*:}.0.0/16 via $gateway dev $link onlink src $address"
    done
    ip -batch - <<<"$here"
    ip -n node$n -batch - <<<"$there"
    tc -n node$n qdisc add dev rail0 root $shape
done
