package subnet

// MovedFrom reports whether a claim gives up an address of an earlier one. A
// store then connects anew: a connection from a lost address dies in silence.
func (c Claim) MovedFrom(earlier Claim) bool {
	for family, endpoint := range earlier.Endpoints {
		if endpoint.PublicIP.IsValid() && endpoint.PublicIP != c.Endpoints[family].PublicIP {
			return true
		}
	}
	return false
}
