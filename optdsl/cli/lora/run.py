"""Runs `optdsl lora`: first every check that needs no model, then training and testing."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import typer
from rich.filesize import decimal

from optdsl.api.optimizer import Optimizer
from optdsl.cli import output, output_files
from optdsl.cli.lora.arguments import DEFAULTS
from optdsl.cli.lora.display import TerminalReporter, describe_memory, describe_optimizer
from optdsl.cli.lora.optimizers import OptimizerFactory
from optdsl.cli.lora.settings import list_changes, merge_settings, read_explicit_settings
from optdsl.diagnostics.errors import Error
from optdsl.inspection.explain import Explanation
from optdsl.integrations.lora import checkpoint as files
from optdsl.integrations.lora import memory, ranks
from optdsl.integrations.lora import model as models
from optdsl.integrations.lora.checkpoint import Checkpoint, LossHistory
from optdsl.integrations.lora.datasets import TokenizedDataset, TokenizerProxy, load_datasets
from optdsl.integrations.lora.step import describe_release_blocker
from optdsl.integrations.lora.trainer import Trainer, TrainingInterrupted
from optdsl.integrations.lora.upstream import lm_command, lm_utils

_SIGNAL_STATUS_BASE = 128


def run_command(arguments: Sequence[str]) -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    explicit = read_explicit_settings(arguments)
    with ExitStack() as stack:
        checkpoint = _open_adapter_directory(DEFAULTS | explicit, stack)
        settings = merge_settings(explicit, checkpoint.settings if checkpoint else None)
        run = _Run(settings, checkpoint)
        del checkpoint  # The run frees its arrays.
        run.execute_run()


def _open_adapter_directory(settings: Mapping[str, Any], stack: ExitStack) -> Checkpoint | None:
    """Lock the directory of a training run, and return its checkpoint for `resume`."""
    directory, resumes = Path(settings["adapter_path"]), settings["resume"]
    if resumes and settings["overwrite"]:
        raise Error("--resume continues a run and --overwrite replaces it; pass only one")
    with ranks.synchronize_errors():
        if ranks.is_main_rank() and (resumes or settings["train"]):
            has_checkpoint = (path := directory / files.CHECKPOINT_FILENAME).exists()
            if resumes and not has_checkpoint:
                raise Error(
                    f"--resume needs `{path}`, which does not exist. To start from adapters"
                    " without an optimizer state, pass --resume-adapter-file"
                )
            if has_checkpoint and not (resumes or settings["overwrite"]):
                raise Error(
                    f"`{directory}` has the checkpoint of an earlier run; pass --resume to continue"
                    " it, --overwrite to replace it, or another --adapter-path"
                )
            stack.enter_context(files.lock_directory(directory))
    return files.load_checkpoint(directory) if resumes else None


class _Run:
    def __init__(self, settings: SimpleNamespace, checkpoint: Checkpoint | None) -> None:
        """Raise for any problem that does not depend on the model."""
        self._settings, self._checkpoint = settings, checkpoint
        self._tokenizer = TokenizerProxy()
        self._initial_weights: dict[str, Any] = {}
        self._fingerprints: dict[str, str] = {}
        if settings.batch_size % (rank_count := ranks.get_rank_count()):
            raise Error(
                f"`batch_size` is {settings.batch_size}; expected a multiple of the {rank_count}"
                " ranks"
            )
        with ranks.synchronize_errors():
            if settings.train:
                self._factory = OptimizerFactory(settings)
                self._prepare_training()
            elif settings.adapter_path:
                for filename in (files.CONFIG_FILENAME, files.ADAPTER_FILENAME):
                    if not (path := Path(settings.adapter_path, filename)).is_file():
                        raise Error(
                            f"--test needs `{path}`, which does not exist. To test the model"
                            " without adapters, pass --adapter-path ''"
                        )
            self._datasets: dict[str, TokenizedDataset] = load_datasets(settings, self._tokenizer)
            if settings.train:
                self._record_fingerprint("data", self._datasets["train"].compute_fingerprint())

    def execute_run(self) -> None:
        settings = self._settings
        model, self._tokenizer.target = models.load_model(settings)
        if settings.train:
            self._train_model(model)
        elif settings.adapter_path:
            models.load_adapters(model, settings.adapter_path)
        if settings.test:
            self._test_model(model)

    def _test_model(self, model: Any) -> None:
        dataset = self._datasets["test"]
        # The batches are then those of a later run with only --test.
        np.random.seed(self._settings.seed)
        try:
            lm_command.evaluate_model(self._settings, model, dataset.records)
        except Exception as error:  # A chat template can raise any exception.
            # mlx-lm does not say which record has failed, but `dataset` raises an error that does.
            for index in range(len(dataset)):
                dataset[index]
            raise Error(f"cannot compute the perplexity on {dataset.name}: {error}") from None

    def _prepare_training(self) -> None:
        settings, checkpoint = self._settings, self._checkpoint
        if settings.plot and ranks.is_main_rank():
            output_files.check_plot_path(Path(settings.plot))
        if 0 < settings.iters < settings.grad_accumulation_steps:
            output.print_warning(
                f"`iters` = {settings.iters} counts batches, so with `grad_accumulation_steps` ="
                f" {settings.grad_accumulation_steps} the run makes no update"
            )
        optimizer = self._factory.create_optimizer()
        if checkpoint:
            if checkpoint.position.iteration > settings.iters:
                raise Error(
                    f"`iters` is {settings.iters}, but it counts from the start of the run, which"
                    f" has completed {checkpoint.position.iteration} iterations"
                )
            self._load_state(optimizer, checkpoint)
        elif settings.resume_adapter_file:
            if not (path := Path(settings.resume_adapter_file)).is_file():
                raise Error(f"`resume_adapter_file` is `{path}`, which is not a file")
            self._initial_weights, _ = files.load_arrays(path)

    def _load_state(self, optimizer: Optimizer, checkpoint: Checkpoint) -> None:
        try:
            optimizer.load_state_dict(checkpoint.optimizer_state)
        except Error as error:
            raise Error(
                f"--resume cannot continue `optimizer` = {checkpoint.settings['optimizer']} with"
                f" {self._settings.optimizer}: {error}"
            ) from None

    def _record_fingerprint(self, key: str, fingerprint: str) -> None:
        """A resumed run may find its `data` or its `model` at another path, but unchanged."""
        self._fingerprints[key] = fingerprint
        if self._checkpoint and self._checkpoint.fingerprints[key] != fingerprint:
            raise Error(
                f"--resume cannot change `{key}`: the contents of `{vars(self._settings)[key]}`"
                f" differ from those that the run read from `{self._checkpoint.settings[key]}`"
            )

    def _train_model(self, model: Any) -> None:
        trainer = self._create_trainer(model)
        reporter = TerminalReporter(self._settings, trainer.iteration)
        try:
            with reporter.show_progress():
                trainer.run_training(reporter)
        except TrainingInterrupted as interruption:
            if ranks.is_main_rank():
                output.print_line("Interrupted. To continue, run the command again with --resume.")
            raise typer.Exit(_SIGNAL_STATUS_BASE + interruption.signal_number) from None
        finally:
            if self._settings.plot and ranks.is_main_rank():
                self._save_plot(trainer.history)

    def _create_trainer(self, model: Any) -> Trainer:
        settings, checkpoint = self._settings, self._checkpoint
        self._record_fingerprint("model", models.compute_model_fingerprint(model))
        models.select_trainable_weights(model, settings)
        weights = checkpoint.weights if checkpoint else self._initial_weights
        source = files.CHECKPOINT_FILENAME if checkpoint else settings.resume_adapter_file
        assigned_names = models.assign_weights(model, weights, source) if source else set()
        optimizer = self._factory.create_optimizer(model)
        if checkpoint:
            self._load_state(optimizer, checkpoint)
        # This precedes the allocation of the state, which may be what exhausts the memory.
        explanation = optimizer.explain(model)
        blocker = explanation.release_blocker or describe_release_blocker(optimizer, settings)
        releases = not blocker and explanation.live_gradient_bytes < explanation.gradient_bytes
        self._print_summary(model, optimizer, explanation, blocker)
        optimizer.init(model)
        trainer = Trainer(
            settings, model, optimizer, self._datasets, self._fingerprints, assigned_names, releases
        )
        if checkpoint:
            trainer.restore_position(checkpoint.position, checkpoint.history)
        self._checkpoint, self._initial_weights = None, {}
        return trainer

    def _print_summary(
        self,
        model: Any,
        optimizer: Optimizer,
        explanation: Explanation,
        release_blocker: str | None,
    ) -> None:
        settings, datasets = self._settings, self._datasets
        token_count = max(datasets[split].sample_max_length() for split in ("train", "valid"))
        all_bytes, live_bytes = explanation.gradient_bytes, explanation.live_gradient_bytes
        gradient_bytes = all_bytes if release_blocker else live_bytes
        estimate = memory.estimate_memory(
            model, settings, explanation.state_bytes, gradient_bytes, token_count
        )
        if not ranks.is_main_rank():
            return
        total_count, rank_count = lm_utils.get_total_parameters(model), ranks.get_rank_count()
        rows = [
            ("model", f"{settings.model}, {total_count:,} weights"),
            ("training", f"{settings.fine_tune_type}, {explanation.elements:,} weights"),
            ("rule", describe_optimizer(optimizer)),
            ("data", f"{len(datasets['train']):,} records, {len(datasets['valid']):,} held out"),
            ("memory", describe_memory(estimate)),
        ]
        if live_bytes < all_bytes:
            held = f"held, because {release_blocker}"
            rows.append(("gradients", held if release_blocker else "released in the backward pass"))
        if rank_count > 1:
            rows.append(("ranks", f"{rank_count}, each with that memory"))
        if checkpoint := self._checkpoint:
            start = f"from iteration {checkpoint.position.iteration}"
            changes = list_changes(settings, checkpoint.settings)
            rows.append(("resume", "; ".join([start, *changes])))
        output.print_columns(rows)
        output.print_line()
        if sum(estimate.values()) > (limit := memory.get_memory_limit()):
            output.print_warning(
                f"the estimate exceeds the device's {decimal(limit)}; try --grad-checkpoint, a"
                " smaller --batch-size or --max-seq-length, or --set state_dtype=int8"
            )

    def _save_plot(self, history: LossHistory) -> None:
        settings, path = self._settings, Path(self._settings.plot)
        title = f"{settings.model}\n{settings.fine_tune_type} with {settings.optimizer}"
        # matplotlib is slow to load.
        image = import_module("optdsl.experiments.plots.fine_tuning").render_fine_tuning(
            title, history.training, history.validation, output_files.get_image_format(path)
        )
        output_files.write_file(path, image)
