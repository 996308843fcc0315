podCidr: 10.244.0.0/16
flannel:
  image: {repository: flannel.invalid/flannel, tag: v0.28.9}
  args: [--ip-masq, --kube-subnet-mgr]
  backend: vxlan
  cniConf: '{"name": "cbr0", "cniVersion": "0.3.1", "plugins": [{"type": "flannel"}]}'
netpol:
  enabled: false
selector:
  app: flannel
