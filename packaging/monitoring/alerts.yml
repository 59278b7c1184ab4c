# Prometheus alert rules for `rdmakit watch --listen`, and for `rdmakit doctor --prometheus` through
# node_exporter's textfile collector.
groups:
  - name: rdmakit
    rules:
      - alert: RdmaError
        expr: rdmakit_finding_active{severity="error", ignored!="true"} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.id }} on {{ $labels.instance }} {{ $labels.device }} {{ $labels.peer }} {{ $labels.rail }}"
          description: "The log of rdmakit watch on that host has the evidence and the fix."

      # Loss and pauses come in bursts, so this also fires for a finding that keeps returning.
      - alert: RdmaWarning
        expr: max_over_time(rdmakit_finding_active{severity="warning", ignored!="true"}[2m]) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.id }} on {{ $labels.instance }} {{ $labels.device }} {{ $labels.peer }} {{ $labels.rail }}"
          description: "The log of rdmakit watch on that host has the evidence and the fix."

      # A flap can end a job, and its finding can be over between two scrapes. A port that has only just got its
      # cable was not up before.
      - alert: RdmaLinkFlapped
        expr: |
          max without (event, counter) (increase(rdmakit_port_events_total{event="link_flap"}[15m])) > 0
          and rdmakit_port_up == 1
          and max_over_time(rdmakit_port_up[1h] offset 15m) == 1
        labels:
          severity: warning
        annotations:
          summary: "The link of {{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} went down and came back"
          description: "See the switch's log for the same moment; then reseat or replace the cable."

      - alert: RdmaLinkErrors
        expr: max without (event, counter) (increase(rdmakit_port_events_total{event="link_error"}[1h])) > 120
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} receives damaged bits"
          description: "Clean, reseat or replace the port's cable and modules."

      - alert: RdmaCounterSaturated
        expr: rdmakit_port_saturated == 1
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.counter }} of {{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} is full"
          description: "It counts no more until it is reset, as with perfquery -R."

      - alert: RdmaWatchStale
        expr: time() - rdmakit_watch_sample_timestamp_seconds > 300 + 2 * rdmakit_watch_interval_seconds
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "rdmakit watch on {{ $labels.instance }} answers, but has stopped sampling"

      - alert: RdmaWatchDown
        expr: up == 0 and on (job, instance) max_over_time(rdmakit_watch_interval_seconds[1d])
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "rdmakit watch on {{ $labels.instance }} does not answer"

      - alert: RdmaNodeCheckFailed
        expr: rdmakit_verdict{command="doctor", verdict="fail"} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "rdmakit doctor fails on {{ $labels.instance }}"

      - alert: RdmaNodeCheckStale
        expr: time() - rdmakit_run_timestamp_seconds{command="doctor"} > 2 * 3600
        labels:
          severity: warning
        annotations:
          summary: "rdmakit doctor has not run on {{ $labels.instance }} for two hours"
