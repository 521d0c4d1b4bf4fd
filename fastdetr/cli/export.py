"""`fastdetr export`."""

from fastdetr.cli.options import Export
from fastdetr.data.sizing import describe
from fastdetr.weights import onnx_format, original, transformers_format
from fastdetr.weights.pretrained import from_pretrained

_WRITERS = {"onnx": onnx_format.write, "transformers": transformers_format.write, "detr": original.write}


def run(options: Export) -> None:
    """Writes the model in another format, and says how its images must be prepared. It replaces nothing."""
    output = options.output
    is_free_folder = options.format == "transformers" and output.is_dir() and not any(output.iterdir())
    if output.exists() and not is_free_folder:
        raise FileExistsError(f"{output} already exists; remove it or choose another output")
    model = from_pretrained(options.weights, **options.overrides())
    _WRITERS[options.format](model, output)
    print(f"wrote {output}; {describe(model.config)}")
