"""Migrations from earlier file formats. They work on plain values, before any validation."""

import hashlib
import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from gon.data import SignalDataset
from gon.priors.flow.network import get_kernel_size
from gon.utils.files import check_format

Plain = dict[str, Any]
Tensors = dict[str, Tensor]

FORMAT_1_PREFIX = "1:"  # of a fingerprint
# Parts of tensor names, before format 4 and since.
DECODER_NAMES = {
    "whole": "global_level",
    "cells": "local_level",
    "patterns": "basis",
    "trust": "residual_scale",
    "lift": "input_projection",
    "guesses": "probes",
    "from_neighbours": "neighbor_projection",
    "from_own": "cell_projection",
    "own_mask": "cell_mask",
    "carried": "neighbor_gain",
    "typical": "mean_scale",
    "log_typical": "log_scale_bias",
}
DETECTOR_KEY = re.compile(r"detector\.(spots\.)?\w+")
RENAMED_DECODERS = ("trunk", "cosine")
PRIOR_NAMES = {
    "owners": "component_labels",
    "centres": "component_means",
    "root_of": "covariance_indices",
    "roots": "scale_tril",
    "sketch": "regression_weight",
    "patterns": "basis",
    "enter": "input_projection",
    "leave": "output_projection",
    "place": "position_embedding",
    "read": "condition_encoder",
    "overview": "global_mix",
}


def compute_digest(decoder: nn.Module, *others: nn.Module) -> bytes:
    """The hash by which latent and .gon files name their model, in format 2's tensor order."""
    is_renamed = decoder.name in RENAMED_DECODERS
    old_names = {new: old for old, new in DECODER_NAMES.items() if is_renamed}
    digest = hashlib.sha256()
    for module in (decoder, *others):
        tensors = {_rename(key, old_names): value for key, value in module.state_dict().items()}
        for _, tensor in sorted(tensors.items()):
            digest.update(tensor.float().cpu().numpy().astype("<f4", copy=False).tobytes())
    return digest.digest()


def upgrade_model(header: Plain, tensors: Tensors) -> tuple[Plain, Tensors]:
    check_format(header["format"])
    if header["format"] >= 4 or header["kind"] == "siren":
        return header, tensors
    if header["format"] == 1:
        header, tensors = _upgrade_format_1_model(header, tensors)
    prior_kind = (header.get("prior") or {}).get("kind")
    if prior_kind == "independent":  # a codec's, whose samples were noise
        header = header | {"prior": None}
        tensors = {key: value for key, value in tensors.items() if not key.startswith("prior.")}
    if header.get("detector"):
        header, tensors = _upgrade_detector(header, tensors)
    is_builtin = prior_kind in ("mixture", "gaussian", "normal", "flow")
    names = PRIOR_NAMES if is_builtin else {}
    keys = (_rename(key, names) if key.startswith("prior.") else key for key in tensors)
    return header, dict(
        zip((_upgrade_key(key, header["config"]) for key in keys), tensors.values())
    )


def upgrade_resume(state: Plain) -> Plain:
    """Format 1's tensors are left out, since naming them takes `name_format_1_tensors`."""
    check_format(state["format"])
    trainer = state["trainer"]
    if state["format"] == 1:
        flat = state["settings"]  # each dataclass takes its own fields from it
        return {
            "settings": {"model": _upgrade_config(flat), "recipe": flat, "schedule": flat},
            "backend": state["tuning"],
            "source": _upgrade_source(state["origin"]),
            "fingerprint": FORMAT_1_PREFIX + state["fingerprint"],
            "trainer": trainer | {"monitor": trainer["watch"], "tensors": {}},
            "finished": state["finished"],
        }
    if state["format"] < 4:
        config, recipe = state["settings"]["model"], state["settings"]["recipe"]
        recipe["prior"] = None if recipe["prior"] == "independent" else recipe["prior"]
        tensors, trainer["tensors"] = trainer["tensors"], {}
        for key, value in tensors.items():
            kind, dot, name = key.partition(".")
            trainer["tensors"][kind + dot + _upgrade_key(name, config)] = value
    return state


def name_format_1_tensors(state: Plain, parameters: Tensors) -> Tensors:
    """Name a format 1 resume state's tensors, given the model's trainable `parameters`.

    It listed the weights, sorted by the shape that Muon saw; then flat vectors of momentum and
    of Adam's variance, in the same order; then the step count.
    """

    def get_matrix_shape(name: str) -> tuple[int, ...]:
        rows, *rest = parameters[name].shape or (0,)
        shape = rows, math.prod(rest)
        return shape if state["settings"]["optimizer"] == "muon" and min(shape) >= 8 else ()

    *weights, momentum, variance, count = state["trainer"]["tensors"]
    named, start = {"count": count}, 0
    for name, weight in zip(sorted(parameters, key=get_matrix_shape), weights, strict=True):
        named[f"weights.{name}"], end = weight, start + weight.numel()
        named[f"momentum.{name}"] = momentum[start:end]
        if not get_matrix_shape(name):
            named[f"variance.{name}"] = variance[start:end]
        start = end
    return named


def upgrade_held_out(version: int, metadata: Plain) -> Plain:
    check_format(version)
    if version > 1:
        return metadata
    source = _upgrade_source(metadata["origin"])
    return metadata | {"source": source, "fingerprint": None, "bits": None}


def compute_format_1_fingerprint(signals: SignalDataset) -> str:
    digest = hashlib.sha256(str((len(signals), signals.shape)).encode())
    values: Any = signals.values
    for row in signals.subsample(1 + 2**25 // math.prod(values.shape[1:])).rows:
        digest.update(values[row].tobytes())
    return FORMAT_1_PREFIX + digest.hexdigest()


def _rename(key: str, names: dict[str, str]) -> str:
    return ".".join(names.get(part, part) for part in key.split("."))


def _upgrade_key(key: str, config: Plain) -> str:
    if key.startswith(("decoder.", "bottleneck.")) and config["decoder"] in RENAMED_DECODERS:
        return _rename(key, DECODER_NAMES)
    return "missing_mask" if key == "absent" else key


def _upgrade_detector(header: Plain, tensors: Tensors) -> tuple[Plain, Tensors]:
    """Keep the Gaussian filters and the moments; disable the box filters and the likelihood."""
    old = {key.rpartition(".")[2]: t for key, t in tensors.items() if DETECTOR_KEY.fullmatch(key)}
    sizes, rank = header["detector"], header["detector"]["redrawn"]
    new = {
        "filters.noise_scales": old["growth"],
        "filters.channel_whitening": old["mixing"],
        "filters.spectrum": old["spectrum"],
        "filters.deviations": old["deviations"][[0, 0, *range(len(old["deviations"]))]],
        "mean": old["mean"],
        "axes": old["axes"][:rank],
        "blank_code": torch.zeros(rank),
        "cluster_means": torch.zeros(1, rank),
        "cluster_whitenings": torch.zeros(1, rank, rank),
        "quantiles": old["quantiles"],
    }
    for name, values in ("centers", old["centres"]), ("spreads", old["spreads"]):
        # Each filter had a statistic for either sign, and the last one has no successor.
        new[name] = torch.cat([torch.ones(2), values[:-8].view(-1, 2).amax(1), values[-8:-1]])
    # Moments now count 1 spread less, and the mean over the filters includes the disabled ones.
    new["centers"] -= new["spreads"] * torch.where(
        torch.arange(-len(new["spreads"]), 0) < -6, 0.25, 1
    )
    new["centers"][[0, 1, -7]] = math.inf
    count = sizes["examples"] if sizes["held_out"] >= 10 else 0
    tensors = {key: value for key, value in tensors.items() if not key.startswith("detector.")}
    return (
        header | {"detector": {"rank": rank, "example_count": count}},
        tensors | {f"detector.{key}": value for key, value in new.items()},
    )


def _upgrade_format_1_model(header: Plain, tensors: Tensors) -> tuple[Plain, Tensors]:
    config, sizes = _upgrade_config(header["config"]), header.get("prior")
    kind = sizes and ("normal" if sizes.get("standard") else sizes["kind"].lower())
    upgraded = {}
    for key, tensor in tensors.items():
        if key.startswith("posterior."):
            key = f"bottleneck.{key}"
        elif key.startswith("decoder.") and config["decoder"] == "custom":
            key = key.replace("decoder.", "decoder.module.", 1)
        elif key == "prior.colour":
            key = "prior.unwhiten"
        elif kind == "flow" and key.startswith("prior.") and key[6:] not in ("mean", "frequencies"):
            key = key.replace("prior.", "prior.network.")
            if key.endswith("mix.weight") and math.prod(config["grid"]) > 1:  # it was linear
                kernel_size = get_kernel_size(config["grid"])
                tensor = tensor.unflatten(1, (*kernel_size, -1)).movedim(-1, 1).contiguous()
        upgraded[key] = tensor
    if kind == "flow":  # its codes were whitened
        upgraded["prior.deviations"] = torch.ones_like(tensors["prior.mean"])
    elif sizes:  # it had a weight for every pair of a label and a component
        weights, sizes = tensors["prior.weights"], sizes | {"covariances": sizes["components"]}
        upgraded["prior.weights"], upgraded["prior.owners"] = weights.sum(0), weights.argmax(0)
        upgraded["prior.root_of"] = torch.arange(sizes["components"], device="cpu")
    prior = sizes and {"kind": kind, "sizes": sizes, "labels": config["labels"], "steps": 0}
    return header | {"config": config, "prior": prior}, upgraded


def _upgrade_config(config: Plain) -> Plain:
    bottleneck = "variational" if config["variational"] else "plain"
    conventions = {"framing": config["framing"], "frames_only_files": True}
    return config | {"bottleneck": bottleneck, "conventions": conventions}


def _upgrade_source(origin: Plain) -> Plain:
    conventions = {"framing": origin["framing"], "frames_only_files": True}
    return origin | {"location": origin["source"], "reading": origin, "conventions": conventions}
