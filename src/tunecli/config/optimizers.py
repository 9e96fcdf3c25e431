"""The optimizers by name, with the options that each takes. An option left out keeps the library's default."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from tunecli.config.schema import MAX_NUMBER, NonNegative, Section

Decay = Annotated[float, Field(ge=0, lt=1)]


class OptimizerOptions(Section):
    implementation: ClassVar[str]
    takes_shards: ClassVar[bool] = True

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


class Adamax(OptimizerOptions):
    implementation = "torch.optim:Adamax"
    betas: tuple[Decay, Decay] | None = None
    eps: NonNegative | None = None


class AdamW8bit(Adamax):
    implementation = "bitsandbytes.optim:AdamW8bit"
    takes_shards = False


class Adadelta(OptimizerOptions):
    implementation = "torch.optim:Adadelta"
    rho: Annotated[float, Field(ge=0, le=1)] | None = None
    eps: NonNegative | None = None


class Adafactor(OptimizerOptions):
    implementation = "torch.optim:Adafactor"
    takes_shards = False
    beta2_decay: Annotated[float, Field(le=0)] | None = None
    eps: tuple[NonNegative | None, NonNegative] | None = None
    d: Annotated[float, Field(ge=1, le=MAX_NUMBER)] | None = None


class Adagrad(OptimizerOptions):
    implementation = "torch.optim:Adagrad"
    lr_decay: NonNegative | None = None
    initial_accumulator_value: NonNegative | None = None
    eps: NonNegative | None = None


class ASGD(OptimizerOptions):
    """Without `t0`, which sets only an average of the weights that is never used."""

    implementation = "torch.optim:ASGD"
    takes_shards = False
    lambd: NonNegative | None = None
    alpha: Annotated[float, Field(ge=0, le=100)] | None = None


class RMSprop(OptimizerOptions):
    implementation = "torch.optim:RMSprop"
    alpha: Decay | None = None
    eps: NonNegative | None = None
    momentum: NonNegative | None = None
    centered: bool | None = None


class Rprop(OptimizerOptions):
    implementation = "torch.optim:Rprop"
    takes_shards = False
    etas: tuple[Annotated[float, Field(gt=0, lt=1)], Annotated[float, Field(gt=1, le=MAX_NUMBER)]] | None = None
    step_sizes: tuple[NonNegative, NonNegative] | None = None


OPTIMIZERS: dict[str, type[OptimizerOptions]] = {
    "adadelta": Adadelta,
    "adafactor": Adafactor,
    "adagrad": Adagrad,
    "adam": Adam,
    "adamax": Adamax,
    "adamw": AdamW,
    "adamw-8bit": AdamW8bit,
    "asgd": ASGD,
    "rmsprop": RMSprop,
    "rprop": Rprop,
    "sgd": SGD,
}
