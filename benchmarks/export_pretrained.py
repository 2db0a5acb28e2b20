"""Exports a pretrained model from Hugging Face to ONNX. Needs torch, timm and transformers.

    python benchmarks/export_pretrained.py NAME OUT.onnx [--sentences FILE.txt...]

NAME is timm/ and one of timm's names, or a key of OUTPUTS. Images are 224 pixels a side. Each text
file holds a sentence a line, and gets an .npz file of the model's inputs beside it.
"""

import argparse
from pathlib import Path

import numpy as np
import timm
import torch
import transformers

TOKENS = 48


def mean_of_tokens(result, _ids, mask):
    weights = mask[..., None].float()
    return (result.last_hidden_state * weights).sum(1) / weights.sum(1)


# How to load each model, and what to take from its result.
OUTPUTS = {
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", lambda r, _: r.logits),
    "facebook/dinov2-small": ("AutoModel", lambda r, _: r.pooler_output),
    "facebook/detr-resnet-50": (
        "AutoModelForObjectDetection",
        lambda r, _: (r.logits, r.pred_boxes),
    ),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", mean_of_tokens),
}


class Wrapped(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        loader, self.choose = OUTPUTS[name]
        self.model = getattr(transformers, loader).from_pretrained(
            name, attn_implementation="eager"
        )

    def forward(self, *inputs):
        return self.choose(self.model(*inputs), *inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("output")
    parser.add_argument("--sentences", type=Path, nargs="+", default=[])
    arguments = parser.parse_args()
    name, inputs = arguments.name, {"images": torch.randn(2, 3, 224, 224)}
    for path in arguments.sentences:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        lines = path.read_text("utf-8").splitlines()
        tokens = tokenizer(lines, padding="max_length", max_length=TOKENS, truncation=True)
        arrays = {"ids": np.array(tokens["input_ids"]), "mask": np.array(tokens["attention_mask"])}
        np.savez(path.with_suffix(".npz"), **arrays)
        inputs = {key: torch.from_numpy(array[:2]) for key, array in arrays.items()}
    is_timm = name.startswith("timm/")
    model = timm.create_model(name.removeprefix("timm/"), True) if is_timm else Wrapped(name)
    torch.onnx.export(
        model.eval(),
        tuple(inputs.values()),
        arguments.output,
        dynamo=False,
        opset_version=17,
        input_names=list(inputs),
        dynamic_axes={key: {0: "batch"} for key in inputs},
    )


if __name__ == "__main__":
    main()
