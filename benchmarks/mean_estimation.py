"""The mean estimation of Kairouz et al. 2021, with noise from the clients.

Run `python -m benchmarks.mean_estimation`. Each client has a point on a sphere, drawn
anew in each round. The figure is the mean squared error over that of the analytic
Gaussian mechanism, which has a trusted server and sends floats.

Ours is measured from the eleventh round on, with any round that gave no update. The
paper's recipe runs in NumPy: it pads to a power of two, and sizes the ring for k
standard deviations of n identical vectors. Its discrete Gaussians are drawn as rounded
continuous ones, and get the same Rényi accounting as our noise.
"""

import math

import dp_accounting
import numpy as np
import scipy.linalg
import scipy.optimize
import tensorflow_federated as tff
from tabulate import tabulate

import tff_secagg as sa

SIZE, RADIUS, DELTA = 250, 10.0, 1e-5
GRID = (100, 10), (100, 16), (1000, 12)  # Clients and bits.
EPSILONS = 1, 2, 3, 4, 6
SETTLING_ROUNDS, ROUNDS = 10, 100


def points(random, clients):
    normal = random.standard_normal((clients, SIZE))
    return RADIUS * normal / np.linalg.norm(normal, axis=1, keepdims=True)


def ours(random, clients, bits, multiplier):
    """Return the mean squared error, and how many rounds wrapped."""
    mean = sa.distributed_private_mean(multiplier, clients, clip=RADIUS, wire_bits=bits)
    process = mean.create(tff.TensorType(np.float32, [SIZE]))
    errors, wrapped = [], 0
    with sa.simulate():
        state = process.initialize()
        for _ in range(SETTLING_ROUNDS + ROUNDS):
            values = points(random, clients)
            output = process.next(state, list(values.astype(np.float32)))
            errors.append(np.mean((output.result - values.mean(0)) ** 2))
            state, wrapped = output.state, wrapped + output.measurements["wrapped"]
    return np.mean(errors[SETTLING_ROUNDS:]), wrapped


def papers_recipe(random, clients, bits, multiplier, k):
    """Return the mean squared error, or NaN if no step fits the ring."""
    length = 1 << (SIZE - 1).bit_length()

    def squared_sensitivity(scale):
        return scale**2 + length / 4 + scale + math.sqrt(length) / 2

    def excess(scale):
        variance = (scale * clients) ** 2 / length + clients / 4
        variance += multiplier**2 * squared_sensitivity(scale)
        return 2 * k * math.sqrt(variance) - 2**bits

    if excess(0) >= 0:
        return math.nan
    scale = scipy.optimize.brentq(excess, 0, 2**bits)
    limit = squared_sensitivity(scale)
    hadamard = scipy.linalg.hadamard(length)[:SIZE] / math.sqrt(length)
    errors = []
    for _ in range(ROUNDS):
        values = points(random, clients)
        rotation = random.choice([-1, 1], (SIZE, 1)) * hadamard
        scaled = values @ rotation * (scale / RADIUS)
        rounded, again = np.empty_like(scaled), np.ones(clients, bool)
        while again.any():
            rounded[again] = np.floor(
                scaled[again] + random.random(scaled[again].shape)
            )
            again = (rounded**2).sum(1) > limit
        noise = random.normal(0, multiplier * math.sqrt(limit / clients), scaled.shape)
        total = (rounded + np.rint(noise)).sum(0)
        total = (total + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
        estimate = rotation @ total * (RADIUS / scale / clients)
        errors.append(np.mean((estimate - values.mean(0)) ** 2))
    return np.mean(errors)


def main():
    random, rows = np.random.default_rng(0), []
    for clients, bits in GRID:
        for epsilon in EPSILONS:
            analytic = dp_accounting.get_sigma_gaussian(epsilon, DELTA)
            floor = (analytic * RADIUS / clients) ** 2
            multiplier = sa.noise_for_epsilon(epsilon, 1, DELTA, distributed=True)
            error, wrapped = ours(random, clients, bits, multiplier)
            theirs = [
                papers_recipe(random, clients, bits, multiplier, k) / floor
                for k in (2, 4)
            ]
            renyi = (multiplier / analytic) ** 2
            rows.append(
                [clients, bits, epsilon, error / floor, wrapped, *theirs, renyi]
            )
    headers = "clients", "bits", "ε", "ours", "wrapped", "k = 2", "k = 4", "Rényi alone"
    print(tabulate(rows, headers, floatfmt=".2f"))


if __name__ == "__main__":
    main()
