"""Asking PEFT and transformers how their files name a model's tensors. Each is imported only for its own models."""

import copy
import functools
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lpk._class_names import class_names
from lpk._errors import LPKError, is_out_of_memory
from lpk._weights import Weights

# These change what an adapter's weights do, and not their shapes.
_ADAPTER_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora")


def _with_adapters(model: nn.Module) -> tuple[str, Any] | None:
    """The name of the outermost module that has PEFT's adapters, and that module."""
    found = ((name, module) for name, module in model.named_modules() if getattr(module, "peft_config", None))
    return next(found, None)


def indexed_adapter(model: nn.Module, indexed: Collection[str]) -> tuple[str | None, Weights]:
    """The one PEFT adapter that has `indexed` parameters, if any: its name, and its tensors by its file's keys."""
    if (found := _with_adapters(model)) is None:
        return None, {}
    from peft import get_peft_model_state_dict

    (prefix, module), files = found, {}
    state, wanted = module.state_dict(keep_vars=True), {id(p) for n, p in model.named_parameters() if n in indexed}
    for name, config in module.peft_config.items():
        file = get_peft_model_state_dict(module, state, name, save_embedding_layers=False)
        if config.is_prompt_learning and len(tables := list(module.prompt_encoder[name].parameters())) == 1:
            file["prompt_embeddings"] = tables[0]  # it saves the encoder's output, which is then this table
        if not wanted.isdisjoint(map(id, file.values())):
            files[name] = {f"{prefix}.{key}".lstrip("."): tensor for key, tensor in file.items()}
    return files.popitem() if len(files) == 1 else (None, {})


def require_same_adapter(model: nn.Module, path: Path) -> None:
    """Refuse the checkpoint at `path` if its adapter was scaled otherwise than any of the model's."""
    described = (path if path.is_dir() else path.parent) / "adapter_config.json"
    if (found := _with_adapters(model)) is None or not described.is_file():
        return
    try:
        saved = json.loads(described.read_bytes())
    except (OSError, ValueError) as error:
        raise LPKError(f"{described} cannot be read ({error}).") from error
    for setting in _ADAPTER_SETTINGS:
        own = [getattr(config, setting, None) for config in found[1].peft_config.values()]
        if setting in saved and saved[setting] not in own:
            raise LPKError(
                f"{described} has {setting}={saved[setting]}, and the model's adapter has {own[0]}. Make the model "
                "with PeftModel.from_pretrained(base, checkpoint, is_trainable=True)."
            )


def converted_by_transformers(model: nn.Module, saved: Weights) -> Weights | None:
    """`saved` as `from_pretrained` renames and joins it, such as Mixtral's experts. None if that does not apply."""
    pretrained: Any = next((module for module in model.modules() if "PreTrainedModel" in class_names(module)), None)
    dtypes = [tensor.dtype for tensor in saved.values() if tensor.is_floating_point()]
    if pretrained is None or not dtypes or _with_adapters(model):
        return None
    options = {"config": copy.deepcopy(pretrained.config), "dtype": functools.reduce(torch.promote_types, dtypes)}
    try:
        with _quiet_transformers():
            loaded, report = type(pretrained).from_pretrained(
                None, state_dict=dict(saved), output_loading_info=True, **options
            )
    except Exception as error:  # the keys as they stand then give the refusal
        if is_out_of_memory(error):
            raise
        return None
    state = loaded.state_dict(keep_vars=True)
    made_up = {id(state[key]) for key in report["missing_keys"] if key in state}
    found = {key: tensor.detach() for key, tensor in state.items() if id(tensor) not in made_up}
    return {key: saved[key] for key in report["unexpected_keys"] if key in saved} | found


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
