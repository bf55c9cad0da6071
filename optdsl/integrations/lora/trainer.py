"""The training loop: iterations, validation, checkpoints and signals."""

import math
import signal
import statistics
import time
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

from optdsl.api.optimizer import Optimizer
from optdsl.diagnostics.errors import Error, OptdslWarning
from optdsl.integrations.lora import ranks
from optdsl.integrations.lora.batches import BatchStream
from optdsl.integrations.lora.checkpoint import (
    Checkpoint,
    LossHistory,
    Position,
    save_adapters,
    save_checkpoint,
)
from optdsl.integrations.lora.datasets import BatchError, TokenizedDataset
from optdsl.integrations.lora.model import flatten_weights
from optdsl.integrations.lora.step import TrainingStep, UpdateFault, is_finite
from optdsl.integrations.lora.upstream import lm_trainer, mx


class Reporter(Protocol):
    """The dicts are those that mlx-lm passes to a `TrainingCallback`."""

    def report_iteration(self, iteration: int) -> None: ...
    def report_training_loss(self, report: dict[str, Any]) -> None: ...
    def report_validation_loss(self, report: dict[str, Any]) -> None: ...
    def report_update_fault(self, iteration: int, fault: UpdateFault) -> None: ...
    def report_checkpoint(self, iteration: int) -> None: ...


class TrainingInterrupted(Exception):
    """A signal has stopped the run, and a checkpoint has been saved."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


class _PersistentNonFiniteError(Error):
    """No non-finite loss or gradient has reached the weights."""


class Trainer:
    def __init__(
        self,
        settings: SimpleNamespace,
        model: Any,
        optimizer: Optimizer,
        datasets: Mapping[str, TokenizedDataset],
        fingerprints: dict[str, str],
        assigned_names: Collection[str],
        releases_gradients: bool,
    ) -> None:
        """`assigned_names` are weights that differ from the pretrained ones, even if frozen."""
        self._settings, self._model, self._optimizer = settings, model, optimizer
        self._validation_set, self._fingerprints = datasets["valid"], fingerprints
        trained_names = set(flatten_weights(model.trainable_parameters()))
        self._saved_names = trained_names.union(assigned_names)
        # With LoRA or DoRA, mlx-lm rejects a file that has weights other than the adapters.
        is_full = settings.fine_tune_type == "full"
        self._adapter_names = self._saved_names if is_full else trained_names
        if omitted_names := sorted(self._saved_names - self._adapter_names):
            warnings.warn(
                f"`resume_adapter_file` sets {len(omitted_names)} frozen weights, such as"
                f" `{omitted_names[0]}`, which the saved adapters will lack; fuse them into"
                " `model` first, with mlx_lm.fuse",
                OptdslWarning,
                stacklevel=2,
            )
        self._stream = BatchStream(datasets["train"], settings)
        self._step = TrainingStep(model, optimizer, settings, releases_gradients)
        self.history = LossHistory()
        self.iteration = self._token_count = self._skip_count = self._signal_number = 0
        self._window_start = self._get_position()

    def restore_position(self, position: Position, history: LossHistory) -> None:
        self._stream.restore_position(position.stream)
        mx.random.seed(position.random_seed)
        self.iteration, self._token_count = position.iteration, position.token_count
        self._window_start, self.history = position, history

    def run_training(self, reporter: Reporter) -> None:
        """Train until `iters`, save, and leave the evaluation weights in the model."""
        self._reporter = reporter
        self._interval = SimpleNamespace(seconds=0.0, iteration_count=0, token_count=0)
        self._model.train()
        with self._record_signals():
            try:
                while self.iteration < self._settings.iters:
                    self._run_iteration()
            except (TrainingInterrupted, _PersistentNonFiniteError):
                self._save_run()
                raise
            except BatchError:
                # Saving is collective, and the other ranks have other batches.
                if ranks.get_rank_count() == 1:
                    self._save_run()
                raise
            self._save_run()
            self._validate_model()
        self._model.update(self._optimizer.evaluation_parameters(self._model))

    def _run_iteration(self) -> None:
        settings, iteration = self._settings, self.iteration + 1
        # mlx-lm takes the batch before it validates, and both use NumPy's generator.
        batch = self._stream.take_batch()
        if iteration == 1 or iteration % settings.steps_per_eval == 0:
            self._validate_model()
        start_time = time.perf_counter()
        loss, token_count = ranks.sum_over_ranks(self._step.accumulate_batch(batch))
        self.history.training[iteration] = loss / ranks.get_rank_count()
        self.iteration, self._token_count = iteration, self._token_count + int(token_count)
        fault = None
        if self._step.is_window_complete:
            fault = self._step.apply_window()
            self._window_start = self._get_position()
            self._skip_count = self._skip_count + 1 if fault else 0
        self._limit_cache()
        self._interval.seconds += time.perf_counter() - start_time
        self._interval.iteration_count += 1
        self._interval.token_count += token_count
        # This precedes all output, because the signal may have closed a pipe or the terminal.
        self._raise_if_signaled()
        self._reporter.report_iteration(iteration)
        if fault:
            self._handle_update_fault(fault)
        if iteration % settings.steps_per_report == 0 or iteration == settings.iters:
            self._report_training_loss()
        if iteration % settings.save_every == 0 and iteration < settings.iters:
            self._save_run()

    def _handle_update_fault(self, fault: UpdateFault) -> None:
        self._reporter.report_update_fault(self.iteration, fault)
        if self._skip_count > self._settings.max_skipped_updates:
            raise _PersistentNonFiniteError(
                f"stopped at iteration {self.iteration}: the loss or a gradient was not finite in"
                f" {self._skip_count} consecutive updates, and `max_skipped_updates` is"
                f" {self._settings.max_skipped_updates}. Lower the learning rate, or set"
                " --max-grad-norm. With --mask-prompt, check that the prompts are shorter than"
                f" `max_seq_length` = {self._settings.max_seq_length}"
            )

    def _report_training_loss(self) -> None:
        last, interval, optimizer = self.iteration, self._interval, self._optimizer
        first = last - (last - 1) % self._settings.steps_per_report
        losses = [self.history.training[iteration] for iteration in range(first, last + 1)]
        finite_losses = list(filter(math.isfinite, losses))
        report = {
            "iteration": last,
            "train_loss": statistics.fmean(finite_losses or [math.nan]),
            "iterations_per_second": interval.iteration_count / interval.seconds,
            "tokens_per_second": interval.token_count / interval.seconds,
            "trained_tokens": self._token_count,
            "peak_memory": mx.get_peak_memory() / 1e9,
        }
        if "lr" in optimizer.hyperparameters.aliases:
            # A default may depend on the parameter, and then has no single value.
            with suppress(Error):
                report["learning_rate"] = optimizer.learning_rate.item()
        interval.seconds = interval.iteration_count = interval.token_count = 0
        self._reporter.report_training_loss(report)

    def _validate_model(self) -> None:
        if not len(self._validation_set):
            return
        settings, start_time = self._settings, time.perf_counter()
        with self._use_evaluation_weights():
            try:
                loss = lm_trainer.evaluate(
                    self._model,
                    self._validation_set,
                    settings.batch_size,
                    settings.val_batches,
                    settings.max_seq_length,
                    clear_cache_threshold=settings.clear_cache_threshold,
                    progress_callback=self._raise_if_signaled,
                )
            except (RuntimeError, ValueError) as error:
                raise BatchError(
                    f"MLX cannot compute the loss of {self._validation_set.name}: {error}"
                ) from None
        self._model.train()
        self.history.validation[self.iteration] = loss
        seconds = time.perf_counter() - start_time
        report = {"iteration": self.iteration, "val_loss": loss, "val_time": seconds}
        self._reporter.report_validation_loss(report)

    def _save_run(self) -> None:
        settings, position = vars(self._settings), self._window_start
        directory = Path(self._settings.adapter_path)
        weights = flatten_weights(self._model.parameters())
        with self._use_evaluation_weights():
            evaluation_weights = flatten_weights(self._model.parameters())
        adapters = {name: evaluation_weights[name] for name in self._adapter_names}
        if not is_finite([self._model.trainable_parameters(), adapters]):
            raise Error(
                f"stopped at iteration {self.iteration}: the weights are not finite, so the files"
                f" in `{directory}` were not replaced. Lower the learning rate, or look for a"
                " division by zero in the rule"
            )
        history = LossHistory(
            {i: loss for i, loss in self.history.training.items() if i <= position.iteration},
            {i: loss for i, loss in self.history.validation.items() if i < position.iteration},
        )
        saved_weights = {name: weights[name] for name in self._saved_names}
        state, fingerprints = self._optimizer.state_dict(), self._fingerprints
        checkpoint = Checkpoint(settings, fingerprints, position, history, saved_weights, state)
        keeps_copy = self.iteration > 0 and self.iteration % self._settings.save_every == 0
        with ranks.synchronize_errors():
            if ranks.is_main_rank():
                save_checkpoint(directory, checkpoint)
                save_adapters(directory, adapters, settings, self.iteration if keeps_copy else None)
        self._reporter.report_checkpoint(self.iteration)

    def _get_position(self) -> Position:
        high_word, low_word = mx.random.state[0].tolist()
        seed = high_word << 32 | low_word
        return Position(self.iteration, self._stream.get_position(), seed, self._token_count)

    def _limit_cache(self) -> None:
        if mx.get_cache_memory() > self._settings.clear_cache_threshold:
            mx.clear_cache()

    @contextmanager
    def _use_evaluation_weights(self) -> Iterator[None]:
        training_weights = self._model.trainable_parameters()
        try:
            self._model.update(self._optimizer.evaluation_parameters(self._model))
            yield
        finally:
            self._model.update(training_weights)

    @contextmanager
    def _record_signals(self) -> Iterator[None]:
        """Postpone the first Ctrl-C to the end of the batch. A second one stops at once."""

        def record_signal(number: int, _: object) -> None:
            if self._signal_number == number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal_number = number

        # `mlx.launch` sends SIGTERM after a rank has failed, when the others cannot save.
        numbers = [signal.SIGINT, *[signal.SIGTERM] * (ranks.get_rank_count() == 1)]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` ignores it.
            numbers.append(signal.SIGHUP)
        with ExitStack() as stack:
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, record_signal))
            yield

    def _raise_if_signaled(self) -> None:
        if ranks.is_true_on_any_rank(bool(self._signal_number)):
            raise TrainingInterrupted(self._signal_number or signal.SIGINT)
