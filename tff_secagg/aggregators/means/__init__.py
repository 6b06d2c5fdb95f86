"""The mean: weights, and the division of a secure sum by their total."""
