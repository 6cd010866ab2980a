"""The network converted for another program: for OpenVINO, which runs it much faster on a CPU, and for export."""

import hashlib
import importlib
import importlib.util
import logging
import sys
import threading
import warnings
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from segpilot.config import Config
from segpilot.config.resolver import window_size
from segpilot.errors import ConfigError, missing_extra
from segpilot.files import atomic, cache_folder, remove_unused
from segpilot.formats.digests import key_of
from segpilot.runtime.devices import Runtime
from segpilot.runtime.tensors import main_logits

log = logging.getLogger(__name__)

TOLERANCE = 1e-3  # as a share of the largest logit
_PRECISIONS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}
_TELEMETRY = "openvino_telemetry"
_IMPORTING = threading.Lock()
_USE_TORCH = "Set inference.engine=torch."


class FullResolution(torch.nn.Module):
    """Wraps a network so that it returns only its full-resolution logits, also under deep supervision."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return main_logits(self.network(image))


def random_patch(config: Config, seed: int) -> torch.Tensor:
    """A batch of one window, filled with noise."""
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(1, len(config.data.modality), *window_size(config), generator=generator)


def largest_difference(logits: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(logits - expected).max())


def agree(logits: np.ndarray, expected: np.ndarray) -> bool:
    """Whether a converted network's logits differ from PyTorch's by no more than rounding does."""
    return largest_difference(logits, expected) <= TOLERANCE * max(1.0, float(np.abs(expected).max()))


class OpenVinoNetwork(torch.nn.Module):
    """A converted network, which is called like the one that it came from."""

    def __init__(self, converted: Any, precision: str) -> None:
        super().__init__()
        settings = {
            "INFERENCE_PRECISION_HINT": _PRECISIONS[precision],  # by default, OpenVINO takes bf16 wherever it can
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,
        }
        self.compiled = _core().compile_model(converted, "CPU", settings)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        openvino = import_openvino()
        request = self.compiled.create_infer_request()  # one for each call, so that threads don't share it
        logits = torch.empty(len(batch), *list(self.compiled.output(0).shape)[1:])
        for patch, patch_logits in zip(batch.contiguous().split(1), logits.split(1), strict=True):
            request.set_input_tensor(openvino.Tensor(patch.numpy(), shared_memory=True))
            request.set_output_tensor(openvino.Tensor(patch_logits.numpy(), shared_memory=True))
            request.infer(share_outputs=True)
        return logits


def load_on_openvino(network: torch.nn.Module, config: Config, digest: str) -> tuple[torch.nn.Module, Runtime]:
    """Convert a network on the CPU, whose weights have this digest, or take it from the cache."""
    if config.device not in ("auto", "cpu"):
        raise ConfigError(f"inference.engine: openvino runs on the CPU, but device is {config.device}. Change one.")
    import_openvino()
    runtime = Runtime.choose(config.model_copy(update={"device": "cpu"}))
    network = FullResolution(network).eval()
    entry = Path(config.cache_dir, "openvino", _cache_key(network, config, digest))
    converted = _read_cached(entry)
    if converted is None:
        log.info("Converting the network for OpenVINO. The result is kept in %s.", entry.parent)
        converted = _convert(network, config)
        _write_cached(entry, converted, config)
    return OpenVinoNetwork(converted, runtime.precision), runtime


def import_openvino() -> Any:
    """Import OpenVINO without its telemetry, which would otherwise report the import and each conversion.

    If the telemetry's package can't be imported at that moment, OpenVINO takes a stub that does nothing, for good.
    """
    with _IMPORTING:
        if sys.modules.get("openvino") is not None:
            return sys.modules["openvino"]
        if importlib.util.find_spec("openvino") is None:
            raise ConfigError(missing_extra("openvino", "inference.engine: openvino"))
        imported_before = sys.modules.get(_TELEMETRY)
        sys.modules[_TELEMETRY] = None  # type: ignore[assignment]  # makes its import fail
        try:
            return importlib.import_module("openvino")
        finally:
            del sys.modules[_TELEMETRY]
            if imported_before is not None:
                sys.modules[_TELEMETRY] = imported_before


@cache
def _core() -> Any:
    """One for the process. Each swaps the signal stack, so with several, a later Ctrl-C can be a segmentation fault."""
    return import_openvino().Core()


@torch.no_grad()
def _convert(network: torch.nn.Module, config: Config) -> Any:
    """Trace the network on one patch, and check the result on another."""
    example = random_patch(config, seed=0)
    try:
        with warnings.catch_warnings(action="ignore"):  # the tracer warns about its own internals
            traced = torch.export.export(network, (example,))
            converted = import_openvino().convert_model(traced, input=[example.shape])
        in_fp32 = OpenVinoNetwork(converted, "fp32")
    except Exception as error:  # the converters' errors have no common base class
        raise ConfigError(
            f"inference.engine: OpenVINO can't take this network. {_USE_TORCH}\n{error!s:.600}"
        ) from error
    patch = random_patch(config, seed=1)
    logits = in_fp32(patch).numpy()
    expected = network(patch).numpy()
    if not agree(logits, expected):
        difference = largest_difference(logits, expected)
        raise ConfigError(
            f"inference.engine: OpenVINO's logits differ from PyTorch's by {difference:.3g}. {_USE_TORCH}"
        )
    return converted


@torch.no_grad()
def _cache_key(network: torch.nn.Module, config: Config, digest: str) -> str:
    """The key includes the network's output on a fixed patch, so that an edit to its code gives a new key."""
    logits = np.ascontiguousarray(network(random_patch(config, seed=0)))
    versions = [version(package) for package in ("torch", "openvino")]
    return key_of(digest, logits.shape, xxhash.xxh3_128_hexdigest(logits.data), versions)


def _read_cached(entry: Path) -> Any:
    """The converted network, or None if it isn't there or is damaged."""
    with suppress(OSError, RuntimeError):
        if entry.with_suffix(".digest").read_bytes() == _digest_of(entry):
            return _core().read_model(entry.with_suffix(".xml"))
    return None


def _write_cached(entry: Path, converted: Any, config: Config) -> None:
    try:
        remove_unused(cache_folder(config.cache_dir, "openvino").iterdir())
        with atomic(entry.with_suffix(".xml")) as graph, atomic(entry.with_suffix(".bin")) as weights:
            import_openvino().serialize(converted, graph, weights)
        with atomic(entry.with_suffix(".digest")) as digest:
            digest.write_bytes(_digest_of(entry))
    except (OSError, RuntimeError, ConfigError) as error:
        log.warning("The converted network can't be kept, so the next call converts it again: %s", error)


def _digest_of(entry: Path) -> bytes:
    digests = b""
    for ending in (".xml", ".bin"):
        with entry.with_suffix(ending).open("rb") as file:
            digests += hashlib.file_digest(file, xxhash.xxh3_128).digest()
    return digests
