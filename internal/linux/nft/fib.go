package nft

import "github.com/google/nftables/expr"

// RoutedBack matches a packet that came in by the link to which the node routes its source.
var RoutedBack = Raw("fib saddr . iif oif != 0",
	&expr.Fib{Register: register, FlagSADDR: true, FlagIIF: true, ResultOIF: true},
	&expr.Cmp{Op: expr.CmpOpNeq, Register: register, Data: make([]byte, 4)})
