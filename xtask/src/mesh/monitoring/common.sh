# What the monitoring scenarios share. They run on the cluster's head node, and $1 is the project's root.
set -euo pipefail
shipped=$1/packaging/monitoring work=$(mktemp -d -p /run/mesh/tmp)
cd "$work"

# `put FILE TEXT` replaces a file at once.
put() { mkdir -p "${1%/*}" && echo "$2" >"$work/new" && mv "$work/new" "$1"; }

# `make_tree DIR` makes a host with two active InfiniBand ports.
make_tree() {
    for n in 0 1; do
        local port=$1/sys/class/infiniband/mlx5_$n/ports/1
        put "$port/state" '4: ACTIVE'
        put "$port/link_layer" InfiniBand
        put "$port/rate" '400 Gb/sec (4X NDR)'
        for counter in port_xmit_data port_rcv_data link_downed symbol_error; do put "$port/counters/$counter" 0; done
        for counter in packet_seq_err np_cnp_sent; do put "$port/hw_counters/$counter" 0; done
    done
}

await() {
    local deadline=$((SECONDS + ${2:-40}))
    until eval "$1"; do
        ((SECONDS < deadline)) || { echo "waited in vain for: $1"; exit 1; }
        sleep 0.3
    done
}
