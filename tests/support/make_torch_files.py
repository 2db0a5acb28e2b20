"""Writes small models with PyTorch, each beside an .npz file of its own inputs and outputs.

It runs as a program, since PyTorch and TVM may not share a process.
"""

import dataclasses

import numpy as np
import torch
from torch import nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.branch = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1, groups=16, bias=False),
            nn.Hardswish(),
            nn.Conv2d(16, 16, 1),
        )
        self.head = nn.Sequential(
            nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
        )

    def forward(self, image):
        x = self.stem(image)
        return self.head(self.branch(x) + x)


def export(module, images):
    return torch.export.export(module, (images,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def write(name, module, images):
    torch.export.save(export(module, images), name)
    inputs = 2 * images  # past what was calibrated, so that saturation counts
    np.savez(f"{name}.in.npz", image=inputs.numpy())
    np.savez(f"{name}.out.npz", module(inputs).detach().numpy())


def main():
    torch.manual_seed(0)
    # The mean is over 7 by 7 pixels, since one over an even count often falls on a tie.
    images = torch.randn(6, 3, 14, 14) + torch.randn(6, 3, 1, 1)
    write("float.pt2", Classifier().eval(), images)
    torch.save(Classifier().state_dict(), "checkpoint.pt")
    for name, trained in (("post_training.pt2", False), ("trained_7_bits.pt2", True)):
        config = x86.get_default_x86_inductor_quantization_config(trained, reduce_range=trained)
        if not trained:  # the default observer searches for seconds at each tensor
            spec = dataclasses.replace(
                config.input_activation, observer_or_fake_quant_ctr=pt2e.MinMaxObserver
            )
            config = dataclasses.replace(config, input_activation=spec, output_activation=spec)
        prepare = quantize_pt2e.prepare_qat_pt2e if trained else quantize_pt2e.prepare_pt2e
        network = export(Classifier().train(trained), images).module()
        observed = prepare(network, x86.X86InductorQuantizer().set_global(config))
        observed(images)
        quantized = quantize_pt2e.convert_pt2e(observed, fold_quantize=not trained)
        write(name, pt2e.move_exported_model_to_eval(quantized), images)


if __name__ == "__main__":
    main()
