"""What each built-in network takes and needs, known without importing MONAI. A test holds it to MONAI."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

Arguments = dict[str, Any]
Triple = tuple[int, int, int]


def _nothing(arguments: Arguments) -> Iterator[tuple[str, str]]:
    yield from ()


@dataclass(frozen=True)
class Network:
    monai_name: str
    arguments: str  # those that a config may set, separated by spaces
    divisor: Callable[[Arguments], Sequence[int]]  # of the patch, along each axis
    problems: Callable[[Arguments], Iterator[tuple[str, str]]] = _nothing
    retired: dict[str, str] = field(default_factory=dict)
    takes_patch: bool = False
    least_patch: int = 1  # of the longest side


def _unetr_problems(arguments: Arguments) -> Iterator[tuple[str, str]]:
    hidden, heads = arguments.get("hidden_size", 768), arguments.get("num_heads", 12)
    if hidden % heads:
        fitting = min((n for n in range(1, 65) if hidden % n == 0), key=lambda n: abs(n - heads))
        yield (
            "num_heads" if "num_heads" in arguments else "hidden_size",
            f"{heads} attention heads don't divide hidden_size {hidden}; num_heads: {fitting} would. "
            "num_heads has nothing to do with the number of classes.",
        )


def _swinunetr_problems(arguments: Arguments) -> Iterator[tuple[str, str]]:
    if arguments.get("feature_size", 24) % 12:
        yield "feature_size", "must be a multiple of 12."
    if arguments.get("patch_size", 2) != 2:
        yield "patch_size", "this is SwinUNETR's token size. The crop is the top-level patch_size."


def _dynunet_divisor(arguments: Arguments) -> list[int]:
    strides = [[stride] * 3 if isinstance(stride, int) else stride for stride in arguments.get("strides", [])]
    return [math.prod(stride[axis] for stride in strides) for axis in range(3)]


def dynunet_shape(patch: Sequence[int], spacing: Sequence[float], arguments: Arguments) -> Arguments:
    """nnU-Net's rule: halve the finest axes until they are short, with flat kernels along thick ones."""
    sizes, spacings = [float(size) for size in patch], list(spacing)
    strides, kernels = [[1, 1, 1]], [[3 if step < 2 * min(spacing) else 1 for step in spacing]]
    while len(strides) < len(arguments.get("filters") or range(6)):
        long_enough = [axis for axis in range(3) if sizes[axis] >= 8]
        if not long_enough and len(strides) >= 3:  # DynUNet has no fewer levels
            break
        finest = min((spacings[axis] for axis in long_enough), default=0)
        strides.append([2 if axis in long_enough and spacings[axis] < 2 * finest else 1 for axis in range(3)])
        sizes = [size / stride for size, stride in zip(sizes, strides[-1], strict=True)]
        spacings = [step * stride for step, stride in zip(spacings, strides[-1], strict=True)]
        kernels.append([3 if kernels[-1][a] == 3 or spacings[a] < 2 * min(spacings) else 1 for a in range(3)])
    if "strides" in arguments:
        strides, kernels = arguments["strides"], [[3, 3, 3]] * len(arguments["strides"])
    return {"kernel_size": kernels, "strides": strides, "upsample_kernel_size": strides[1:]}


NETWORKS = {
    "unetr": Network(
        "UNETR",
        "feature_size hidden_size mlp_dim num_heads proj_type norm_name conv_block res_block dropout_rate "
        "qkv_bias save_attn",
        divisor=lambda arguments: [16] * 3,
        problems=_unetr_problems,
        retired={"pos_embed": "proj_type"},
        takes_patch=True,
    ),
    "swinunetr": Network(
        "SwinUNETR",
        "patch_size depths num_heads window_size qkv_bias mlp_ratio feature_size norm_name drop_rate "
        "attn_drop_rate dropout_path_rate normalize norm_layer patch_norm use_checkpoint downsample use_v2 "
        "use_hyena hyena_stages hyena_kernel_size hyena_kernel_mlp_dim hyena_kernel_layers "
        "hyena_mask_max_attenuation hyena_fft_padding hyena_grid_type hyena_use_chunked_fft "
        "hyena_use_fft_short_conv hyena_omega_0 hyena_l_cache hyena_short_conv_fft_chunks "
        "use_flash_attention",
        divisor=lambda arguments: [32] * 3,
        problems=_swinunetr_problems,
        least_patch=64,  # at 32^3 its deepest level is one voxel, which can't be normalised
    ),
    "dynunet": Network(
        "DynUNet",
        "kernel_size strides upsample_kernel_size filters dropout norm_name act_name deep_supervision "
        "deep_supr_num res_block trans_bias deep_supr_output",
        divisor=_dynunet_divisor,
    ),
    "segresnet": Network(
        "SegResNet",
        "init_filters dropout_prob act norm norm_name num_groups use_conv_final blocks_down blocks_up upsample_mode",
        divisor=lambda arguments: [2 ** (len(arguments.get("blocks_down", range(4))) - 1)] * 3,
    ),
}
