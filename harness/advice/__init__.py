"""Help in choosing a schedule: the range test, refinement from gradient norms, and forecasts."""
