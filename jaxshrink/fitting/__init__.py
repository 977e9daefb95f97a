"""From a checked problem to fits: standardise, solve, certify, and explain any failure."""
