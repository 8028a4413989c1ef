"""Feature extraction, feature statistics, the Fréchet distance and its estimator."""
