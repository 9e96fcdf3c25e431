"""The optimizers by name, with the options that each takes. An option left out keeps the library's default."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from tunecli.config.schema import Section

Decay = Annotated[float, Field(ge=0, lt=1)]
NonNegative = Annotated[float, Field(ge=0)]


class OptimizerOptions(Section):
    implementation: ClassVar[str]

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class Adam(OptimizerOptions):
    implementation = "torch.optim:Adam"
    betas: tuple[Decay, Decay] | None = None
    eps: NonNegative | None = None
    amsgrad: bool | None = None


class AdamW(Adam):
    implementation = "torch.optim:AdamW"


class SGD(OptimizerOptions):
    implementation = "torch.optim:SGD"
    momentum: NonNegative | None = None
    dampening: NonNegative | None = None
    nesterov: bool | None = None

    @model_validator(mode="after")
    def _nesterov_needs_momentum(self) -> Self:
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov needs a momentum and no dampening")
        return self


OPTIMIZERS: dict[str, type[OptimizerOptions]] = {"adamw": AdamW, "adam": Adam, "sgd": SGD}
