"""Loss scaling, which keeps small gradients from vanishing in fp16."""

from dataclasses import dataclass

from tunecli.config.schema import TrainSettings

_START = 65536.0
_GOOD_STEPS_TO_DOUBLE = 2000


@dataclass
class LossScale:
    value: float = 1.0
    is_dynamic: bool = False
    good_steps: int = 0

    @classmethod
    def of(cls, settings: TrainSettings) -> "LossScale":
        if settings.precision != "fp16" or settings.loss_scale == "off":
            return cls()
        return cls(_START, is_dynamic=True) if settings.loss_scale == "dynamic" else cls(settings.loss_scale)

    @property
    def can_shrink(self) -> bool:
        return self.is_dynamic and self.value > 1

    def update(self, *, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed and self.can_shrink:
            self.value /= 2
        elif self.is_dynamic and self.good_steps == _GOOD_STEPS_TO_DOUBLE:
            self.value, self.good_steps = self.value * 2, 0
