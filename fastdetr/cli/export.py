"""`fastdetr export`."""

from fastdetr.cli.options import Export
from fastdetr.data.sizing import describe
from fastdetr.weights.export import export
from fastdetr.weights.pretrained import from_pretrained


def run(options: Export) -> None:
    """Writes the model in another format, and says how its images must be prepared. It replaces nothing."""
    output = options.output
    is_free_folder = options.format == "transformers" and output.is_dir() and not any(output.iterdir())
    if output.exists() and not is_free_folder:
        raise FileExistsError(f"{output} already exists; remove it or choose another output")
    model = from_pretrained(options.weights, **options.overrides())
    export(model, options.format, output)
    print(f"wrote {output}; {describe(model.config)}")
