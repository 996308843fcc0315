package agent

func (a *Agent) firewallStage() (stage, error) { return nil, nil }
