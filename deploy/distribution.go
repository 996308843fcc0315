package deploy

import (
	_ "embed"

	"sigs.k8s.io/yaml"
)

//go:embed chart/distributions.yaml
var distributions []byte

// A Distribution is what sets one kind of cluster apart. The chart's
// distributions.yaml describes its fields.
type Distribution struct {
	CNIBinDir, CNIConfDir, CNIConf, PodNetwork, Prepare string
}

// Distributions returns the profiles by name.
func Distributions() (profiles map[string]Distribution) {
	if err := yaml.UnmarshalStrict(distributions, &profiles); err != nil {
		panic(err) // It is built in.
	}
	return profiles
}
