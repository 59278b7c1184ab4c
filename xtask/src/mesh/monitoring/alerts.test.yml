# promtool's tests of the shipped alert rules: each fires for its fault, and none for the healthy host.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="r", instance="healthy"}', values: 1x200 }
      - { series: 'up{job="other", instance="healthy"}', values: 0x200 }
      - { series: 'rdmakit_watch_interval_seconds{job="r", instance="healthy"}', values: 1x200 }
      - { series: 'rdmakit_watch_sample_timestamp_seconds{job="r", instance="healthy"}', values: 0+60x200 }
      - { series: 'rdmakit_finding_active{instance="healthy", severity="error", ignored="true"}', values: 1x200 }
      - { series: 'rdmakit_finding_active{instance="healthy", severity="warning"}', values: _x177 1 stale }
      - { series: 'rdmakit_port_up{instance="healthy", device="new"}', values: 0x174 1x25 }
      - { series: 'rdmakit_port_events_total{instance="healthy", device="new", event="link_flap"}', values: 0x174 1x25 }
      - { series: 'rdmakit_port_up{instance="healthy", device="reset"}', values: 1x200 }
      - { series: 'rdmakit_port_events_total{instance="healthy", device="reset", event="link_flap"}', values: 9x174 0x25 }

      - { series: 'rdmakit_finding_active{instance="bad", severity="error"}', values: 1x200 }
      - { series: 'rdmakit_finding_active{instance="bad", severity="warning"}', values: 1x200 }
      - { series: 'rdmakit_port_up{instance="bad"}', values: 1x200 }
      - { series: 'rdmakit_port_events_total{instance="bad", event="link_flap"}', values: 9x174 10x25 }
      - { series: 'rdmakit_port_events_total{instance="bad", event="link_error"}', values: 0+5x200 }
      - { series: 'rdmakit_port_saturated{instance="bad"}', values: 1x200 }
      - { series: 'rdmakit_watch_interval_seconds{job="r", instance="bad"}', values: 1x200 }
      - { series: 'rdmakit_watch_sample_timestamp_seconds{job="r", instance="bad"}', values: 0x200 }
      - { series: 'up{job="r", instance="bad"}', values: 1x100 0x100 }
      - { series: 'rdmakit_verdict{instance="bad", command="doctor", verdict="fail"}', values: 1x200 }
      - { series: 'rdmakit_run_timestamp_seconds{instance="bad", command="doctor"}', values: 0x200 }
    promql_expr_test:
      - expr: count by (instance) (count by (instance, alertname) (ALERTS{alertstate="firing"}))
        eval_time: 3h
        exp_samples: [{ labels: '{instance="bad"}', value: 9 }]
