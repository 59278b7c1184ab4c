#!/bin/busybox sh
# A guest's first process. The lab_* variables come from the kernel's command line.
set -e

if [ "$1" != configure ]; then
    /bin/busybox --install -s /bin
    for module in /modules/*; do insmod "$module"; done

    attach() {
        mkdir -p "$2"
        mount -t 9p -o "ro,trans=virtio,version=9p2000.L,msize=262144,cache=$3" "$1" "$2"
    }
    attach root /base loose
    mkdir /memory /new
    mount -t tmpfs memory /memory
    mkdir /memory/changes /memory/work
    mount -t overlay -o lowerdir=/base,upperdir=/memory/changes,workdir=/memory/work root /new
    attach host /new/host none
    attach modules /new/usr/lib/modules loose

    mount -t proc proc /new/proc
    mount -t sysfs sysfs /new/sys
    mount -t devtmpfs devtmpfs /new/dev
    mkdir /new/dev/pts /new/dev/shm
    mount -t devpts devpts /new/dev/pts
    mount -t tmpfs shm /new/dev/shm
    mount -t tmpfs -o mode=755 run /new/run
    ln -s /proc/self/fd /new/dev/fd
    ln -s fd/0 /new/dev/stdin
    ln -s fd/1 /new/dev/stdout
    ln -s fd/2 /new/dev/stderr

    # The machine's login scripts would slow every ssh command, and its hosts are not the lab's.
    rm -f /new/root/.bashrc /new/etc/hosts
    printf '127.0.0.1 localhost\n::1 localhost\n' >/new/etc/hosts
    cat /hosts >>/new/etc/hosts
    hostname "$lab_name"

    mkdir /new/run/lab
    cp /init /agent /new/run/lab/
    exec switch_root /new /bin/bash /run/lab/init configure
fi

export HOME=/root LANG=C.UTF-8 PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
ulimit -l unlimited
ip -batch - <<EOF
link set lo up
address add $lab_eth0/24 dev eth0
address add $lab_eth1/24 dev eth1
link set eth0 up
link set eth1 up
EOF
# rxe asks for its CRC by name at run time, so crc32_generic is not among its dependencies.
modprobe crc32_generic || true
modprobe --all rdma_rxe rdma_ucm
rdma link add rxe0 type rxe netdev eth0

# Without exec, this shell stays process 1 and reaps orphans.
/run/lab/agent lab agent "$lab_agent"
exit 1
