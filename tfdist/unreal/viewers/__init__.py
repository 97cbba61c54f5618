"""`tfdist display` and `tfdist visualize`."""
