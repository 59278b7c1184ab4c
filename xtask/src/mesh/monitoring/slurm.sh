# slurmd runs the shipped health check on nodes whose sysfs is a tree that this script changes.
source "${0%/*}/common.sh"

for n in 1 2 3 4; do make_tree node$n; done
sed "s|/etc/rdmakit|$work|" "$shipped/slurm-health-check" >health-check
printf '\xef\xbb\xbf# rails\r\nRDMAKIT_OPTIONS = --expect ports=2,rate=400\r\n' >health-check.env
cat >check <<END
#!/bin/sh
[ -d $work/\$SLURMD_NODENAME ] || exit 0
exec 2>>$work/log
PATH=$PATH SLURM_CONF=$SLURM_CONF sh $work/health-check --sysroot $work/\$SLURMD_NODENAME
echo >>$work/\$SLURMD_NODENAME.runs
END
chmod 755 check
cp "$SLURM_CONF" slurm.conf
trap 'cat log; sinfo -N -o "%N %T %E"; cp slurm.conf "$SLURM_CONF"; scontrol reconfigure
      scontrol update NodeName="node[1-4]" State=RESUME 2>/dev/null || true' EXIT
printf '%s\n' "HealthCheckProgram=$work/check" HealthCheckInterval=2 >>"$SLURM_CONF"
scontrol reconfigure

node() { sinfo -h -N -n "$1" -o '%T %E'; }
state() { put "$1/sys/class/infiniband/mlx5_1/ports/1/state" "$2"; }
# Waits until a whole check has run on each node since the call.
checked() {
    rm -f node*.runs
    for n in 1 2 3 4; do await "[[ \$(cat node$n.runs 2>/dev/null | wc -l) -ge 2 ]]"; done
}
expect() { [[ $(node "$1") == $2 ]] || { echo "$1 is '$(node "$1")', and should be '$2'"; exit 1; }; }

scontrol update NodeName=node2 State=DRAIN Reason='new memory'
for n in 1 2 3; do state node$n '1: DOWN'; done
checked
expect node1 'drained rdmakit health check: FAIL below-expectation * mlx5_1/1'
expect node2 'drained new memory'
expect node3 'drained rdmakit health check: *'
expect node4 'idle none'

# A check that cannot run neither resumes nor drains.
mv node1/sys node1/away && mv node4/sys node4/away
scontrol update NodeName=node3 State=DRAIN Reason='cable ordered'
checked
expect node1 'drained rdmakit health check: *'
expect node4 'idle none'

echo 'RDMAKIT_OPTIONS="--expect ports=2' >health-check.env
checked
mv node1/away node1/sys
for n in 1 2 3; do state node$n '4: ACTIVE'; done
checked
expect node1 'drained rdmakit health check: *'

echo 'export RDMAKIT_OPTIONS="--expect ports=2,rate=400" # the two "rails"' >health-check.env
checked
expect node1 'idle* none'
expect node2 'drained new memory'
expect node3 'drained cable ordered'
