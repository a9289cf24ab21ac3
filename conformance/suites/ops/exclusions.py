"""The entries that the suite leaves out. Every other entry counts, whether or not it can be exported."""

from __future__ import annotations

_BY_REASON = {
    "its result is random": """
        bernoulli cauchy exponential geometric log_normal multinomial normal normal.in_place
        normal.number_mean pca_lowrank rand_like randint randint_like randn randn_like svd_lowrank uniform
        nn.functional.alpha_dropout nn.functional.dropout nn.functional.dropout2d nn.functional.dropout3d
        nn.functional.feature_alpha_dropout.with_train nn.functional.fractional_max_pool2d
        nn.functional.fractional_max_pool3d nn.functional.rrelu
    """,
    "its result is uninitialised memory": """
        empty empty_like empty_permuted empty_strided new_empty new_empty_strided
    """,
    "it takes or gives sparse tensors": "sparse.mm.reduce sparse.sampled_addmm to_sparse",
    "it runs only on CUDA": """
        jiterator_2inputs_2outputs jiterator_4inputs_with_extra_args jiterator_binary
        jiterator_binary_return_by_ref jiterator_unary torch._scaled_mm torch._scaled_mm_v2
    """,
}
EXCLUDED = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}
