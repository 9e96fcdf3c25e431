"""Lists the optimizers by name, with the options that each takes. An option left out keeps the library's default."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import ConfigDict, Field, create_model, model_validator

from tunecli.config.schema import MAX_NUMBER, NonNegative, Section

Decay = Annotated[float, Field(ge=0, lt=1)]
Betas = tuple[Decay, Decay]
Etas = tuple[Annotated[float, Field(gt=0, lt=1)], Annotated[float, Field(gt=1, le=MAX_NUMBER)]]


class OptimizerOptions(Section):
    model_config = ConfigDict(use_attribute_docstrings=False)  # `create_model` leaves no source to read them from
    implementation: ClassVar[str]
    takes_shards: ClassVar[bool] = True

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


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


def _options(implementation: str, *, takes_shards: bool = True, **types: Any) -> type[OptimizerOptions]:
    """Returns the schema of an optimizer whose options have these types, and need no check against each other."""
    fields: dict[str, Any] = {name: (kind | None, None) for name, kind in types.items()}
    schema = create_model(implementation.partition(":")[2], __base__=OptimizerOptions, **fields)
    schema.implementation, schema.takes_shards = implementation, takes_shards
    return schema


OPTIMIZERS: dict[str, type[OptimizerOptions]] = {
    "adadelta": _options("torch.optim:Adadelta", rho=Annotated[float, Field(ge=0, le=1)], eps=NonNegative),
    "adafactor": _options(
        "torch.optim:Adafactor",
        takes_shards=False,
        beta2_decay=Annotated[float, Field(le=0)],
        eps=tuple[NonNegative | None, NonNegative],
        d=Annotated[float, Field(ge=1, le=MAX_NUMBER)],
    ),
    "adagrad": _options(
        "torch.optim:Adagrad", lr_decay=NonNegative, initial_accumulator_value=NonNegative, eps=NonNegative
    ),
    "adam": _options("torch.optim:Adam", betas=Betas, eps=NonNegative, amsgrad=bool),
    "adamax": _options("torch.optim:Adamax", betas=Betas, eps=NonNegative),
    "adamw": _options("torch.optim:AdamW", betas=Betas, eps=NonNegative, amsgrad=bool),
    "adamw-8bit": _options("bitsandbytes.optim:AdamW8bit", takes_shards=False, betas=Betas, eps=NonNegative),
    # ASGD's `t0` is left out: it sets only an average of the weights that is never used.
    "asgd": _options(
        "torch.optim:ASGD", takes_shards=False, lambd=NonNegative, alpha=Annotated[float, Field(ge=0, le=100)]
    ),
    "rmsprop": _options("torch.optim:RMSprop", alpha=Decay, eps=NonNegative, momentum=NonNegative, centered=bool),
    "rprop": _options("torch.optim:Rprop", takes_shards=False, etas=Etas, step_sizes=tuple[NonNegative, NonNegative]),
    "sgd": SGD,
}
