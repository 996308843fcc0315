package agent

func (a *Agent) hostPortStage() (stage, error) { return nil, nil }
