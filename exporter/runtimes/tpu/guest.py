"""Runs in the toolchain's own Python 3.10, where nothing of this package can be imported.

Requests and replies are lines of JSON on two pipes, and tensors are files of float32. Each module is opened
in a fork, because TPU-MLIR keeps the current module in global variables.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import resource
import signal
import sys
from collections.abc import Callable
from typing import IO, Any

import numpy as np

_PR_SET_PDEATHSIG = 1
Tensors = dict[str, np.ndarray]
Model = Callable[[Tensors, dict[str, Any]], tuple[list[np.ndarray], dict[str, Any]]]


def interpreter(request: dict[str, Any]) -> Model:
    import pymlir

    pymlir.set_mem_mode("force_value_mem")
    module = pymlir.module()
    module.load(request["file"])

    def run(inputs: Tensors, call: dict[str, Any]) -> tuple[list[np.ndarray], dict[str, Any]]:
        for name, array in inputs.items():
            module.set_tensor(name, array, list(array.shape))
        module.invoke()
        sizes = {name: float(np.abs(module.get_tensor(name)).max()) for name in call["watched"]}
        return [module.get_tensor(name) for name in call["outputs"]], sizes

    return run


def simulator(request: dict[str, Any]) -> Model:
    model = importlib.import_module(request["library"]).Model(request["file"], 0, "")
    net = model.Net(model.networks[0])

    def run(
        inputs: Tensors, call: dict[str, Any], keep: Any = model
    ) -> tuple[list[np.ndarray], dict[str, Any]]:
        for port in net.inputs:
            port.data[...] = inputs[port.name].reshape(port.data.shape)
        # Plain forward() gives garbage on bm1690.
        net.forward_dynamic([port.data.shape for port in net.inputs])
        return [np.array(port.data) for port in net.outputs], {}

    return run


def serve(request: dict[str, Any], requests: IO[bytes], replies: IO[bytes]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.chdir(request["folder"])
    model = {"interpreter": interpreter, "simulator": simulator}[request["kind"]](request)
    replies.write(b"{}\n")
    while requests.readline() == b"run\n":
        with open("call.json") as text:
            call = json.load(text)
        with open("inputs.bin", "rb") as file:
            inputs = {
                name: np.fromfile(file, np.float32, int(np.prod(shape))).reshape(shape)
                for name, shape in call["inputs"]
            }
        results, sizes = model(inputs, call)
        with open("outputs.bin", "wb") as file:
            for result in results:
                np.asarray(result, np.float32).tofile(file)
        counts = [result.size for result in results]
        replies.write(json.dumps({"counts": counts, "sizes": sizes}).encode() + b"\n")


def main(incoming: int, outgoing: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Unbuffered, so that a fork reads only its own lines.
    with open(incoming, "rb", 0) as requests, open(outgoing, "wb", 0) as replies:
        while line := requests.readline():
            request = json.loads(line)
            importlib.import_module(request["library"])
            if (child := os.fork()) == 0:
                serve(request, requests, replies)
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if status < 0:
                os.kill(os.getpid(), -status)
            if status:
                os._exit(abs(status))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
