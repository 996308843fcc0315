# Everything outside `twill` has the name and meaning that it has in Flannel's
# chart, so a Flannel release upgrades with its own values. The values that name
# Flannel's images (flannel.image, flannel.flannel_cni, netpol.image) and
# netpol.args are accepted and have no effect.

twill:
  # The whole image reference. Empty is the image of this chart's release.
  # The ipsec and extension backends need the one whose tag ends in -ipsec.
  image: ""
  imagePullPolicy: ""

  # A profile of distributions.yaml: generic, k3s, rke2, talos, kind, k0s or microk8s.
  distribution: ""

  # enforce, audit or off. Empty keeps the installed release's mode. That is
  # enforce on a fresh install, and audit on an upgrade from Flannel, where
  # enforcing could drop traffic that passes today.
  networkPolicy: ""
  tunnelFilter: ""
  # allow lets a pod reach its own node whatever its policies say, as Flannel's
  # policy add-on does; filter applies them. Empty keeps what is installed.
  podToNode: ""
  # auto or off. Off also drops the capabilities that eBPF needs, unless policy is enforced.
  fastPath: ""

  # Encrypts pods' traffic with WireGuard, unless flannel.backend is ipsec. A running
  # cluster changes with no outage. Open UDP 51820 and 51821 between the nodes.
  encrypt: false
  # Allows a change from wireguard or ipsec to a backend that does not encrypt.
  allowBackendChange: false

  # Further keys of net-conf.json, merged over those that the values below give:
  #   netConf:
  #     NoMasquerade: [10.0.0.0/8]
  #     Backend: {Type: bgp, ASN: 64512}
  netConf: {}
  # The name of a Secret whose key `password` is the BGP sessions' password.
  bgpPasswordSecret: ""

  monitoring:
    # A PodMonitor and a PrometheusRule, for the Prometheus Operator.
    podMonitor: false
    rules: false
    # A ConfigMap with a dashboard, for Grafana's sidecar.
    dashboard: false
    # Labels for all three, such as the one that your Prometheus selects by.
    labels: {}

  # Leaves out the policy that confines each agent to its own Node.
  skipAdmissionPolicy: false
  # Renders the Namespace too, for `helm template`.
  createNamespace: false
  # Keeps the defaults apart from what an operator sets, so that `kubectl apply` loses nothing.
  manifest: false
  # The DaemonSet's selector. Empty is `app: flannel`. An installed DaemonSet
  # always keeps its own, which cannot change.
  selector: {}

global:
  imagePullSecrets: []

# The cluster's pod networks. `auto` keeps the installed release's, and on a
# fresh install leaves it to the agent to find them. Empty turns IPv4 off.
podCidr: auto
podCidrv6: ""

flannel:
  args:
    - --ip-masq
    - --kube-subnet-mgr

  backend: vxlan
  # Each of these is left to the backend unless it is set.
  # backendPort: 8472       # vxlan, wireguard, udp
  # mtu: 1500               # vxlan, wireguard: the underlay's
  # vni: 1                  # vxlan
  # GBP: false              # vxlan
  # directRouting: false    # vxlan, ipip
  # macPrefix: 0E-2A        # vxlan, read by Windows nodes only
  # backendPortv6: 51821    # wireguard
  # psk: ""                 # wireguard, ipsec
  # tunnelMode: separate    # wireguard
  # keepaliveInterval: 0    # wireguard

  # If true, no rule in iptables exempts traffic from masquerading.
  enableNFTables: false

  cniBinDir: /opt/cni/bin
  cniConfDir: /etc/cni/net.d
  skipCNIConfigInstallation: false
  cniConf: |
    {
      "name": "cbr0",
      "cniVersion": "1.0.0",
      "plugins": [
        {
          "type": "flannel",
          "capabilities": {"portMappings": true, "bandwidth": true},
          "delegate": {"hairpinMode": true, "isDefaultGateway": true}
        }
      ]
    }

  # Serves /healthz, /readyz and /metrics on every node. 0 turns them off.
  healthz:
    port: 8081
    livenessProbe:
      initialDelaySeconds: 10
      periodSeconds: 30
      timeoutSeconds: 10
    readinessProbe:
      periodSeconds: 5
      timeoutSeconds: 5

  resources:
    requests:
      cpu: 100m
      memory: 50Mi
  # A node that is not ready is tainted, and needs the agent to become ready.
  tolerations:
    - {operator: Exists, effect: NoSchedule}
    - {operator: Exists, effect: NoExecute}
  nodeSelector: {}

# True says that Flannel's policy add-on ran, so the upgrade goes on enforcing.
netpol:
  enabled: false
