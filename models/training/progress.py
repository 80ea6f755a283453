"""Turns each step's metrics into records and printed lines."""

import collections
import contextlib
from collections.abc import Callable, Mapping

from coda_jax.models.training.metrics import MetricsLog
from coda_jax.models.training.report import Report
from coda_jax.models.training.utilisation import Utilisation


class Progress:
    """Prints a line every `log_every` steps, which covers the steps since the last one."""

    def __init__(
        self,
        report: Report,
        log: MetricsLog | None,
        utilisation: Utilisation | None,
        *,
        steps: int,
        log_every: int,
    ) -> None:
        self._report, self._log, self._utilisation = report, log, utilisation
        self._steps, self._log_every = steps, log_every
        self._sums: collections.defaultdict[str, float] = collections.defaultdict(float)

    def bar(self, done: int) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Yields a function that counts one step."""
        return self._report.progress(done, self._steps)

    def trained(self, step: int, values: Mapping[str, float]) -> None:
        """`values` holds the `loss`, `grad_norm`, `learning_rate`, `tokens` and `seconds`."""
        sums, tokens, seconds = self._sums, values["tokens"], values["seconds"]
        sums["loss"] += values["loss"] * tokens
        sums["tokens"] += tokens
        sums["seconds"] += seconds
        if self._utilisation is not None:
            sums["at peak"] += (at_peak := self._utilisation.seconds_at_peak(tokens))
            values = {**values, "mfu": at_peak / seconds}
        self._write(step, values)
        if step in (1, self._steps) or step % self._log_every == 0:
            parts = [
                f"loss {sums['loss'] / max(sums['tokens'], 1):.3f}",
                f"grad norm {values['grad_norm']:.2f}",
                f"lr {values['learning_rate']:.2e}",
                f"{sums['tokens'] / sums['seconds']:,.0f} tokens/s",
            ]
            if self._utilisation is not None:
                parts.append(f"MFU {sums['at peak'] / sums['seconds']:.1%}")
            self._line(step, "  ".join(parts))
            sums.clear()

    def evaluated(self, step: int, loss: float) -> None:
        self._write(step, {"held_out_loss": loss})
        self._line(step, f"held-out loss {loss:.3f}")

    def saving(self, step: int) -> None:
        if self._log is not None:
            self._log.sync()
        self._line(step, "saving a checkpoint")

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        if self._log is not None:
            self._log.write(step, values)

    def _line(self, step: int, text: str) -> None:
        total = str(self._steps)
        self._report.line(f"step {step:>{len(total)}}/{total}  {text}")
