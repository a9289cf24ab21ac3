"""ONNX on Apache TVM, through Relax and LLVM."""

from serve import InEnvironment, serve


def compile(folder):
    import onnx
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx

    try:
        module = from_onnx(onnx.load(folder / "model.onnx"))
    except tvm.error.OpNotImplemented as error:
        raise NotImplementedError(str(error)) from None
    module = relax.transform.DecomposeOpsForInference()(module)
    machine = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())

    def run(arrays):
        results = machine["main"](*map(tvm.runtime.tensor, arrays))
        return [to_numpy(each) for each in (results if isinstance(results, tvm.ir.Array) else [results])]

    return run


def to_numpy(result):
    """Relax gives the result of Shape as a tuple."""
    import numpy as np

    return result.numpy() if hasattr(result, "numpy") else np.array(result, np.int64)


runtime = InEnvironment(__file__)

if __name__ == "__main__":
    serve(compile)
