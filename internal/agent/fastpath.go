package agent

func (a *Agent) fastPathStage() (stage, error) { return nil, nil }

// FastPathOptions configures the fast path.
type FastPathOptions struct{ Enabled bool }
