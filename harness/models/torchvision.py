"""Build torchvision's classifiers by name, with or without their published weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor, nn

from harness.errors import FullKeyError, InputError, check_choice
from harness.models.pretrained import Pretrained
from harness.models.resnet import image_channels
from harness.store.schema import DataInfo

# The published weights of these two expect the options below, which torchvision sets only when it
# loads the weights itself.
_INCEPTION_MODELS = ("googlenet", "inception_v3")
_INCEPTION_OPTIONS = {"transform_input": True, "aux_logits": False, "init_weights": False}


def from_torchvision(
    input_shape: Sequence[int],
    num_classes: int,
    name: str,
    pretrained: bool | str | None = None,
    **options: Any,
) -> nn.Module:
    """Return torchvision's classifier `name`, such as `resnet18`, with `num_classes` outputs.

    `pretrained` is true for the default published weights, or the name of one set of them, such as
    `IMAGENET1K_V2`. A head of another size than theirs starts untrained. `options` go to
    torchvision's builder.
    """
    from torchvision import models

    name = _check_model_name(name)
    channels = image_channels(input_shape)
    if channels != 3:
        raise FullKeyError(
            "model.name",
            f"{name} takes 3 channels, and the images have {channels}. "
            "To repeat a grey channel, give three means: data.mean=[0.5,0.5,0.5]",
        )
    model = cast(nn.Module, models.get_model(name, num_classes=num_classes, **options))
    if pretrained:
        weights = _find_weights(name, pretrained).get_state_dict(check_hash=True)
        _load_published_weights(model, weights)
    return model


class Torchvision(Pretrained):
    """The builder that stands in for `from_torchvision` in a config that sets `pretrained`."""

    def __init__(self, name: str, pretrained: bool | str, **options: Any) -> None:
        self._name = name
        self._pretrained = pretrained
        self._options = options

    def data_defaults(self) -> dict[str, Any]:
        """Return the normalisation and the image size that the weights were trained with."""
        transform = _find_weights(self._name, self._pretrained).transforms()
        return {"mean": transform.mean, "std": transform.std, "image_size": transform.crop_size[0]}

    def build(self, info: DataInfo) -> nn.Module:
        """Return the model, with a head that fits the data's classes."""
        options: dict[str, Any] = {"input_shape": info.input_shape, "num_classes": info.class_count}
        if str(self._name).lower() in _INCEPTION_MODELS:
            options.update(_INCEPTION_OPTIONS)
        options.update(self._options)
        if not options["num_classes"]:
            raise FullKeyError("data.num_classes", "is required, so that the head fits the data")
        # The published weights are not needed if a run's own are about to be loaded.
        pretrained = self._pretrained if self.base_folder is None else None
        return from_torchvision(name=self._name, pretrained=pretrained, **options)


def _check_model_name(name: str) -> str:
    from torchvision import models

    # Given the top module, this lists the classifiers, and no detection or video models.
    return check_choice("name", name, models.list_models(models))


def _find_weights(name: str, pretrained: bool | str) -> Any:
    """Return torchvision's entry for one set of weights, without downloading them."""
    from torchvision import models

    weights_enum = models.get_model_weights(_check_model_name(name))
    weights_name = "DEFAULT" if pretrained is True else pretrained
    return weights_enum[check_choice("pretrained", weights_name, weights_enum.__members__)]


def _load_published_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Load all the weights, except those of the head if the model's is of another size."""
    model_state = model.state_dict()

    # In each of torchvision's classifiers, the head is the last layer.
    last_parameter_name, _ = list(model.named_parameters())[-1]
    head_prefix = last_parameter_name.rpartition(".")[0] + "."
    for name, tensor in model_state.items():
        if name.startswith(head_prefix) and name in weights and weights[name].shape != tensor.shape:
            weights[name] = tensor

    # DenseNet's files say norm.1 for norm1.
    names_without_dots = {name.replace(".", ""): name for name in model_state}
    for name in list(weights):
        if name not in model_state:
            name_in_model = names_without_dots.get(name.replace(".", ""), name)
            weights[name_in_model] = weights.pop(name)

    missing_keys = model.load_state_dict(weights, strict=False).missing_keys
    if missing_keys:
        raise InputError("pretrained", f"these weights lack {missing_keys[0]}, which the model has")
