// Package priority is the one list of the places that twill takes in
// netfilter's hooks. Lower numbers run first. The order of two chains with the
// same number depends on which was added last, so none may rely on it.
package priority

// The places of the kernel and of other programs, in the IP hooks.
const (
	// Conntrack looks up a packet's connection, in prerouting and output.
	Conntrack = -200
	// DestinationNAT is iptables' and kube-proxy's, in prerouting and output.
	DestinationNAT = -100
	// Filter is iptables' filter table.
	Filter = 0
	// IPVS translates a Service's address in input. It sends a packet for
	// another host on through output, so forward never sees it.
	IPVS = 99
	// SourceNAT is iptables' and kube-proxy's, in postrouting and input.
	SourceNAT = 100
)

// twill's filter chains in the IP hooks.
const (
	// PolicySources keeps forged packets from making or changing a connection.
	PolicySources = Conntrack - 150
	// LoopbackGuard precedes conntrack, which gives localhost's own replies
	// back their loopback address.
	LoopbackGuard = Conntrack - 100
	// Forward, of the agent's table, counts a packet before the host's filter can drop it.
	Forward = Filter - 10
	// PolicyEarly follows the translation of a Service's address, except by IPVS.
	PolicyEarly = DestinationNAT + 10
	// TunnelInput follows IPVS, which may turn a Service's port into the tunnel's.
	TunnelInput = IPVS + 2
	// DNSQueries precedes conntrack too. Two queries from one socket that waited in
	// the queue with entries not yet confirmed would clash, and one would be dropped.
	DNSQueries = Conntrack - 50
	// DNSAnswers follows the translation that gives an answer its Service's address.
	DNSAnswers = SourceNAT + 20
	// PolicyEgress follows every translation of a destination.
	PolicyEgress = SourceNAT + 10
	// PolicyIngress replaces the stamp that PolicyEgress reads.
	PolicyIngress = PolicyEgress + 1
)

// twill's NAT chains. The kernel runs all NAT chains together, at
// DestinationNAT or SourceNAT, so these numbers only order them among
// themselves. The first chain that translates a connection is the last to run.
const (
	// HostPorts follows kube-proxy, so that a host port never hides a Service.
	HostPorts = DestinationNAT + 1
	// TunnelNAT keeps kube-proxy from masquerading the tunnel's own packets.
	TunnelNAT = SourceNAT - 10
	// PluginExemptions is the agent's. It keeps what iptables has exempted from the next.
	PluginExemptions = SourceNAT + 1
	// PluginMasquerade is the CNI plugin's, for host ports and ipMasq.
	PluginMasquerade = SourceNAT + 2
	// Masquerade is the agent's, and takes what no other chain has translated.
	Masquerade = SourceNAT + 10
)

// The places in the bridge hooks.
const (
	// BridgeNetfilter is where br_netfilter shows a frame to the IP hooks.
	BridgeNetfilter = 0
	// MACGuard is the CNI plugin's macspoofchk.
	MACGuard = BridgeNetfilter - 300
	// PolicyBridge checks addresses before the IP hooks rely on them.
	PolicyBridge = BridgeNetfilter - 200
)
