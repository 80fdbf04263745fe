"""Next-basket prediction against buy-again, TIFU-KNN and LightGBM, with audiences and speed."""

from scripts.benchmarks.harness import print_header, print_row
from scripts.benchmarks.next_basket import audiences, classic_peers, speed
from scripts.benchmarks.next_basket.datasets import load_complete_journey, load_dataset
from scripts.benchmarks.next_basket.product import predict_orders
from streamnb.evaluation.placements import PLACEMENTS


def run_benchmark(harness):
    datasets = [load_complete_journey(harness), *map(load_dataset, harness.options.data)]
    for dataset in (item for item in datasets if harness.is_selected(item.name)):
        print(f"\n### {dataset.name}: {len(dataset.test_orders):,} orders")
        speed.measure_speed(dataset)
        if dataset.learns_test_orders:
            audiences.compare_audiences(dataset)
        rankings, placements = predict_orders(dataset)
        rankings = rankings | classic_peers.tune_peers(dataset)
        print_header("scorer | order hit@1 | recall@10 | NDCG@10 | basket's lead in hit@1, points")
        own_hits = dataset.measure_rankings(rankings["basket"], dataset.test_orders)[:, 0]
        for name, ranking in rankings.items():
            measures = dataset.measure_rankings(ranking, dataset.test_orders)
            lead, margin = dataset.estimate_mean(100 * (own_hits - measures[:, 0]))
            hit, recall, ndcg = measures.mean(axis=0)
            lead_text = "" if name == "basket" else f"{lead:.2f} ± {margin:.2f}"
            print_row(name, f"{hit:.2%}", f"{recall:.4f}", f"{ndcg:.4f}", lead_text)
        print_header("order hit@1 | basket | blend | buy-again | popularity | calibration error")
        for key, figures in placements.items():
            if figures["basket"].scored:
                hits = (f"{item.hit_at_1:.1%}" for item in figures.values())
                print_row(PLACEMENTS[key], *hits, f"{figures['basket'].calibration_error:.1%}")
