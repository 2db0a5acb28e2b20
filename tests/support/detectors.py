"""The post-processing of detectors, written with PyTorch as their libraries write it."""

import io
import warnings

import onnx
import torch
from torch import nn
from torch.nn import functional


class _Suppression(torch.autograd.Function):
    """Exports as torchvision's `nms` does. Tracing needs only some indices."""

    @staticmethod
    def forward(_, boxes, scores):
        return scores.argsort()

    @staticmethod
    def symbolic(g, boxes, scores):
        def constant(*values):
            return g.op("Constant", value_t=torch.tensor(values))

        boxes, scores = (
            g.op("Unsqueeze", boxes, constant(0)),
            g.op("Unsqueeze", scores, constant(0, 1)),
        )
        rows = g.op("NonMaxSuppression", boxes, scores, constant(2**63 - 1), constant(0.5))
        return g.op("Squeeze", g.op("Gather", rows, constant(2), axis_i=1), constant(1))


class OneStage(nn.Module):
    """From [images, 4 + classes, anchors] to [images, most, 6], one image after another."""

    def __init__(self, most, stacks=False):
        super().__init__()
        self.most, self.stacks = most, stacks

    def forward(self, x):
        boxes, scores = x.transpose(1, 2).split([4, int(x.shape[1]) - 4], 2)
        scores, classes = scores.max(2)
        result, rows = x.new_zeros(x.shape[0], self.most, 6), []
        for image in range(len(x)):
            is_sure = scores[image] > 0.25
            box, score, kind = (one[image][is_sure] for one in (boxes, scores, classes))
            apart = box / 64 + kind.view(kind.shape[0], 1).expand(kind.shape[0], 4) * 16
            kept = _Suppression.apply(apart, score)[: self.most]
            found = torch.cat([box[kept], score[kept, None], kind[kept, None].float()], 1)
            missing = (self.most - found.shape[0]) * 6
            rows.append(functional.pad(found.reshape(-1), (0, missing)).reshape(self.most, 6))
            result[image] = rows[-1]
        return torch.stack(rows) if self.stacks else result


class SetPrediction(nn.Module):
    """As DETR's relatives end: the best pairs of query and class, with their corners."""

    def forward(self, logits, boxes):
        scores, pairs = logits.flatten(1).topk(100)
        queries = (pairs / logits.shape[2]).long()
        centers, sizes = boxes.gather(1, queries[..., None].expand(-1, -1, 4)).split(2, 2)
        corners = torch.cat([centers - sizes / 2, centers + sizes / 2], 2)
        return scores, pairs - queries * logits.shape[2], corners


def exported(module, examples, open_axes=()):
    """The inputs are x0, x1 and so on."""
    file, names = io.BytesIO(), [f"x{place}" for place in range(len(examples))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        settings = {"input_names": names, "dynamic_axes": {name: dict(open_axes) for name in names}}
        tensors = tuple(map(torch.from_numpy, examples))
        torch.onnx.export(module.eval(), tensors, file, dynamo=False, opset_version=18, **settings)
    return onnx.load_from_string(file.getvalue())
