package xtables

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// A Chain is a chain as `iptables -S` prints it.
type Chain struct {
	// Policy is empty for a chain that is not built in.
	Policy string
	Rules  []Rule
}

// A Reader returns the chains of one table by name.
type Reader func(chain string) (Chain, error)

// A Rule is the arguments that follow "-A CHAIN".
type Rule []string

// ParseChain reads the lines that `iptables -S CHAIN` prints.
func ParseChain(lines []string) Chain {
	var chain Chain
	for _, line := range lines {
		switch words := split(line); {
		case len(words) == 3 && words[0] == "-P":
			chain.Policy = words[2]
		case len(words) >= 2 && words[0] == "-A":
			chain.Rules = append(chain.Rules, words[2:])
		}
	}
	return chain
}

// split undoes iptables' quoting: double quotes, with backslashes inside.
func split(line string) []string {
	var words []string
	var word []byte
	var inWord, quoted bool
	for i := 0; i < len(line); i++ {
		switch c := line[i]; {
		case c == '"':
			inWord, quoted = true, !quoted
		case c == '\\' && quoted && i+1 < len(line):
			i++
			word = append(word, line[i])
		case c != ' ' || quoted:
			inWord, word = true, append(word, c)
		case inWord:
			words, inWord, word = append(words, string(word)), false, nil
		}
	}
	if inWord {
		words = append(words, string(word))
	}
	return words
}

func (r Rule) String() string {
	words := slices.Clone(r)
	for i, word := range words {
		if word == "" || strings.ContainsAny(word, ` "\`) {
			words[i] = strconv.Quote(word)
		}
	}
	return strings.Join(words, " ")
}

// An Option is one flag of a rule, such as "! -d 10.0.0.0/8".
type Option struct {
	Flag, Value string
	Negated     bool
}

// options returns the rule's flags up to its target, each with its first value.
func (r Rule) options() []Option {
	var options []Option
	negated := false
	for i := 0; i < len(r); i++ {
		if !strings.HasPrefix(r[i], "-") {
			negated = r[i] == "!"
			continue
		}
		option := Option{Flag: r[i], Negated: negated}
		if negated = false; i+1 < len(r) && (option.Flag == "--comment" || r[i+1] != "!" && !strings.HasPrefix(r[i+1], "-")) {
			i++
			option.Value = r[i]
		}
		if options = append(options, option); option.Flag == "-j" || option.Flag == "-g" {
			break
		}
	}
	return options
}

// Option returns a flag of the rule, or the zero Option.
func (r Rule) Option(flag string) Option {
	for _, option := range r.options() {
		if option.Flag == flag {
			return option
		}
	}
	return Option{}
}

// Range returns what the rule's -s or -d names, or zero.
func (r Rule) Range(flag string) (prefix netip.Prefix, negated bool) {
	option := r.Option(flag)
	prefix, _ = netip.ParsePrefix(option.Value)
	return prefix, option.Negated
}

// Conditions returns the flags that decide which packets the rule matches.
func (r Rule) Conditions() []Option {
	return slices.DeleteFunc(r.options(), func(o Option) bool {
		return slices.Contains([]string{"-m", "--comment", "-j", "-g"}, o.Flag)
	})
}

// Comment returns the rule's comment.
func (r Rule) Comment() string { return r.Option("--comment").Value }

// Target returns the verdict, extension or chain that the rule leads to.
func (r Rule) Target() string { return r.Option("-j").Value + r.Option("-g").Value }

// Refuses reports whether the rule's target ends a packet.
func (r Rule) Refuses() bool { return r.Target() == "DROP" || r.Target() == "REJECT" }

// Follow returns the chain that the rule leads to, if its target is one.
func (read Reader) Follow(r Rule) (chain Chain, isChain bool) {
	if target := r.Target(); target == "" || target == "ACCEPT" || target == "RETURN" || r.Refuses() {
		return Chain{}, false
	}
	// An extension such as LOG looks like a chain, and fails to list.
	chain, err := read(r.Target())
	return chain, err == nil
}

// Closes reports whether no packet gets past a rule, and those that nothing
// accepts on the way are refused. The kernel allows no loops among chains.
func (read Reader) Closes(r Rule) bool {
	if len(r.Conditions()) > 0 {
		return false
	}
	chain, _ := read.Follow(r)
	for _, inner := range chain.Rules {
		if inner.Target() == "RETURN" {
			return false
		}
		if read.Closes(inner) {
			return true
		}
	}
	return r.Refuses()
}
