"""Buy-again and TIFU-KNN (Hu et al., 2020). Both are tuned on the answers, which favours them."""

import itertools

import numpy as np
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

from scripts.benchmarks.next_basket.datasets import select_top

TUNING_ORDERS, REFRESH_COUNT = 6_000, 12
BUY_AGAIN_GRID = {"half_life_days": (22, 45, 90, 180, np.inf), "prior_orders": (1, 4, 16, 64)}
TIFU_GRID = {
    "group_count": (3, 7),
    "basket_decay": (0.9, 0.97, 1.0),
    "group_decay": (0.5, 0.7, 1.0),
    "neighbour_count": (100, 300, 900),
    "own_weight": (0.1, 0.3, 0.5, 0.7, 0.9),
}


class PeerRunner:
    """A customer's own history is always current. The rest is refreshed REFRESH_COUNT times."""

    def __init__(self, dataset):
        self._dataset, self._baskets = dataset, dataset.baskets
        orders = np.argsort(dataset.customers, kind="stable")
        self._histories = np.split(orders, np.cumsum(np.bincount(dataset.customers))[:-1])

    def _iter_periods(self, orders):
        """Yield the number of learned orders, and the orders that are predicted from those."""
        test_orders = self._dataset.test_orders
        for period in np.array_split(
            test_orders, REFRESH_COUNT if self._dataset.learns_test_orders else 1
        ):
            yield period[0], orders[(period[0] <= orders) & (orders <= period[-1])]

    def _list_history(self, order):
        history = self._histories[self._dataset.customers[order]]
        return history[: np.searchsorted(history, order)]

    def _sum_baskets(self, orders, weights):
        bounds, columns = self._baskets.indptr, self._baskets.indices
        sizes = bounds[orders + 1] - bounds[orders]
        cells = np.arange(sizes.sum()) + np.repeat(bounds[orders] - (sizes.cumsum() - sizes), sizes)
        return np.bincount(columns[cells], np.repeat(weights, sizes), self._baskets.shape[1])

    def rank_buy_again(self, orders, half_life_days, prior_orders):
        times, rankings = self._dataset.times / 86_400 / half_life_days, []
        for end, period in self._iter_periods(orders):
            weights = 2 ** (times[:end] - times[end])
            prior = prior_orders * (weights @ self._baskets[:end]) / weights.sum()
            for order in period:
                history = self._list_history(order)
                counts = self._sum_baskets(history, 2 ** (times[history] - times[order]))
                rankings.append(select_top(counts + prior))
        return np.array(rankings)

    def rank_tifu(
        self, orders, group_count, basket_decay, group_decay, neighbour_count, own_weight
    ):
        def compute_weights(count):
            """The mean of the decayed groups of baskets, each the mean of its decayed baskets."""
            groups = np.arange(count) * min(group_count, count) // max(count, 1)
            sizes = np.bincount(groups)
            ages = sizes.cumsum()[groups] - 1 - np.arange(count)
            group_ages = len(sizes) - 1 - groups
            return basket_decay**ages / sizes[groups] * group_decay**group_ages / max(len(sizes), 1)

        weights = [compute_weights(count) for count in range(max(map(len, self._histories)) + 1)]
        rankings = []
        for end, period in self._iter_periods(orders):
            histories = [history[history < end] for history in self._histories]
            bounds = np.cumsum([0, *map(len, histories)])
            cells = np.concatenate([weights[len(h)] for h in histories]), np.concatenate(histories)
            vectors = (
                sparse.csr_array((*cells, bounds), (len(histories), self._baskets.shape[0]))
                @ self._baskets
            )
            vectors = vectors.toarray() if vectors.shape[1] < 1_000 else vectors
            active = vectors[np.diff(bounds) > 0]
            customers, rows = np.unique(self._dataset.customers[period], return_inverse=True)
            count = min(neighbour_count + 1, active.shape[0])
            graph = (
                NearestNeighbors(algorithm="brute")
                .fit(active)
                .kneighbors_graph(vectors[customers], count)
            )
            means = sparse.csr_array(graph @ active / count)
            for order, row in zip(period, rows, strict=True):
                history, cells = self._list_history(order), slice(*means.indptr[row : row + 2])
                scores = own_weight * self._sum_baskets(history, weights[len(history)])
                scores[means.indices[cells]] += (1 - own_weight) * means.data[cells]
                rankings.append(select_top(scores))
        return np.array(rankings)


def tune_peers(dataset):
    """Return each peer's rankings, with the settings that coordinate descent finds best."""
    runner, rankings = PeerRunner(dataset), {}
    orders = dataset.test_orders[:: -(-len(dataset.test_orders) // TUNING_ORDERS)]
    for name, rank, grid in (
        ("buy-again", runner.rank_buy_again, BUY_AGAIN_GRID),
        ("TIFU-KNN", runner.rank_tifu, TIFU_GRID),
    ):
        best, results = {key: values[len(values) // 2] for key, values in grid.items()}, {}
        for key in itertools.islice(itertools.cycle(reversed(grid)), len(grid) + 1):
            trials = [tuple((best | {key: value}).values()) for value in grid[key]]
            for trial in set(trials) - results.keys():
                results[trial] = (
                    dataset.measure_rankings(rank(orders, *trial), orders).mean(axis=0).sum()
                )
            best = dict(zip(grid, max(trials, key=results.get), strict=True))
        settings = ", ".join(f"{key} {value}" for key, value in best.items())
        rankings[f"{name} ({settings})"] = rank(dataset.test_orders, **best)
    return rankings
