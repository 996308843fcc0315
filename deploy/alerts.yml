# Prometheus alert rules for twill. docs/operating.md lists the metrics.
groups:
  - name: twill
    rules:
      - alert: TwillNotReady
        expr: twill_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The pod network on {{ $labels.instance }} has not converged.
          description: Run `twill doctor` on the node.
      - alert: TwillPeersNotProgrammed
        # Every node sees the same broken peer, so this is one alert for the cluster.
        expr: max by (job) (twill_peers{state!="programmed"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Some nodes' pods cannot be reached.
          description: "`twill status` on any node names them, and says why."
      - alert: TwillKeepsRepairing
        expr: increase(twill_repairs_total[15m]) > 10
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Another program keeps changing the pod network on {{ $labels.instance }}.
          description: "`twill status` shows what is being repaired."
      - alert: TwillAddressesNearlyUsedUp
        expr: twill_addresses_used / twill_addresses > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.family }} pod subnet of {{ $labels.instance }} is nearly full.
          description: Lower the kubelet's maxPods, or give nodes larger podCIDRs.
      - alert: TwillStrangersAtTheTunnel
        expr: rate(twill_tunnel_drops_total{reason=~"stranger.*"}[10m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A host outside the cluster is sending into the tunnel on {{ $labels.instance }}.
          description: "`twill status` names it. If it is a node behind NAT, add it to TunnelSources."
      - alert: TwillFastPathFull
        expr: increase(twill_fast_path_table_full_total[10m]) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Some flows on {{ $labels.instance }} find no room on the fast path.
          description: They work, at the slow path's speed.
      - alert: TwillBGPSessionDown
        expr: twill_bgp_session_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no BGP session with {{ $labels.router }}."
          description: Run `twill doctor` on the node.
