"""Where the onnx target departs from the plainest form."""

from __future__ import annotations

from exporter.departures import ExactnessRule, Reproducer, for_onnxruntime, for_openvino


def _needs(names: str) -> dict[str, list[str]]:
    return {"onnx": names.split()}


NAN_IN_MAXIMUM = ExactnessRule(
    "nan-in-maximum",
    "ONNX does not say what `Relu`, `Clip`, `Max`, `Min`, `HardSigmoid` and `Sign` give for NaN.",
    "`Equal` and `Where`. An activation directly behind a convolution, a product or a norm stays as it is, "
    "since engines fuse the two.",
    "ReLU, `clamp`, `maximum`, `minimum` and `sign` of NaN depend on the engine (OpenVINO's ReLU gives 0)",
    needs=_needs("Equal Where"),
)
NAN_IN_SORT = ExactnessRule(
    "nan-in-sort",
    "ONNX does not say where `TopK` puts NaN.",
    "One `TopK` for the numbers, one for NaN and infinity, and one that joins the two.",
    "`sort` and `topk` put NaN where the engine decides",
    needs=_needs("IsNaN Where Less Greater Cast Concat Mul Sub GatherElements"),
)
REPEATED_INDICES = ExactnessRule(
    "repeated-indices",
    "ONNX forbids a repeated index in a scatter that has no reduction.",
    "A scatter that finds the last update of each element, and a gather, unless no index can repeat.",
    "an assignment at a repeated index is undefined",
    needs=_needs("ScatterElements Gather GatherElements Where Less Max Expand"),
)
FAR_GRID_POINTS = ExactnessRule(
    "far-grid-points",
    "ONNX does not say what `GridSample` gives at a point that is infinite or NaN.",
    "A finite grid for `GridSample`, and a selection of PyTorch's result at the other points.",
    "`grid_sample` at an infinite or NaN point is as the engine decides",
    needs=_needs("Abs Mul Less IsNaN Where Clip Max Min Cast ReduceMin Greater Reshape"),
)
MISSING_KERNELS = for_onnxruntime(
    "missing-kernels",
    "ONNX Runtime lacks many kernels for float64 and for narrow integers.",
    "Casts to int32 around the operator, or its expansion into simpler operators.",
    "ONNX Runtime cannot load some operators on float64 and on narrow integers",
    needs=_needs("Cast"),
    reproducer=Reproducer("onnx", "nn.Conv1d(2, 2, 2).double()", "torch.randn(1, 2, 4).double()"),
)
NAN_IN_EXTREMES = for_onnxruntime(
    "nan-in-extremes",
    "ONNX Runtime's `ReduceMax`, `ReduceMin`, `ArgMax`, `ArgMin`, `MaxPool` and scatters skip NaN.",
    "A sum or an average of the same elements, which carries the NaN.",
    "`max`, `min`, `argmax`, `argmin`, max pooling and `scatter_reduce` skip NaN",
    needs=_needs("Abs ReduceSum AveragePool IsNaN Where Min Add Cast Less"),
    reproducer=Reproducer(
        "onnx", "lambda x: (x.amax(2), torch.max_pool1d(x, 2))", "tensor([[[1.0, nan, nan, 2.0]]])"
    ),
)
INFINITE_POOLS = for_onnxruntime(
    "infinite-pools",
    "ONNX Runtime's `MaxPool` starts from the lowest finite number.",
    "A second pool, of halved elements, except after a ReLU.",
    "the max pool of a window of -inf is the lowest finite number",
    needs=_needs("Mul Less Where"),
    reproducer=Reproducer("onnx", "nn.MaxPool2d(2)", "torch.full((1, 16, 2, 2), -inf)"),
)
SIGMOID_TAIL = for_onnxruntime(
    "sigmoid-tail",
    "ONNX Runtime's `Sigmoid` has an absolute error of 1e-7, so its small results have no correct digit.",
    "`1 / (1 + exp(-x))`, except in a SiLU that only feeds products and convolutions.",
    "`sigmoid` and SiLU far below zero have an absolute error of 1e-7",
    needs=_needs("Neg Exp Add Reciprocal"),
    reproducer=Reproducer("onnx", "lambda x: x.sigmoid().log()", "tensor([-20.0, -5.0])"),
)
ELU_NEAR_ZERO = for_onnxruntime(
    "elu-near-zero",
    "ONNX Runtime's `Elu` subtracts 1 from an exponential, which cancels near zero.",
    "The formula, with an accurate `expm1`.",
    "`elu` just below zero has an absolute error of 1e-7",
    needs=_needs("Exp Log Sub Mul Div Where Equal Greater"),
    reproducer=Reproducer("onnx", "nn.ELU()", "tensor([-1e-6, -3e-7])"),
)
SOFTPLUS_TAIL = for_openvino(
    "softplus-tail",
    "OpenVINO's `Softplus` and `Mish` have an absolute error of 2e-6, and `Softplus` can be negative.",
    "The formula, with an accurate `log1p`.",
    "`softplus` and `mish` far below zero have an absolute error of 2e-6 on OpenVINO",
    needs=_needs("Exp Log Add Sub Mul Div Where Equal Greater"),
    reproducer=Reproducer("onnx", "nn.Softplus()", "tensor([-20.0, -15.0])"),
)
NEGATIVE_ZERO = for_onnxruntime(
    "negative-zero",
    "ONNX Runtime's `Where` turns -0.0 into 0.0 in its first choice.",
    "A form that keeps the sign, where the sign could reach a result.",
    "`where` may turn -0.0 into 0.0",
    needs=_needs("Xor Mul"),
    reproducer=Reproducer("onnx", "lambda x: 1 / torch.where(x < 1, x, 2.0)", "tensor([-0.0, 3.0])"),
)
INTEGER_SUMS = for_onnxruntime(
    "integer-sums",
    "ONNX Runtime's `ReduceSum` and `ReduceProd` take integers through float64, and saturate.",
    "`CumSum`, and a tree of products.",
    "integer sums and products beyond 2^53 lose digits, and saturate where PyTorch wraps",
    needs=_needs("CumSum Slice Squeeze Pad Mul"),
    reproducer=Reproducer("onnx", "lambda x: x.sum()", "tensor([2**60, 1, 2])"),
)
THREADED_SCATTERS = for_onnxruntime(
    "threaded-scatters",
    "ONNX Runtime's `ScatterND` adds on several threads without a lock.",
    "`ScatterElements`, with an index for each element.",
    "`index_add` and embedding gradients lose updates on ONNX Runtime with several threads",
    needs=_needs("ScatterElements Expand Reshape"),
    reproducer=Reproducer(
        "onnx",
        "lambda x: torch.zeros(2, 64).index_add(0, (x[:, 0] > 1).long(), x)",
        "torch.ones(200_000, 64)",
        options={"threads": "4"},
        only="when two threads meet",
    ),
)
MASKED_ROWS = for_onnxruntime(
    "masked-rows",
    "ONNX Runtime's `Attention` gives zeros for a row that is masked with the lowest finite number.",
    "`MatMul` and `Softmax`.",
    "attention gives zeros for a row whose whole mask is the lowest finite number, on ONNX Runtime",
    needs=_needs("MatMul Softmax Transpose Mul"),
    reproducer=Reproducer(
        "onnx",
        "lambda x, mask: nn.functional.scaled_dot_product_attention(x, x, x, mask)",
        "torch.randn(1, 1, 2, 4), torch.full((2, 2), torch.finfo().min)",
    ),
)
HIDDEN_ROWS = ExactnessRule(
    "hidden-rows",
    "`Softmax` of only -inf is NaN, where PyTorch's attention gives zeros.",
    "Zeros only for the rows whose scores sum to -inf, and not for every NaN.",
    "attention with infinite or NaN operands may give zeros for NaN, or NaN for zeros",
    needs=_needs("ReduceSum Slice Equal IsNaN And Where"),
)
CENTRED_GROUPS = ExactnessRule(
    "centred-groups",
    "ONNX defines the variance in `GroupNormalization` as a mean of squares less a squared mean.",
    "Each group's mean subtracted first.",
    "a group norm loses digits if the mean is far larger than the deviation",
    needs=_needs("Reshape ReduceMean Sub"),
)
INFINITE_SLOPES = ExactnessRule(
    "infinite-slopes",
    "`PRelu` passes a zero on, where PyTorch multiplies it by the slope.",
    "`Mul` and `Where`, unless the slopes are stored and finite.",
    "`prelu` gives 0 for NaN where a zero meets an infinite or NaN slope",
    needs=_needs("Mul Less Where"),
)
TRANSPOSED_BATCHES = for_onnxruntime(
    "transposed-batches",
    "In a half type, ONNX Runtime crashes on a product of a transposed batch with a tensor of another rank.",
    "`Unsqueeze`, so that both operands have one rank.",
    "ONNX Runtime may crash on a product of half tensors that follows a transposition",
    needs=_needs("Unsqueeze"),
    reproducer=Reproducer(
        "onnx", "lambda x, y: x.permute(1, 2, 0) @ y", "torch.randn(2, 3, 4).half(), torch.randn(2, 5).half()"
    ),
)
FUSED_NAN_TESTS = for_openvino(
    "fused-nan-tests",
    "In a fused kernel, OpenVINO's `IsNaN` and `IsInf` overwrite an operand that a later node reads.",
    "`Equal`, of the operand with itself or of its magnitude with infinity.",
    "on OpenVINO, a computed value that is tested for NaN or infinity and then used again may become 0",
    needs=_needs("Equal Not Abs"),
    reproducer=Reproducer(
        "onnx",
        "lambda x: torch.where((y := x - 1).isnan(), 0.0, y)",
        "torch.randn(5)",
        only="without AVX-512",
    ),
)
GREATER_NAN = for_openvino(
    "greater-nan",
    "OpenVINO's `Greater` and `GreaterOrEqual` are true for NaN.",
    "`Less` and `LessOrEqual`, with the operands swapped.",
    "`>` and `>=` are true for NaN on OpenVINO",
    needs=_needs("Less LessOrEqual"),
    reproducer=Reproducer("onnx", "lambda x: x > 0", "tensor([nan, 1.0])", only="with AVX-512"),
)
INFINITE_REDUCTIONS = for_openvino(
    "infinite-reductions",
    "OpenVINO's `ReduceMax` and `ReduceMin` start from the most extreme finite number.",
    "A second reduction, of halved elements.",
    "the maximum of only -inf, or the minimum of only inf, is finite on OpenVINO",
    needs=_needs("Mul Less Where"),
    reproducer=Reproducer("onnx", "lambda x: x.amax(1)", "tensor([[-inf, -inf], [1.0, 2.0]])"),
)
SAMPLED_VOLUMES = for_openvino(
    "sampled-volumes",
    "OpenVINO's `GridSample` takes only images.",
    "Gathers and weights for a volume.",
    "OpenVINO cannot load `grid_sample` of a volume",
    needs=_needs("GatherElements Floor Where"),
    reproducer=Reproducer(
        "onnx",
        "lambda x, grid: nn.functional.grid_sample(x, grid, align_corners=True)",
        "torch.randn(1, 1, 2, 2, 2), torch.rand(1, 2, 1, 1, 3)",
    ),
)
REFLECTED_POINTS = for_onnxruntime(
    "reflected-points",
    "ONNX Runtime's `GridSample` rounds a point before it reflects the point, and overflows an integer when "
    "it pads a far point by reflection, or for the cubic mode.",
    "Arithmetic on the points, and gathers, for reflection and for the cubic mode with a border.",
    "`grid_sample` with reflection, or cubic with a border, reads other elements at ties and at far points",
    needs=_needs("GatherElements Floor Round Mod Min Where"),
    reproducer=Reproducer(
        "onnx",
        "lambda x, grid: nn.functional.grid_sample(x, grid, 'bilinear', 'reflection', True)",
        "torch.ones(1, 1, 3, 3), tensor([[[[1e10, 0.1]]]])",
    ),
)
NAN_IN_RECURRENCES = for_onnxruntime(
    "nan-in-recurrences",
    "ONNX Runtime's `LSTM` and `GRU` clip the operands of their gates, which turns NaN into a number.",
    "A running sum of the inputs' magnitudes, which carries a NaN into every later state. A `Loop` where the "
    "weights are not stored in the module, or are not finite.",
    "a recurrent layer gives numbers for NaN on ONNX Runtime",
    needs=_needs("ReduceL1 ReduceSum CumSum Unsqueeze Concat Add Equal Where"),
    reproducer=Reproducer("onnx", "nn.LSTM(2, 2)", "tensor([[[0.0, 1.0]], [[nan, 1.0]]])"),
)
