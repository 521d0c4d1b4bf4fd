"""`fastdetr evaluate`."""

from fastdetr.cli.options import Evaluate
from fastdetr.data import selection
from fastdetr.data.folder import DataFolder
from fastdetr.data.layout import Wanted
from fastdetr.inference.evaluate import check_classes, evaluate, wanted_by, write_report
from fastdetr.inference.predictor import Predictor
from fastdetr.training.ranks import Ranks
from fastdetr.training.run_data import record_of_weights


def run(options: Evaluate) -> None:
    """Scores a model on images that its run did not train on, prints the metrics and writes the report."""
    dataset = DataFolder(options.data, Wanted())  # first, since a wrong path should not have to wait for the weights
    options.output_dir.mkdir(parents=True, exist_ok=True)
    ranks = Ranks(options.device)
    predictor = Predictor(
        options.weights,
        device=ranks.device,
        precision=options.precision,
        batch_size=options.batch_size,
        **options.overrides(),
    )
    dataset.wanted = wanted_by(predictor.model)
    split = selection.for_evaluation(dataset, options.split, record_of_weights(options.weights, dataset))
    check_classes(split, predictor.config)
    report = evaluate(predictor, split, ranks.host_group)
    if not ranks.is_first:
        return
    write_report(report, options.output_dir)
    print(f"{'split':<16}{split.name}, {len(split)} images")
    for name, value in report.metrics.items():
        print(f"{name:<16}{value}" if isinstance(value, int) else f"{name:<16}{value:.3f}")
    print(f"wrote metrics.json, results.json and precision_recall.png to {options.output_dir}")
