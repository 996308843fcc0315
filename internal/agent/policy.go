package agent

func (a *Agent) policyStage() (stage, error) { return nil, nil }
