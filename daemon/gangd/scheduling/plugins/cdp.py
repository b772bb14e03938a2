from gangd.cluster.job import Bind, Job
from gangd.scheduling.plugin import Arguments, Plugin
from gangd_schemas.quantities import parse_duration_ms


class Cooldown(Plugin):
    """Spares tasks younger than their job's `cooldown`, or else the argument's."""

    treats_twins_alike = True

    def __init__(self, arguments: Arguments) -> None:
        self._default_ms = arguments.duration_ms("cooldown", 0)

    def victims(self, claimant: Job, victim: Job, binds: list[Bind]) -> list[Bind]:
        own = victim.spec.cooldown
        cooldown_ms = self._default_ms if own is None else parse_duration_ms(own)
        for bind in binds:
            self.cycle.wake_at(bind.time_ms + cooldown_ms)
        return [bind for bind in binds if bind.time_ms + cooldown_ms <= self.cycle.now_ms]
