"""ONNX on tract."""

import json

from serve import InEnvironment, serve


def compile(folder):
    import tract

    manifest = json.loads((folder / "manifest.json").read_text())
    if any(spec["dtype"] == "bfloat16" for spec in (*manifest["inputs"], *manifest["outputs"])):
        raise NotImplementedError("tract has no bfloat16")
    try:
        model = tract.onnx().load(str(folder / "model.onnx")).into_model().into_runnable()
    except tract.TractError as error:
        if "Unimplemented" in str(error):
            raise NotImplementedError(str(error)) from None
        raise
    return lambda arrays: [result.to_numpy().copy() for result in model.run(arrays)]


runtime = InEnvironment(__file__)

if __name__ == "__main__":
    serve(compile)
