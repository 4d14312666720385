"""Our networks under `torch.compile` and ONNX Runtime, beside plain PyTorch."""

import copy

import fire
import onnxruntime
import torch
from common import SETUPS, inference_step, print_header, print_row, race, seconds, training_step


def measure(name: str, rounds: int) -> list[str]:
    network, batch = SETUPS[name].network(), SETUPS[name].batch()
    compiled = training_step(torch.compile(copy.deepcopy(network)), batch)
    compiling = seconds(compiled)
    training = race({"eager": training_step(network, batch), "compiled": compiled}, rounds)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # would slow torch's turn
    exported = torch.onnx.export(network.eval(), (batch,), verbose=False).model_proto.SerializeToString()
    session, inputs = onnxruntime.InferenceSession(exported, options), {"image": batch.cpu().numpy()}
    inference = race(
        {"eager": inference_step(network, batch), "onnx": lambda: session.run(None, inputs)}, rounds
    )
    speedups = training["eager"] / training["compiled"], inference["eager"] / inference["onnx"]
    return [name, f"{speedups[0]:.2f}×", f"{compiling:.0f}", f"{speedups[1]:.2f}×"]


def main(*names: str, rounds: int = 5) -> None:
    print_header("Network", "Training speed, compiled", "Compiling, s", "Inference speed, ONNX Runtime")
    for name in names or SETUPS:
        print_row(measure(name, rounds))


if __name__ == "__main__":
    fire.Fire(main)
