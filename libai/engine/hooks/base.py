"""What the training loop asks of a hook."""

from typing import Any


class HookBase:
    """Code that runs around the training loop, on every rank, with the trainer as `self.trainer`.

        before_train()
        for trainer.iter in range(trainer.start_iter, trainer.max_iter):
            before_step(); trainer.run_step(); after_step()
        after_train()

    `after_train` also runs after an exception; `trainer.iter == trainer.max_iter` means a clean end.
    """

    trainer: Any = None

    def before_train(self) -> None:
        pass

    def before_step(self) -> None:
        pass

    def after_step(self) -> None:
        pass

    def after_train(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run must get back: numbers, strings and tensors, in lists, deques and dicts.

        The trainer saves it in each checkpoint, and also tries it after the first update, so it must change nothing.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def is_due(trainer: Any, period: int | None) -> bool:
    """Whether `period` fires in this iteration. Every period fires in the last one."""
    done = trainer.iter + 1
    return done == trainer.max_iter or (period is not None and period > 0 and done % period == 0)
