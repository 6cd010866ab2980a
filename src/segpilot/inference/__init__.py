"""From a scan to its mask: the Predictor, the sliding window, and back to the scan's grid."""
