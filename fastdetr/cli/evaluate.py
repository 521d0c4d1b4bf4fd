from fastdetr.cli.options import Evaluate
from fastdetr.data.folder import DataFolder, check
from fastdetr.data.layout import Wanted
from fastdetr.inference.evaluate import evaluate, write_report
from fastdetr.inference.predictor import Predictor
from fastdetr.training.ranks import Ranks


def run(options: Evaluate) -> None:
    DataFolder(options.data, Wanted())  # a wrong path should not have to wait for the weights
    options.output_dir.mkdir(parents=True, exist_ok=True)
    ranks = Ranks(options.device)
    predictor = Predictor(
        options.weights,
        device=ranks.device,
        precision=options.precision,
        batch_size=options.batch_size,
        **options.overrides(),
    )
    config = predictor.config
    wanted = Wanted(config.architecture.startswith("letr"), config.masks, config.stuff_classes is not None)
    split = DataFolder(options.data, wanted).read(options.split, "val", "test")
    check(split)
    report = evaluate(predictor, split, ranks.host_group)
    if ranks.is_first:
        write_report(report, options.output_dir)
        print("\n".join(f"{name:<16}{value:.3f}" for name, value in report.metrics.items() if name != "max_detections"))
        print(f"wrote metrics.json, results.json and precision_recall.png to {options.output_dir}")
