"""`check` and `check_ranks`: they gather the schedules, judge them and explain the result."""
