"""What the engine tells its operator: metrics, request logs, traces, status and profiles."""
