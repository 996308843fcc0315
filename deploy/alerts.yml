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
      - alert: TwillPeersUnreachable
        # Several nodes probe each peer, so this is one alert for each reason.
        expr: sum by (job, reason) (twill_peers_unreachable) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Pods cannot reach some nodes ({{ $labels.reason }}).
          description: "`kubectl twill status` names them, and says what to do."
      - alert: TwillAgentDown
        # A stuck agent fails its scrapes too. One that never answered is known by its job's name.
        expr: up == 0 and on (job, instance) (last_over_time(twill_info[1d]) or up{job=~".*twill.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.instance }} is down or stuck.
          description: Nothing is repaired there, and new nodes and policies are not learned. See its pod.
      - alert: TwillAgentMissing
        # A node with no agent's pod is no target, but the other agents count it, once in each family.
        # While their number grows, as in a migration from Flannel, it waits.
        expr: >-
          max by (job) (
            (sum by (job, instance) (twill_peers{state!="skipped"}) - sum by (job, instance) (twill_windows_peers))
            / count by (job, instance) (twill_addresses))
          + 1 - count by (job) (up) > 0
          unless count by (job) (up) > count by (job) (up offset 10m)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Linux nodes with a lease but no twill agent: {{ $value }}."
          description: "`kubectl twill status` names them. No policy is enforced on one that still runs Flannel."
      - alert: TwillNoAgents
        expr: absent(twill_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No twill agent is scraped.
          description: Check the DaemonSet, and that Prometheus can reach the agents' health port.
      - alert: TwillLastingProblem
        expr: twill_node_problems > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} has a lasting problem, such as a lost API server.
          description: "`twill status` on the node names it."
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
