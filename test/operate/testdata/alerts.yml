# For `promtool test rules`: each alert waits, and then fires for the faulty series alone.
rule_files: [../../../deploy/alerts.yml]
tests:
  - name: TwillNotReady
    interval: 1m
    input_series:
      - {series: 'twill_ready{instance="a"}', values: 0x60}
      - {series: 'twill_ready{instance="b"}', values: 1x60}
    promql_expr_test:
      - eval_time: 4m
        expr: &TwillNotReady 'count without (alertname, alertstate, severity) (ALERTS{alertname="TwillNotReady", alertstate="firing"})'
      - eval_time: 5m
        expr: *TwillNotReady
        exp_samples: [{labels: '{instance="a"}', value: 1}]
  - name: TwillPeersUnreachable
    interval: 1m
    input_series:
      - {series: 'twill_peers_unreachable{job="j",instance="a",reason="blocked"}', values: 1x60}
      - {series: 'twill_peers_unreachable{job="j",instance="b",reason="blocked"}', values: 3x60}
      - {series: 'twill_peers_unreachable{job="j",instance="b",reason="dead"}', values: 0x60}
    promql_expr_test:
      - eval_time: 1m
        expr: &TwillPeersUnreachable 'count without (alertname, alertstate, severity) (ALERTS{alertname="TwillPeersUnreachable", alertstate="firing"})'
      - eval_time: 2m
        expr: *TwillPeersUnreachable
        exp_samples: [{labels: '{job="j",reason="blocked"}', value: 1}]
  - name: TwillAgentDown
    interval: 1m
    input_series:
      - {series: 'up{job="pods",instance="a"}', values: 0x60}
      - {series: 'twill_info{job="pods",instance="a"}', values: 1 stale}
      - {series: 'up{job="pods",instance="not-twill"}', values: 0x60}
      - {series: 'up{job="twill",instance="new"}', values: 0x60}
      - {series: 'up{job="twill",instance="b"}', values: 1x60}
    promql_expr_test:
      - eval_time: 4m
        expr: &TwillAgentDown 'count without (alertname, alertstate, severity) (ALERTS{alertname="TwillAgentDown", alertstate="firing"})'
      - eval_time: 5m
        expr: *TwillAgentDown
        exp_samples: [{labels: '{job="pods",instance="a"}', value: 1}, {labels: '{job="twill",instance="new"}', value: 1}]
  - name: TwillAgentMissing
    interval: 1m
    input_series:
      - {series: 'twill_peers{job="short",instance="a",state="programmed"}', values: 4x60}
      - {series: 'twill_addresses{job="short",instance="a",family="IPv4"}', values: 253x60}
      - {series: 'twill_addresses{job="short",instance="a",family="IPv6"}', values: 999x60}
      - {series: 'twill_peers{job="whole",instance="a",state="programmed"}', values: 4x60}
      - {series: 'twill_windows_peers{job="whole",instance="a"}', values: 2x60}
      - {series: 'twill_windows_peers{job="short",instance="a"}', values: 0x60}
      - {series: 'twill_windows_peers{job="migrating",instance="a"}', values: 0x60}
      - {series: 'twill_peers{job="migrating",instance="a",state="programmed"}', values: 4x60}
      - {series: 'twill_addresses{job="migrating",instance="a",family="IPv4"}', values: 253x60}
      - {series: 'up{job="migrating",instance="a"}', values: 1x60}
      - {series: 'up{job="migrating",instance="b"}', values: _x8 1x52}
      - {series: 'twill_addresses{job="whole",instance="a",family="IPv4"}', values: 253x60}
      - {series: 'twill_addresses{job="whole",instance="a",family="IPv6"}', values: 999x60}
      - {series: 'up{job="short",instance="a"}', values: 1x60}
      - {series: 'up{job="short",instance="b"}', values: 1x60}
      - {series: 'up{job="whole",instance="a"}', values: 1x60}
      - {series: 'up{job="whole",instance="b"}', values: 1x60}
    promql_expr_test:
      - eval_time: 14m
        expr: &TwillAgentMissing 'count without (alertname, alertstate, severity) (ALERTS{alertname="TwillAgentMissing", alertstate="firing"})'
      - eval_time: 15m
        expr: *TwillAgentMissing
        exp_samples: [{labels: '{job="short"}', value: 1}]
      - eval_time: 35m
        expr: *TwillAgentMissing
        exp_samples: [{labels: '{job="short"}', value: 1}, {labels: '{job="migrating"}', value: 1}]
  - name: TwillNoAgents
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x60}
    promql_expr_test:
      - eval_time: 4m
        expr: &TwillNoAgents 'count without (alertname, alertstate, severity) (ALERTS{alertname="TwillNoAgents", alertstate="firing"})'
      - eval_time: 5m
        expr: *TwillNoAgents
        exp_samples: [{labels: '{}', value: 1}]
  - name: TwillLastingProblem
    interval: 1m
    input_series:
      - {series: 'twill_node_problems{instance="a"}', values: 1x60}
      - {series: 'twill_node_problems{instance="b"}', values: 1x5 0x55}
    promql_expr_test:
      - eval_time: 9m
        expr: &TwillLastingProblem 'count without (alertname, alertstate, severity) (ALERTS{alertname="TwillLastingProblem", alertstate="firing"})'
      - eval_time: 10m
        expr: *TwillLastingProblem
        exp_samples: [{labels: '{instance="a"}', value: 1}]
  - name: TwillPeersNotProgrammed
    interval: 1m
    input_series:
      - {series: 'twill_peers{job="j",instance="a",state="skipped"}', values: 1x60}
      - {series: 'twill_peers{job="k",instance="a",state="programmed"}', values: 1x60}
    promql_expr_test:
      - eval_time: 9m
        expr: &TwillPeersNotProgrammed 'count without (alertname, alertstate, severity) (ALERTS{alertname="TwillPeersNotProgrammed", alertstate="firing"})'
      - eval_time: 10m
        expr: *TwillPeersNotProgrammed
        exp_samples: [{labels: '{job="j"}', value: 1}]
  - name: TwillKeepsRepairing
    interval: 1m
    input_series:
      - {series: 'twill_repairs_total{instance="a"}', values: 0+20x60}
      - {series: 'twill_repairs_total{instance="b"}', values: 0 50x60}
    promql_expr_test:
      - eval_time: 30m
        expr: &TwillKeepsRepairing 'count without (alertname, alertstate, severity) (ALERTS{alertname="TwillKeepsRepairing", alertstate="firing"})'
      - eval_time: 31m
        expr: *TwillKeepsRepairing
        exp_samples: [{labels: '{instance="a"}', value: 1}]
  - name: TwillAddressesNearlyUsedUp
    interval: 1m
    input_series:
      - {series: 'twill_addresses_used{instance="a"}', values: 240x60}
      - {series: 'twill_addresses{instance="a"}', values: 253x60}
      - {series: 'twill_addresses_used{instance="b"}', values: 110x60}
      - {series: 'twill_addresses{instance="b"}', values: 253x60}
    promql_expr_test:
      - eval_time: 9m
        expr: &TwillAddressesNearlyUsedUp 'count without (alertname, alertstate, severity) (ALERTS{alertname="TwillAddressesNearlyUsedUp", alertstate="firing"})'
      - eval_time: 10m
        expr: *TwillAddressesNearlyUsedUp
        exp_samples: [{labels: '{instance="a"}', value: 1}]
  - name: TwillStrangersAtTheTunnel
    interval: 1m
    input_series:
      - {series: 'twill_tunnel_drops_total{reason="stranger"}', values: 0+6000x60}
      - {series: 'twill_tunnel_drops_total{reason="pod"}', values: 0+6000x60}
    promql_expr_test:
      - eval_time: 15m
        expr: &TwillStrangersAtTheTunnel 'count without (alertname, alertstate, severity) (ALERTS{alertname="TwillStrangersAtTheTunnel", alertstate="firing"})'
      - eval_time: 16m
        expr: *TwillStrangersAtTheTunnel
        exp_samples: [{labels: '{reason="stranger"}', value: 1}]
  - name: TwillFastPathFull
    interval: 1m
    input_series:
      - {series: 'twill_fast_path_table_full_total{instance="a"}', values: 0+1x60}
      - {series: 'twill_fast_path_table_full_total{instance="b"}', values: 5x60}
    promql_expr_test:
      - eval_time: 30m
        expr: &TwillFastPathFull 'count without (alertname, alertstate, severity) (ALERTS{alertname="TwillFastPathFull", alertstate="firing"})'
      - eval_time: 31m
        expr: *TwillFastPathFull
        exp_samples: [{labels: '{instance="a"}', value: 1}]
  - name: TwillBGPSessionDown
    interval: 1m
    input_series:
      - {series: 'twill_bgp_session_up{router="a"}', values: 0x60}
      - {series: 'twill_bgp_session_up{router="b"}', values: 1x60}
    promql_expr_test:
      - eval_time: 4m
        expr: &TwillBGPSessionDown 'count without (alertname, alertstate, severity) (ALERTS{alertname="TwillBGPSessionDown", alertstate="firing"})'
      - eval_time: 5m
        expr: *TwillBGPSessionDown
        exp_samples: [{labels: '{router="a"}', value: 1}]
