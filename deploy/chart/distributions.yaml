# The profiles of twill.distribution, and of `twill install --cluster`.
#
# cniBinDir, cniConfDir  where the runtime looks, once the built-in pod network is
#                        off, if not in /opt/cni/bin and /etc/cni/net.d
# podNetwork             the default pod network, if the cluster does not state it
# cniConf                the conflist in place of the usual one, whose flannel entry has
#                        capabilities that only twill's plugin knows
# prepare                how to turn the built-in pod network off
generic: {}
k3s:
  prepare: start the servers with --flannel-backend=none --disable-network-policy
rke2:
  prepare: >-
    set `cni: none` in /etc/rancher/rke2/config.yaml on the servers and restart them, which uninstalls
    the old network's chart, and remove its file from /etc/cni/net.d on each node
talos:
  prepare: >-
    set cluster.network.cni.name to none in the machine configuration of the control plane, or from Talos 1.14
    delete its document KubeFlannelCNIConfig
kind:
  prepare: create the cluster with networking.disableDefaultCNI set to true
k0s:
  prepare: create the cluster with spec.network.provider set to custom
microk8s:
  cniBinDir: /var/snap/microk8s/current/opt/cni/bin
  cniConfDir: /var/snap/microk8s/current/args/cni-network
  podNetwork: 10.1.0.0/16
  # Each refresh of the snap puts Flannel's plugin back. This conflist suits that too.
  cniConf: |
    {
      "name": "cbr0",
      "cniVersion": "1.0.0",
      "plugins": [
        {"type": "flannel", "delegate": {"hairpinMode": true, "isDefaultGateway": true}},
        {"type": "portmap", "capabilities": {"portMappings": true}},
        {"type": "bandwidth", "capabilities": {"bandwidth": true}}
      ]
    }
  prepare: >-
    delete the objects of /var/snap/microk8s/current/args/cni-network/cni.yaml, and on each node empty that folder, add
    --allocate-node-cidrs=true and --cluster-cidr=10.1.0.0/16 to /var/snap/microk8s/current/args/kube-controller-manager,
    and restart MicroK8s
