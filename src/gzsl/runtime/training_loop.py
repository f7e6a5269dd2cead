"""The step counter, learning rate schedule, loss curve and checkpoint of a training loop."""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load, save_file
from torch import Tensor

from gzsl.errors import GzslError
from gzsl.io.atomic import atomic_write
from gzsl.runtime import distributed
from gzsl.runtime.checkpoint import ResumeDir

Curve = list[dict[str, float]]
CHECKPOINT_INTERVAL_SECONDS = 30  # seconds between checkpoints
_MAX_CURVE_POINTS = 50
# Keys of the checkpoint file. All other keys are `<parameter index>/<state name>`.
_PROGRESS_KEY = "place"
_CPU_RNG_KEY = "random"
_DEVICE_RNG_KEY = "device random"
_PARAMETER_STATE_NAME = "value"


class TrainingLoop:
    """A resumable loop. Run one step for each index in `remaining`, and then call `advance`.

    A checkpoint holds the parameters, the optimizer state and torch's RNG state. The constructor
    restores them, so construct the loop immediately before its first step.

    Attributes:
        remaining: The indices of the steps that were still to run at construction.
        done: The number of completed steps.
        curve: Up to 50 rows, each with `step` and the mean metrics since the previous row.
    """

    def __init__(
        self,
        optimizers: Sequence[torch.optim.Optimizer],
        step_count: int,
        rate_setting: str,
        resume: ResumeDir,
        schedule: Callable[[int], float] = lambda step: 1.0,
    ) -> None:
        """Initialize the loop, and restore the checkpoint at `resume` if it exists.

        Args:
            optimizers: The optimizers of all trained parameters.
            step_count: The total number of steps.
            rate_setting: The name of the learning rate in params.yaml, for the divergence error.
            resume: The path of the checkpoint file.
            schedule: Maps a step index to the multiplier of the initial learning rates.
        """
        self._step_count = step_count
        self._rate_setting = rate_setting
        self._checkpoint_path = resume.path
        self._schedule = schedule
        self._initial_rates = [
            (group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups
        ]
        self._optimizer_by_parameter = {
            parameter: optimizer
            for optimizer in optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        self._device = next(iter(self._optimizer_by_parameter)).device
        # These stay on the device, since reading them at each step would synchronize a GPU.
        self._pending_metrics: list[Tensor] = []
        self._last_checkpoint_time = time.monotonic()
        self.curve: Curve = []
        self.done = 0
        if self._checkpoint_path and self._checkpoint_path.exists():
            self._load_checkpoint(self._checkpoint_path)
        self.remaining = range(self.done, step_count)
        self._set_learning_rates()

    def advance(self, metrics: Mapping[str, Tensor]) -> None:
        """Record the scalar `metrics` of one step, save a checkpoint if due, and update the rates.

        Raise `GzslError` if a metric or a parameter is not finite. That is checked only at curve
        points and checkpoints.
        """
        self.done += 1
        is_last_step = self.done == self._step_count
        if metrics:
            self._pending_metrics.append(torch.stack(list(metrics.values())).detach())
            if is_last_step or self.done % math.ceil(self._step_count / _MAX_CURVE_POINTS) == 0:
                self._append_curve_point(list(metrics))
        if (
            is_last_step
            or time.monotonic() - self._last_checkpoint_time >= CHECKPOINT_INTERVAL_SECONDS
        ):
            self._require_finite([*self._pending_metrics, *self._optimizer_by_parameter])
            if self._checkpoint_path and distributed.is_main_process():
                self._save_checkpoint(self._checkpoint_path)
            self._last_checkpoint_time = time.monotonic()
        self._set_learning_rates()

    def _append_curve_point(self, metric_names: list[str]) -> None:
        means = torch.stack(self._pending_metrics).mean(0)
        self._pending_metrics = []
        self._require_finite([means])
        mean_by_name = dict(zip(metric_names, means.tolist(), strict=True))
        self.curve.append({"step": self.done, **mean_by_name})

    def _set_learning_rates(self) -> None:
        if self.done < self._step_count:
            for group, initial_rate in self._initial_rates:
                group["lr"] = initial_rate * self._schedule(self.done)

    def _require_finite(self, tensors: list[Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise GzslError(
                f"training diverged by step {self.done} of {self._step_count} (the loss is no "
                f"longer finite): lower {self._rate_setting}"
            )

    def _save_checkpoint(self, path: Path) -> None:
        pending_metrics = [values.tolist() for values in self._pending_metrics]
        progress = json.dumps([self.done, self.curve, pending_metrics])
        tensors = {
            _PROGRESS_KEY: torch.frombuffer(bytearray(progress.encode()), dtype=torch.uint8),
            _CPU_RNG_KEY: torch.get_rng_state(),
        }
        if self._device.type != "cpu":
            device_module = torch.get_device_module(self._device)
            tensors[_DEVICE_RNG_KEY] = device_module.get_rng_state(self._device)
        for index, (parameter, optimizer) in enumerate(self._optimizer_by_parameter.items()):
            state = {_PARAMETER_STATE_NAME: parameter, **optimizer.state.get(parameter, {})}
            for state_name, value in state.items():
                tensors[f"{index}/{state_name}"] = value.detach().cpu().contiguous()
        with atomic_write(path) as temp_path:
            save_file(tensors, temp_path)

    @torch.no_grad()
    def _load_checkpoint(self, path: Path) -> None:
        tensors = load(path.read_bytes())
        progress = tensors.pop(_PROGRESS_KEY).numpy().tobytes()
        self.done, self.curve, pending_metrics = json.loads(progress)
        self._pending_metrics = list(torch.tensor(pending_metrics, device=self._device))
        torch.set_rng_state(tensors.pop(_CPU_RNG_KEY))
        if self._device.type != "cpu":
            device_module = torch.get_device_module(self._device)
            device_module.set_rng_state(tensors.pop(_DEVICE_RNG_KEY), self._device)
        parameters = list(self._optimizer_by_parameter)
        for key, value in tensors.items():
            index, state_name = key.split("/")
            parameter = parameters[int(index)]
            if state_name == _PARAMETER_STATE_NAME:
                parameter.copy_(value)
            else:
                # Fused optimizers require a moment to have the memory layout of its parameter.
                template = parameter if value.ndim else value.to(self._device)
                state = self._optimizer_by_parameter[parameter].state[parameter]
                state[state_name] = torch.empty_like(template).copy_(value)
