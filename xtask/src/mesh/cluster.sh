# Builds the cluster. It runs in namespaces of its own, where every mount below is private.
# $1 is rdmakit, $2 the number of hosts, and $3 the shaping of each link.
set -euo pipefail
program=$1 count=$2 shape=$3 here=/run/mesh
[[ $PPID == 1 ]] || { echo "not in the suite's namespaces" >&2; exit 1; }

exec 3<"$program"
mount -t tmpfs -o mode=755 run /run
mount -t tmpfs -o mode=755 bin /usr/local/bin
mount -t tmpfs -o mode=700 ssh ~root
mkdir -p $here/{uts,state,tmp,out} /run/{sshd,munge} ~root/.ssh
cat <&3 >/usr/local/bin/rdmakit
chmod 755 /usr/local/bin/rdmakit
exec 3<&-

# `on HOST COMMAND...`
cat >/usr/local/bin/on <<END
#!/bin/sh
host=\$1; shift
exec ip netns exec "\$host" nsenter --uts=$here/uts/"\$host" "\$@"
END
chmod 755 /usr/local/bin/on

hostname head
printf '127.0.0.1 localhost\n198.19.0.254 head\n' >$here/hosts
sed 's/^hosts:.*/hosts: files/' /etc/nsswitch.conf >$here/nsswitch.conf
# sshd turns a locked account away even with a key.
echo 'root:*:19000:0:99999:7:::' >$here/shadow
ip link set lo up
for bridge in admin rail0 rail1; do ip link add $bridge up type bridge; done
ip address add 198.19.0.254/24 dev admin

for n in $(seq "$count"); do
    host=node$n
    echo "198.19.0.$n $host" >>$here/hosts
    ip netns add $host
    touch $here/uts/$host
    unshare --uts=$here/uts/$host hostname $host
    ip -n $host link set lo up
    for net in admin:198.19.0 rail0:198.18.0 rail1:198.18.1; do
        link=${net%:*}
        ip link add $link-$n up master $link type veth peer name $link netns $host
        ip -n $host address add ${net#*:}.$n/24 dev $link
        ip -n $host link set $link up
        if [[ $link != admin ]]; then
            tc -n $host qdisc add dev $link root $shape
            tc qdisc add dev $link-$n root $shape
        fi
    done
done
for file in hosts nsswitch.conf shadow; do mount --bind $here/$file /etc/$file; done

ssh-keygen -q -t ed25519 -N '' -f ~root/.ssh/id_ed25519
ssh-keygen -q -t ed25519 -N '' -f $here/host_key
cp ~root/.ssh/{id_ed25519.pub,authorized_keys}
echo "* $(cat $here/host_key.pub)" >~root/.ssh/known_hosts
echo 'KexAlgorithms curve25519-sha256' >~root/.ssh/config
printf '%s\n' "HostKey $here/host_key" 'AuthenticationMethods publickey' 'PidFile none' >$here/sshd_config

cat >$here/slurm.conf <<END
ClusterName=mesh
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=$here/state
SlurmctldPidFile=$here/slurmctld.pid
SlurmdPidFile=$here/%n.pid
SlurmdSpoolDir=$here/state/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillWait=2
NodeName=node[1-$count] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
END

# The hosts see no cgroups, and with this slurmd does not look for any.
echo 'CgroupPlugin=cgroup/v1' >$here/cgroup.conf

daemon() { setsid -f "$@" </dev/null >>$here/daemons.log 2>&1; }
await() {
    for _ in $(seq 150); do if eval "$1"; then return; fi; sleep 0.2; done
    tail -n 40 $here/daemons.log >&2
    exit 1
}
(umask 077 && head -c 128 /dev/urandom >$here/munge.key)
daemon munged --foreground --force --key-file $here/munge.key --pid-file $here/munged.pid --seed-file $here/munged.seed
await 'munge -n >/dev/null 2>&1'
daemon slurmctld -D
for n in $(seq "$count"); do
    mkdir $here/state/node$n
    daemon on node$n /usr/sbin/sshd -D -e -f $here/sshd_config
    daemon on node$n slurmd -D -N node$n
done
await '[[ $(sinfo -h -t idle -o %D) == "$count" && $(grep -c "listening on 0.0.0.0" $here/daemons.log) == "$count" ]]'
