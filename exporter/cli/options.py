"""The options that commands share. Each group reaches a command as one object."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from exporter.artifact.mesh import describe_mesh
from exporter.compiler.options import PLANS, RECIPES, ExportOptions
from exporter.errors import RuntimeUnavailable, UsageError
from exporter.runtimes import BUILT_IN, RUNTIME_PRECISIONS, get_runtime
from exporter.targets import TARGET_NAMES, format_of

if TYPE_CHECKING:
    from exporter.artifact.generation import GeneratorParts
    from exporter.compiler.stages import Stages
    from exporter.execution.program import Program
    from exporter.frontend.capture import Captured
    from exporter.frontend.capture.entries import Example
    from exporter.frontend.modelfile import ModelFile
    from exporter.runtimes.base import Runtime

Decorator = Callable[[Callable[..., Any]], Any]


def subcommand(**settings: Any) -> Decorator:
    """Makes a command of a function that takes the Terminal first. Every command has --json and --debug."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        context = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
        command = click.command(context_settings=context, **settings)(click.pass_obj(function))
        for flag, text in (
            ("--json", "Print the result as JSON."),
            ("--debug", "Show the whole traceback of an error."),
        ):
            command.params.append(click.Option([flag], is_flag=True, expose_value=False, help=text))
        return command

    return decorate


def spelled_options(*only: str, without: Collection[str] = ()) -> list[str]:
    """The words that give the running command's arguments, or just those named, to another command."""
    context = click.get_current_context()
    words = []
    for parameter in context.command.params:
        name = parameter.name or ""
        is_given = context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
        if is_given and name in context.params and name not in without and (name in only or not only):
            value = context.params[name]
            flag = [max(parameter.opts, key=len)] if isinstance(parameter, click.Option) else []
            value = describe_mesh(value) if name == "mesh" else value
            items = (
                [f"{key}={setting}" for key, setting in value.items()] if isinstance(value, dict) else value
            )
            for item in items if isinstance(items, (list, tuple)) else [items]:
                words += flag if item is True else [*flag, str(item)]
    return words


def _group(name: str, kind: Any, *parameters: Decorator, fields: Collection[str] = ()) -> Decorator:
    """Adds the parameters to a command, and hands it their values as one `kind`, called `name`.

    `kind` is a dataclass, or a function that takes the `fields`.
    """
    fields = fields or [field.name for field in dataclasses.fields(kind)]

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def gather(*args: Any, **values: Any) -> Any:
            group = kind(**{field: values.pop(field) for field in fields})
            return function(*args, **values, **{name: group})

        return functools.reduce(lambda inner, parameter: parameter(inner), reversed(parameters), gather)

    return decorate


@dataclass(frozen=True)
class Source:
    """Which model, on which inputs."""

    model: str
    inputs: tuple[str, ...]
    dynamic: tuple[str, ...]
    weights: str | None
    eval_mode: bool
    seed: int
    calibration: str | None

    def load(self, mode: Mode, options: ExportOptions) -> ModelFile:
        """The file stays active until the command ends. Its model is quantised if the options say so."""
        from exporter._support.progress import announce

        announce("importing PyTorch")
        from exporter.frontend.modelfile import load_model_file

        values = dataclasses.asdict(self)
        del values["calibration"]
        file = load_model_file(values.pop("model"), **values, generates=mode.generate)
        click.get_current_context().with_resource(file.active())
        if mode.generate:  # transformers generates without gradients.
            import torch

            click.get_current_context().with_resource(torch.no_grad())
        if options.quantize or self.calibration:
            from .quantizing import quantize_file

            quantize_file(file, mode, options, self.calibration)
        return file


source_options = _group(
    "source",
    Source,
    click.argument("model", metavar="MODEL"),
    click.option(
        "--input", "inputs", multiple=True, metavar="[NAME=]SHAPE[:DTYPE]",
        help="A random example input, as in 2x3x224x224:f32 or ids=1x16:i64:0..999. Repeatable.",
    ),
    click.option(
        "--dynamic", multiple=True, metavar="INPUT:AXIS=NAME",
        help="Make an input's axis dynamic, as in x:0=batch or x:0=batch:1..64,1=length. Repeatable.",
    ),
    click.option(
        "--weights", metavar="PATH[:KEY]",
        help="Load a checkpoint, a shard index or a save_pretrained folder. KEY picks a state dict in it.",
    ),
    click.option(
        "--calibration", metavar="FILE",
        help="With --quantize int8: an .npz or .npy file with many rows of each input, to calibrate on.",
    ),
    click.option("--eval", "eval_mode", is_flag=True, help="Call model.eval() before the export."),
    click.option(
        "--seed", type=click.IntRange(0, 2**31), default=0, metavar="N",
        help="Seeds random weights, inputs, cotangents and dropout.  [default: 0]",
    ),
)  # fmt: skip


@dataclass(frozen=True)
class Mode:
    """What is computed: the model's outputs, its gradients too, a whole training step, or generation."""

    gradients: bool
    train: bool
    clip_grad_norm: float | None
    clip_grad_value: float | None
    autocast: str | None
    loss_scale: float
    accumulate: int | None
    trust_exported_program: bool
    generate: bool
    max_length: int | None
    batch_size: int | None
    chunk: int | None
    max_source_length: int | None

    def __post_init__(self) -> None:
        if self.generate and self.kind != "forward":
            raise UsageError("--generate cannot be used with --gradients or --train")
        for name in ("max_length", "batch_size", "chunk", "max_source_length"):
            if getattr(self, name) is not None and not self.generate:
                raise UsageError(f"--{name.replace('_', '-')} needs --generate")
        for name in ("clip_grad_norm", "clip_grad_value", "autocast", "accumulate"):
            if getattr(self, name) is not None and not self.train:
                raise UsageError(f"--{name.replace('_', '-')} needs --train")
        if self.loss_scale != 1 and self.kind == "forward":
            raise UsageError("--loss-scale needs --gradients or --train")

    @property
    def kind(self) -> str:
        return "train_step" if self.train else "gradients" if self.gradients else "forward"

    def training(self, file: ModelFile) -> dict[str, Any]:
        """The keywords that a training step adds to its export and to its check."""
        if not self.train:
            return {}
        if file.optimizer is None:
            raise UsageError(f"--train needs `optimizer` in {file.path.name}")
        if file.loss_fn is not None and file.example_labels is None:
            raise UsageError(f"{file.path.name} has a `loss_fn`, so --train needs `example_labels` too")
        return {"loss_fn": file.loss_fn, "optimizer": file.optimizer, "labels": file.example_labels}

    def has_entries(self, file: ModelFile) -> bool:
        return self.generate or file.entries is not None

    def entries(self, file: ModelFile) -> tuple[dict[str, Example], GeneratorParts | None]:
        from exporter.frontend.capture.entries import examples_of

        if not self.generate:
            if self.kind != "forward":
                raise UsageError("`example_entries` are forward calls; leave out --gradients and --train")
            return examples_of(file.model, file.entries, file.dynamic_shapes), None
        if file.dynamic_shapes is not None:
            raise UsageError("a generator has fixed sizes; give --max-length in place of dynamic sizes")
        from exporter.frontend.generation import Sizes, plan_generator, text_files

        files = {} if file.tokenizer is None else text_files(file.tokenizer)
        sizes = Sizes(self.max_length, self.batch_size or 1, self.chunk, self.max_source_length)
        plan = plan_generator(file.model, sizes)
        return plan.examples, plan.parts(files)

    def stages(self, file: ModelFile, options: ExportOptions) -> Stages:
        """Of a model with one function, or of one of its entries."""
        from exporter.compiler.stages import Stages

        return Stages(self._capture(file, options), with_sharding_of(file, options), file.shared_state)

    def _capture(self, file: ModelFile, options: ExportOptions) -> Captured:
        from exporter.api import require_trust
        from exporter.frontend.capture import capture_forward, capture_gradients
        from exporter.frontend.capture.entries import Example, capture_entry
        from exporter.frontend.capture.training import StepSettings, capture_train_step

        if file.shared_state is not None:
            example = Example(file.model, file.args, file.kwargs, file.dynamic_shapes)
            return capture_entry(example, file.shared_state, options.assume_example_path)
        if self.kind != "forward":
            require_trust(file.model, self.trust_exported_program, "--trust-exported-program")
        call: dict[str, Any] = {
            "args": file.args,
            "kwargs": file.kwargs,
            "dynamic_shapes": file.dynamic_shapes,
        }
        call["assume_example_path"] = options.assume_example_path
        if self.train:
            limits = self.clip_grad_norm, self.clip_grad_value
            settings = StepSettings(
                *limits, self.autocast, self.gradients, self.loss_scale, self.accumulate or 1
            )
            return capture_train_step(file.model, **self.training(file), **call, settings=settings)
        if self.gradients:
            return capture_gradients(file.model, **call, loss_scale=self.loss_scale)
        return capture_forward(file.model, **call)

    def export(self, file: ModelFile, options: ExportOptions) -> Program:
        from exporter.compiler.stages import collector_paused
        from exporter.execution.program import Program

        with collector_paused():
            return Program.of(self.stages(file, options))


mode_options = _group(
    "mode",
    Mode,
    click.option("--gradients", is_flag=True, help="Also compute the gradients of the parameters."),
    click.option("--train", is_flag=True, help="Export a training step: loss, backward and update."),
    click.option(
        "--clip-grad-norm", type=float, metavar="X",
        help="With --train: clip the gradients' total norm to X.",
    ),
    click.option(
        "--clip-grad-value", type=float, metavar="X",
        help="With --train: clip each gradient element to [-X, X].",
    ),
    click.option(
        "--autocast", type=click.Choice(["bfloat16", "float16"]),
        help="With --train: run the model and the loss under torch.autocast.",
    ),
    click.option(
        "--loss-scale", type=float, default=1.0, metavar="X",
        help="Scale the loss by X and the gradients by 1/X, so that small gradients survive --precision.",
    ),
    click.option(
        "--accumulate", type=click.IntRange(1), metavar="N",
        help="With --train: step the optimizer on every Nth call, with the mean of the calls' gradients.",
    ),
    click.option(
        "--trust-exported-program", is_flag=True,
        help="Allow gradients of a .pt2 file, which has lost its custom backward functions and weight tying.",
    ),
    click.option("--generate", is_flag=True, help="Export a transformers model as a generator."),
    click.option(
        "--max-length", type=click.IntRange(2), metavar="N",
        help="With --generate: the most tokens in a sequence.  [default: 512, or the model's limit]",
    ),
    click.option(
        "--batch-size", type=click.IntRange(1), metavar="N",
        help="With --generate: the rows of each call.  [default: 1]",
    ),
    click.option(
        "--chunk", type=click.IntRange(1), metavar="N",
        help="With --generate: the tokens of a prompt that one call reads.  [default: up to 32]",
    ),
    click.option(
        "--max-source-length", type=click.IntRange(1), metavar="N",
        help="With --generate: the length of the encoder's input.  [default: --max-length]",
    ),
)  # fmt: skip


def target_spec(text: str) -> str:
    spec = text.lower() if text.lower() in TARGET_NAMES else text
    format_of(spec)  # An unknown target is refused before the model is loaded.
    return spec


def _names(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.strip() for value in values for name in value.split(",") if name.strip())


def _pairs(_: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    example = "opset=17" if parameter.name == "target_options" else "threads=4"
    pairs = [value.partition("=") for value in values]
    for key, equals, _rest in pairs:
        if not key or not equals:
            raise click.BadParameter(f"write the option as KEY=VALUE, as in {example}")
    return {key: value for key, _equals, value in pairs}


def _mesh(_: click.Context, __: click.Parameter, text: str | None) -> dict[str, int] | None:
    if text is None:
        return None
    pairs = [part.strip().partition("=") for part in text.split(",")]
    mesh = {axis: int(size) for axis, _equals, size in pairs if size.isdecimal() and len(size) < 10}
    if len(mesh) != len(pairs):
        raise click.BadParameter("name each axis once, with its number of devices, as in data=2,model=2")
    return mesh


def with_sharding_of(file: ModelFile, options: ExportOptions) -> ExportOptions:
    if options.mesh is None or options.sharding is not None:
        return options
    return dataclasses.replace(options, sharding=vars(file.module).get("sharding"))


def _export_options(*, opset: int | None, target_options: dict[str, str], **others: Any) -> ExportOptions:
    if opset is not None and target_options.setdefault("opset", str(opset)) != str(opset):
        raise UsageError("--opset and --target-option opset= give different opsets")
    return ExportOptions(target_options=target_options, **others)


quantize_option = click.option(
    "--quantize", type=click.Choice(RECIPES),
    help="Quantise the weights, and with int8 the activations too. This needs torchao.",
)  # fmt: skip
export_flags = _group(
    "export_options",
    _export_options,
    click.option(
        "-t", "--target", type=target_spec, metavar="TARGET", default=TARGET_NAMES[0], show_default=True,
        help=f"The target: {', '.join(TARGET_NAMES)}, ethos-u, a profile's .toml, or a vendor's target.",
    ),
    click.option("--embed-weights", is_flag=True, help="Store the weights in the module, as constants."),
    click.option(
        "--keep", multiple=True, metavar="NAME", callback=_names,
        help="Keep a composite, such as attention or layer_norm, as one operation. Repeatable.",
    ),
    click.option(
        "--expand", multiple=True, metavar="NAME", callback=_names,
        help="Expand a composite into simpler operations, even if the target has it. Repeatable.",
    ),
    click.option(
        "--precision", type=click.Choice(["f16", "bf16", "f32"]),
        help="f16, bf16: compute float32 in this type, with float32 accumulation. "
        "f32: let a target without float64 narrow the model's float64.",
    ),
    quantize_option,
    click.option(
        "--mesh", metavar="AXIS=N,...", callback=_mesh,
        help="Split the program over these devices, as in data=2,model=2. For stablehlo.",
    ),
    click.option(
        "--sharding", type=click.Choice(PLANS),
        help="With --mesh: the plan.  [default: `sharding` in the model file]",
    ),
    click.option(
        "--keep-f32", multiple=True, metavar="NAME", callback=_names,
        help="A module that stays float32, or with --precision an operator or module:operator. Repeatable.",
    ),
    click.option(
        "--assume-example-path", is_flag=True,
        help="Where Python reads data, follow the example, and refuse calls that would go another way.",
    ),
    click.option(
        "--plain", is_flag=True,
        help="Write the target's own operators, with no work-arounds and no checks in the graph.",
    ),
    click.option(
        "--without", multiple=True, metavar="NAME", callback=_names,
        help="Switch off one work-around or exactness rule. Repeatable.",
    ),
    click.option(
        "--target-option", "target_options", multiple=True, metavar="KEY=VALUE", callback=_pairs,
        help="An option for the target, such as single_file=true for onnx. Repeatable.",
    ),
    click.option("--opset", type=int, metavar="N", help="Short for --target-option opset=N."),
    fields=[*(field.name for field in dataclasses.fields(ExportOptions)), "opset"],
)  # fmt: skip


@dataclass(frozen=True)
class RuntimeChoice:
    runtime: str | None
    runtime_command: str | None
    options: dict[str, str]

    def resolve(self, target: str) -> Runtime:
        if self.runtime_command is None:
            return get_runtime(self.runtime, target)
        if self.runtime is not None:
            raise UsageError("give --runtime or --runtime-command, not both")
        from exporter.runtimes.command import CommandRuntime

        return CommandRuntime(self.runtime_command)

    def resolve_or_defer(self, target: str) -> Runtime | RuntimeUnavailable:
        """A wrong name stops the command at once. A missing toolchain stops only what needs it."""
        try:
            return self.resolve(target)
        except RuntimeUnavailable as error:
            return error


runtime_option_pairs = click.option(
    "--runtime-option", "options", multiple=True, metavar="KEY=VALUE", callback=_pairs,
    help="An option for the runtime, such as threads=4. Repeatable.",
)  # fmt: skip
runtime_command_option = click.option(
    "--runtime-command", metavar="COMMAND",
    help="A vendor's runtime as a command: 'CMD {module} {inputs} {outputs}'.",
)  # fmt: skip
runtime_precision_option = click.option(
    "--runtime-precision", type=click.Choice(list(RUNTIME_PRECISIONS)),
    help="What the runtime computes float32 in. Results are judged at that precision.",
)  # fmt: skip
runtime_options = _group(
    "choice",
    RuntimeChoice,
    click.option(
        "-r", "--runtime", metavar="NAME",
        help=f"The runtime: {', '.join(BUILT_IN)}, or a vendor's package.module:object.  "
        "[default: the target's own]",
    ),
    runtime_command_option,
    runtime_option_pairs,
)  # fmt: skip
