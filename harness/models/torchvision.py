"""torchvision's classifiers, by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from torch import nn

from harness.errors import FullKeyError, InputError, check_choice
from harness.models.pretrained import Pretrained
from harness.models.resnet import image_channels
from harness.store.schema import DataInfo


def from_torchvision(
    input_shape: Sequence[int],
    num_classes: int,
    name: str,
    pretrained: bool | str | None = None,
    **options: Any,
) -> nn.Module:
    """`pretrained` is true, or the name of one set of weights. `options` go to the builder."""
    from torchvision import models

    name = check_choice("name", name, models.list_models(models))
    if (channels := image_channels(input_shape)) != 3:
        raise FullKeyError(
            "model.name",
            f"{name} takes 3 channels, and the images have {channels}. "
            "To repeat a grey channel, give three means: data.mean=[0.5,0.5,0.5]",
        )
    model = cast(nn.Module, models.get_model(name, num_classes=num_classes, **options))
    if pretrained:
        _take_what_fits(model, _weights(name, pretrained).get_state_dict(check_hash=True))
    return model


class Torchvision(Pretrained):
    """`from_torchvision` with `pretrained` set."""

    def __init__(self, name: str, pretrained: bool | str, **options: Any) -> None:
        self._name, self._pretrained, self._options = name, pretrained, options

    def data_defaults(self) -> dict[str, Any]:
        own = _weights(self._name, self._pretrained).transforms()
        return {"mean": own.mean, "std": own.std, "image_size": own.crop_size[0]}

    def build(self, info: DataInfo) -> nn.Module:
        given = {
            "input_shape": info.input_shape,
            "num_classes": info.class_count,
        }
        options: dict[str, Any] = given | self._options
        if not options["num_classes"]:
            raise FullKeyError("data.num_classes", "is required, so that the head fits the data")
        if str(self._name).lower() in ("googlenet", "inception_v3"):  # as their weights expect
            options = {
                "transform_input": True,
                "aux_logits": False,
                "init_weights": False,
            } | options
        fresh = self._pretrained if self.kept is None else None
        return from_torchvision(name=self._name, pretrained=fresh, **options)


def _weights(name: str, pretrained: bool | str) -> Any:
    from torchvision import models

    known = models.get_model_weights(check_choice("name", name, models.list_models(models)))
    return known[
        check_choice(
            "pretrained", "DEFAULT" if pretrained is True else pretrained, known.__members__
        )
    ]


def _take_what_fits(model: nn.Module, weights: dict[str, Any]) -> None:
    """All but the head, which is the last layer, and which keeps its own if its size differs."""
    own = model.state_dict()
    head = [name for name, _ in model.named_parameters()][-1].rpartition(".")[0] + "."
    resized = [
        n for n in weights if n.startswith(head) and n in own and own[n].shape != weights[n].shape
    ]
    for name in resized:
        weights[name] = own[name]
    # DenseNet's files say norm.1 for norm1.
    by_letters = {name.replace(".", ""): name for name in own}
    for name in [name for name in weights if name not in own]:
        weights[by_letters.get(name.replace(".", ""), name)] = weights.pop(name)
    if missing := model.load_state_dict(weights, strict=False).missing_keys:
        raise InputError("pretrained", f"these weights lack {missing[0]}, which the model has")
