# A stand-in for Flannel's chart: the names, values and selector that an upgrade
# meets, and nothing else.
apiVersion: v1
name: flannel
version: v0.28.9
