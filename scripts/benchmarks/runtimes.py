"""Our networks under `torch.compile` and ONNX Runtime, beside plain PyTorch."""

import copy
import os
import tempfile
from collections.abc import Callable
from typing import Any

import fire
import onnxruntime
import torch
from common import DEVICE, SETUPS, inference_step, print_header, print_row, race, seconds, training_step
from torch import Tensor, nn


def onnx_step(network: nn.Module, batch: Tensor) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # would slow torch's turn
    exported = torch.onnx.export(network.eval(), (batch,), verbose=False).model_proto.SerializeToString()
    providers = ["CUDAExecutionProvider" if DEVICE == "cuda" else "CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(exported, options, providers)
    inputs = {"image": batch.cpu().numpy()}
    return lambda: session.run(None, inputs)


def measure(name: str, rounds: int) -> list[str]:
    torch.compiler.reset()
    network, batch = SETUPS[name].network(), SETUPS[name].batch()
    compiled = torch.compile(copy.deepcopy(network))
    steps = {"eager": training_step(network, batch), "compiled": training_step(compiled, batch)}
    first_step = seconds(steps["compiled"])
    training = race(steps, rounds)
    steps = {"eager": inference_step(network, batch), "compiled": inference_step(compiled, batch)}
    inference = race(steps | {"onnx": onnx_step(network, batch)}, rounds)
    ratios = [training["eager"] / training["compiled"]]
    ratios += [inference["eager"] / inference[other] for other in ("compiled", "onnx")]
    return [name, f"{first_step:.0f}", *(f"{ratio:.2f}×" for ratio in ratios)]


def main(*names: str, rounds: int = 5) -> None:
    print_header("Network", "Compiling, s", "Compiled training", "Compiled inference", "ONNX Runtime")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        for name in names or SETUPS:
            print_row(measure(name, rounds * (20 if name == "feret" else 1)))


if __name__ == "__main__":
    fire.Fire(main)
