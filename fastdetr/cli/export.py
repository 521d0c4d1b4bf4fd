from fastdetr.cli.options import Export
from fastdetr.weights import onnx_format, original, transformers_format
from fastdetr.weights.pretrained import from_pretrained

_WRITERS = {"onnx": onnx_format.write, "transformers": transformers_format.write, "detr": original.write}


def run(options: Export) -> None:
    output = options.output
    if output.is_file() or (output.is_dir() and (options.format != "transformers" or any(output.iterdir()))):
        raise FileExistsError(f"{output} already exists; remove it or choose another output")
    _WRITERS[options.format](from_pretrained(options.weights, **options.overrides()), output)
    print(f"wrote {output}")
