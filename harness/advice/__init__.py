"""Help in choosing a schedule: the range test, and schedules derived from gradient norms."""
