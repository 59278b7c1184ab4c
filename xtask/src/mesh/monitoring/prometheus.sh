# Prometheus scrapes `watch` with the shipped alert rules, and answers the shipped dashboard's queries.
source "${0%/*}/common.sh"

cp "$shipped/alerts.yml" "${0%/*}/alerts.test.yml" .
promtool check rules alerts.yml
promtool test rules alerts.test.yml

make_tree host
port=host/sys/class/infiniband/mlx5_0/ports/1
put $port/counters/symbol_error 65535
rdmakit doctor --sysroot host --prometheus doctor.prom >/dev/null
promtool check metrics <doctor.prom

cat >prometheus.yml <<END
global: { scrape_interval: 1s, evaluation_interval: 1s }
rule_files: [alerts.yml]
scrape_configs:
  - job_name: rdmakit
    static_configs: [{ targets: ["127.0.0.1:18522", "127.0.0.1:18523"] }]
END
trap 'kill $(jobs -p)' EXIT
rdmakit watch --quiet --sysroot host --listen 127.0.0.1:18522 >watch.log 2>&1 &
rdmakit serve --open --bind 127.0.0.1 >serve.log 2>&1 &
rdmakit watch 127.0.0.1 --open -d soft --quiet --listen 127.0.0.1:18523 >probes.log 2>&1 &
prometheus --config.file prometheus.yml --storage.tsdb.path data --web.listen-address 127.0.0.1:9090 >prometheus.log 2>&1 &

query() { promtool query instant http://127.0.0.1:9090 "$1"; }
has() { [[ $(query "$1" 2>/dev/null) == *'=>'* ]]; }
await "has 'rdmakit_probe_success == 1' && has 'rdmakit_ports_active == 2'"
! has 'ALERTS{alertname!="RdmaCounterSaturated", instance="127.0.0.1:18522"}' || { query ALERTS; exit 1; }

put $port/counters/port_xmit_data 1000000000
put $port/state '1: DOWN'
await "has 'rdmakit_port_transmitted_bytes_total{device=\"mlx5_0\", port=\"1\"} == 4e9'"
await "has 'ALERTS{alertname=\"RdmaError\", alertstate=\"firing\", id=\"port-down\", device=\"mlx5_0\"}'" 90
for listener in 18522 18523; do curl -sf http://127.0.0.1:$listener/metrics | promtool check metrics; done

put $port/state '4: ACTIVE'
await "! has 'ALERTS{alertname=\"RdmaError\"}'"
put host/sys/class/infiniband/mlx5_1/ports/1/state '1: DOWN'
await "has rdmakit_finding_active"
jq -r '.panels[].targets[].expr' "$shipped/grafana-dashboard.json" >queries
[[ -s queries ]]
sed 's/\$instance\|\$device/.*/g; s/\$__rate_interval/1m/g' queries | while read -r expression; do
    query "$expression" >/dev/null
    # Only a running adapter has pause counters.
    [[ $expression == *paused_seconds* ]] || has "$expression" || { echo "no data for $expression"; exit 1; }
done
