"""Assignment problems of every kind, and SciPy's verdict on a solution."""

import numpy as np
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

KINDS = {
    "uniform": lambda rng, shape: rng.random(shape),
    "signed": lambda rng, shape: rng.normal(0, 1e3, shape),
    "few values": lambda rng, shape: rng.integers(3, size=shape).astype(float),
    "all equal": lambda rng, shape: np.full(shape, 0.3),
    "near 1e30": lambda rng, shape: 1e30 * (1 + rng.random(shape)),
    "1e-7 apart": lambda rng, shape: 1 + 1.2e-7 * rng.integers(8, size=shape),
    "near-identical queries": lambda rng, shape: (
        rng.random(shape[1]) + 1e-4 * np.outer(rng.normal(size=shape[0]), rng.normal(size=shape[1]))
    ),
    "product": lambda rng, shape: np.outer(rng.random(shape[0]), rng.random(shape[1])),
    "forbidden pairs": lambda rng, shape: np.where(rng.random(shape) < rng.random(), np.inf, rng.random(shape)),
    "1e30 for forbidden": lambda rng, shape: np.where(rng.random(shape) < rng.random(), 1e30, rng.random(shape)),
}


@st.composite
def batches(draw, largest):
    """Costs [3, Q, T] with NaN past each count, and the counts."""
    queries = draw(st.integers(1, largest))
    capacity = draw(st.just(queries) | st.integers(1, largest))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    return ragged(
        rng, draw(st.sampled_from(list(KINDS))), queries, capacity, draw(st.sampled_from([np.float32, np.float64]))
    )


def ragged(rng, kind, queries, capacity, dtype=np.float32):
    cost = np.stack([KINDS[kind](rng, (queries, capacity)) for _ in range(3)]).astype(dtype)
    counts = np.array([capacity, *rng.integers(capacity + 1, size=2)])
    return np.where(np.arange(capacity) < counts[:, None, None], cost, dtype("nan")), counts


def assert_optimal(cost, counts, query_of_target, status):
    for matrix, count, chosen, verdict in zip(
        np.asarray(cost, float), counts, np.asarray(query_of_target), np.asarray(status), strict=True
    ):
        try:
            best = matrix[linear_sum_assignment(matrix[:, :count])]
        except ValueError:
            assert verdict == 2 and (chosen == -1).all()
            continue
        (matched,) = np.nonzero(chosen >= 0)
        assert verdict == 0 and (matched < count).all()
        assert len(set(chosen[matched])) == len(matched) == len(best)
        assert abs(matrix[chosen[matched], matched].sum() - best.sum()) <= 1e-12 * np.abs(best).sum()
