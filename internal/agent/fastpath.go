package agent

func (a *Agent) fastPathStage() (stage, error) { return nil, nil }
