"""Sets up what lies beneath the prefix cache: host memory, stores and disaggregation."""
