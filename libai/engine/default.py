"""The trainer that builds everything from a config. Override any `build_*` method to change one part."""

import contextlib
import copy
import functools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from libai import models, optim, parallel
from libai.adapters.lora import warn_of_idle_adapters
from libai.checkpoint import Checkpointer
from libai.checkpoint.hooks import restore_hook
from libai.checkpoint.model_attributes import ModelAttributes
from libai.config import instantiate, try_get_key
from libai.config.check import with_defaults
from libai.config.instantiate import instantiate_offering
from libai.config.known_keys import defaults
from libai.data import DistTensorData, Instance
from libai.data.classes import match_classes
from libai.data.seeding import seed_generators
from libai.engine import hooks, loaders
from libai.engine.bitwise import BitwiseTrainer, require_bitwise_step
from libai.engine.dry_run import try_one_update
from libai.engine.harness import harness_evaluation, has_tasks
from libai.engine.hooks.base import HookBase
from libai.engine.hooks.evaluating import TextSample
from libai.engine.hooks.measuring import OpProfile, PipelineTrace, ResourceMeter
from libai.engine.hooks.stopping import SaveOnTerminate
from libai.engine.length import resolve_length, schedule_config
from libai.engine.model_checks import check_model, check_training_memory
from libai.engine.plan import RunPlan
from libai.engine.planning import plan_for_trainer
from libai.engine.run_start import start_of
from libai.engine.startup import default_setup
from libai.engine.trainer import EagerTrainer, GraphTrainer, TrainerBase, keeps_values
from libai.errors import DataError
from libai.evaluation import inference_on_dataset, print_csv_format
from libai.hub.pretrained import pretrained_vocab_size
from libai.hub.run_model import seeded_model, weights_to_load
from libai.optim.prepare import prepare_optimizer
from libai.runtime import flow, nn
from libai.tokenizer import build_tokenizer
from libai.tokenizer.build import fit_vocabulary
from libai.utils.events import (
    CommonMetricPrinter,
    EventWriter,
    JSONWriter,
    TensorboardXWriter,
    WandbWriter,
)
from libai.utils.logger import release_log

__all__ = ["DefaultTrainer", "default_setup"]
logger = logging.getLogger(__name__)


def build_checkpointer(cfg: DictConfig, model: nn.Module, **checkpointables: Any) -> Checkpointer:
    settings = cfg.train.checkpointer
    options = ("consolidated", "background", "chunk_bytes", "storage_options", "allow_missing")
    folder = settings.save_dir or cfg.train.output_dir
    return Checkpointer(model, folder, **{key: settings[key] for key in options}, **checkpointables)


def builds_own_graph(trainer_class: Any) -> bool:
    return getattr(trainer_class.build_graph, "__qualname__", "") != "DefaultTrainer.build_graph"


class DefaultTrainer(TrainerBase):
    """Call `default_setup(cfg, args)` first, then `DefaultTrainer(cfg).train()`, on every rank."""

    def __init__(self, cfg: DictConfig) -> None:
        super().__init__()
        self.cfg, self._start = with_defaults(cfg), start_of(cfg)
        self._start.cancel_commit_at_exit()
        plan = plan_for_trainer(cfg, builds_own_graph(type(self)))
        self.global_batch_size = plan.global_batch_size

        seed_generators("data", cfg.train.seed)  # the same on every rank, however the script has seeded
        self.tokenizer = self.build_tokenizer(cfg)
        self.train_loader, *held_out = self.build_train_loader(cfg, self.tokenizer)
        self.test_loader = [loader for loader in held_out if loader is not None]
        self.test_loader += self.build_test_loader(cfg, self.tokenizer)
        self._start.note_inputs(
            self.tokenizer, {"train": self.train_loader, **loaders.named(self.test_loader)}
        )
        self.auto_scale_hyperparams(cfg, self.train_loader)
        self.max_iter = cfg.train.train_iter

        self.model = seeded_model(self.build_model, cfg)
        self.model.train()
        self._model_attributes = ModelAttributes(self.model)
        check_model(self.model, plan)
        self.score_tasks = harness_evaluation(cfg, self.model, self.tokenizer, cfg.train.evaluation.enabled)
        self.optimizer = self.build_optimizer(cfg, self.model)
        check_training_memory(self.model, self.optimizer, plan.use_graph)
        prepare_optimizer(
            self.optimizer, self.model, functools.partial(self.build_optimizer, cfg, self.model)
        )
        self.lr_scheduler = self.build_lr_scheduler(cfg, self.optimizer)
        ema = cfg.train.ema
        self.weight_average = optim.WeightAverage(self.model, ema.decay) if ema.enabled else None
        if not ema.enabled and ema.decay != defaults("train")["ema"]["decay"]:
            logger.warning("train.ema.decay has no effect, because train.ema.enabled is False.")

        self.graph_train = self.graph_eval = None
        self._trainer = self._build_updater(cfg, plan)
        self._trainer.seed, self._trainer.by_sample = cfg.train.seed, cfg.train.random_by_sample

        self._hook_states: dict[str, Any] = {}
        self.checkpointer = build_checkpointer(
            cfg,
            self.model,
            optimizer=self.optimizer,
            lr_scheduler=self.lr_scheduler,
            trainer=self,
            ema=self.weight_average,
        )
        resume = bool(cfg.train.get("resume"))
        if not self._start.dry_run:
            self.checkpointer.claim(resume=resume, leaving=self._start.leaving(self.checkpointer.save_dir))
        self.resume_or_load(resume)
        self.register_hooks(self.build_hooks())

    @property
    def _trainer(self) -> Any:
        """What takes one step. A subclass may assign its own `EagerTrainer`, which goes on from the run's progress."""
        return self._updater

    @_trainer.setter
    def _trainer(self, updater: Any) -> None:
        earlier: Any = getattr(self, "_updater", None)
        if all(isinstance(each, EagerTrainer | GraphTrainer) for each in (earlier, updater)):
            updater.seed, updater.by_sample = earlier.seed, earlier.by_sample
            updater.load_state_dict(earlier.state_dict())
        self._updater: Any = updater

    def _build_updater(self, cfg: DictConfig, plan: RunPlan) -> EagerTrainer | GraphTrainer:
        model, steps = self.model, plan.accumulation_steps
        if plan.bitwise:
            return BitwiseTrainer(model, self.train_loader, self.optimizer, steps, recompute=plan.recompute)
        if plan.use_graph:
            self.graph_train = self.build_graph(cfg, model, self.optimizer, self.lr_scheduler, is_train=True)
            self.graph_eval = self.build_graph(cfg, model, is_train=False)
            return GraphTrainer(self.graph_train, self.train_loader, steps)
        return EagerTrainer(
            model, self.train_loader, self.optimizer, steps, amp=plan.amp, recompute=plan.recompute
        )

    def resume_or_load(self, resume: bool = True) -> None:
        """With `resume`, go on from the last checkpoint. Without, or if there is none, take `train.load_weight`."""
        loaded = self.checkpointer.resume_or_load(weights_to_load(self.cfg), resume=resume)
        match_classes(self.model, self.train_loader, self.test_loader)
        self.iter = self.start_iter = loaded.get("iter", 0)
        self._start.first_iteration = self.start_iter
        self.cfg.dataloader.consumed_samples = self._trainer.consumed_samples

    def state_dict(self) -> dict[str, Any]:
        attributes, states, failures = self._model_attributes.state_dict(), {}, []
        for name, hook in self._named_hooks().items():
            try:
                if own := hook.state_dict():
                    states[name] = own
            except Exception as failure:  # perhaps on this rank only, while the others wait in a later hook
                failures.append(failure)
        if failures:
            raise failures[0]
        state: dict[str, Any] = {"progress": self._trainer.state_dict(), "hooks": states}
        if self._start.tokenizer_digest:
            state["tokenizer"] = self._start.tokenizer_digest
        if attributes:
            state["model_attributes"] = attributes
        if names := loaders.label_names(self.train_loader):
            return {**state, "label_names": names}  # so that an export does not need the data
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._trainer.load_state_dict(state["progress"])
        self._model_attributes.load_state_dict(state.get("model_attributes", {}))
        self._hook_states = dict(state["hooks"])  # kept until training starts: scripts register hooks later

    def _restore_hooks(self) -> None:
        named = self._named_hooks()
        for name, state in self._hook_states.items():
            if name in named:
                restore_hook(named[name], state)
            else:
                logger.warning("The checkpoint has the state of a hook %s, which this run lacks.", name)
        self._hook_states = {}

    def _named_hooks(self) -> dict[str, HookBase]:
        seen: Counter[str] = Counter()
        named = {}
        for hook in self._hooks:
            name = type(hook).__name__
            named[f"{name}_{seen[name]}"] = hook
            seen[name] += 1
        return named

    def build_hooks(self) -> list[HookBase]:
        train, evaluation = self.cfg.train, self.cfg.train.evaluation
        evaluates = evaluation.enabled and (bool(self.test_loader) or has_tasks(self.cfg))
        if evaluation.enabled and not evaluates:
            logger.info("There is no evaluation, because the config has no dataloader.test.")
        model = self.model if self.graph_eval is None else self.graph_eval
        built: list[HookBase] = [
            hooks.IterationTimer(),
            ResourceMeter(self.global_batch_size, train.log_period),
            hooks.LRScheduler(),
            hooks.ProgressBar(self.max_iter),
        ]
        if train.profile.enabled:
            built.append(OpProfile(train.profile.start_iter, train.profile.iters))
        if evaluates:
            self.build_evaluator(
                self.cfg
            )  # a wrong option or a missing library shows now, not after training
            built.append(hooks.EvalHook(evaluation.eval_period, lambda: self._evaluate(model)))
        # Rows are written before checkpoints, so that a resumed run has every row.
        if parallel.is_main_process() and not self._start.dry_run:
            built.append(hooks.PeriodicWriter(self.build_writers(), train.log_period))
        if evaluates:
            best = evaluation.eval_period, self.checkpointer, evaluation.eval_metric, evaluation.eval_mode
            built.append(hooks.BestCheckpointer(*best))
        saver = hooks.PeriodicCheckpointer(
            self.checkpointer, train.checkpointer.period, self.max_iter, train.checkpointer.max_to_keep
        )
        minutes = train.checkpointer.period_minutes, train.time_limit_minutes
        built += [saver, SaveOnTerminate(saver, *minutes)]
        if train.dist.pipeline_trace_iter is not None and parallel.get_pipeline_parallel_size() > 1:
            assert isinstance(self._trainer, EagerTrainer)
            path = Path(train.output_dir, "trace.json")
            built.append(PipelineTrace(self._trainer.executor.runner, train.dist.pipeline_trace_iter, path))
        if train.sample.enabled:
            built.append(
                TextSample(train.sample, self.tokenizer, try_get_key(self.cfg, "model.cfg.max_seq_length"))
            )
        return built

    def _evaluate(self, model: Any) -> dict[str, Any]:
        with self.evaluation_weights():
            results = self.test(self.cfg, self.test_loader, model)
            return {**(results or {}), **scores} if (scores := self.score_tasks()) else results

    def evaluation_weights(self) -> contextlib.AbstractContextManager:
        """Inside, the model has the weights that are evaluated: their average, if `train.ema` says so."""
        if self.weight_average is None or not self.cfg.train.ema.evaluate:
            return contextlib.nullcontext()
        return self.weight_average.applied()

    def build_writers(self) -> list[EventWriter]:
        folder, window = Path(self.cfg.train.output_dir), self.cfg.train.log_period
        writers = [
            CommonMetricPrinter(self.global_batch_size, self.max_iter),
            JSONWriter(folder / "metrics.json", window),
            TensorboardXWriter(folder, window),
        ]
        wandb = dict(self.cfg.train.wandb)
        if wandb.pop("enabled"):
            writers.append(WandbWriter(folder, window, **wandb))
        return writers

    def train(self) -> None:  # type: ignore[override]
        self._restore_hooks()
        if self.start_iter >= self.max_iter:
            logger.info(
                "The run has done %d of %d iterations; nothing is left.", self.start_iter, self.max_iter
            )
            release_log()
        elif self._start.dry_run:
            try_one_update(self)
        else:
            logger.info("Training from iteration %d to %d", self.start_iter, self.max_iter)
            super().train(self.start_iter, self.max_iter)

    def before_train(self) -> None:
        self.storage.samples = self._trainer.consumed_samples
        self.storage.tokens = self._trainer.consumed_tokens
        super().before_train()

    def after_step(self) -> None:
        if self.cfg.train.bitwise:
            require_bitwise_step(self._trainer)
        self._start.commit()  # The first update has worked, so the run is sure to start.
        if self.iter == self.start_iter:
            warn_of_idle_adapters(self.model)
        if self.weight_average is not None:
            self.weight_average.update()
        # A checkpoint must hold what every other hook made of this iteration, also those registered later.
        for hook in sorted(
            self._hooks, key=lambda h: isinstance(h, hooks.PeriodicCheckpointer | SaveOnTerminate)
        ):
            hook.after_step()

    def run_step(self) -> None:  # type: ignore[override]
        self._trainer.iter = self.iter
        self._trainer.run_step(self.get_batch, self.cfg.train.input_placement_device)

    @classmethod
    @keeps_values
    def get_batch(
        cls, data: Instance, input_placement_device: str = "cuda", mixup_func: Any = None
    ) -> dict[str, Any]:
        """A loader's batch as the global tensors that `forward` is called with."""
        if not isinstance(data, Instance):
            raise DataError(f"A loader must give libai.data.Instance batches, not {type(data).__name__}.")
        if mixup_func is not None:
            data.images.tensor, data.labels.tensor = mixup_func(data.images.tensor, data.labels.tensor)
        batch = {}
        for name, value in data.get_fields().items():
            if isinstance(value, flow.Tensor) and value.is_local:
                value = DistTensorData(value)
            if isinstance(value, DistTensorData):
                value = copy.copy(value)  # a loader may hand out the same batch again
                value.to_global(device_type=input_placement_device)
                value = value.tensor
            batch[name] = value
        return batch

    @classmethod
    def build_tokenizer(cls, cfg: DictConfig) -> Any:
        """The tokenizer, if the config has one. It sets `model.cfg.vocab_size` if that is None or to be padded."""
        if try_get_key(cfg, "tokenization") is None:
            return None
        tokenizer = build_tokenizer(cfg.tokenization)
        fit_vocabulary(cfg, tokenizer, pretrained_vocab_size(cfg.get("model")))
        return tokenizer

    @classmethod
    def build_model(cls, cfg: DictConfig) -> nn.Module:
        return models.build_model(cfg.model)

    @classmethod
    def build_graph(
        cls,
        cfg: DictConfig,
        model: nn.Module,
        optimizer: Any = None,
        lr_scheduler: Any = None,
        is_train: bool = True,
    ) -> Any:
        return models.build_graph(cfg, model, optimizer, lr_scheduler, is_train)

    @classmethod
    def build_optimizer(cls, cfg: DictConfig, model: nn.Module) -> Any:
        return optim.build_optimizer(cfg.optim, model)

    @classmethod
    def build_lr_scheduler(cls, cfg: DictConfig, optimizer: Any) -> Any:
        node = schedule_config(cfg)
        lengths = dict(max_iter=cfg.train.get("train_iter"), warmup_iter=cfg.train.get("warmup_iter", 0))
        return None if node is None else instantiate_offering(node, lengths, optimizer=optimizer)

    @classmethod
    def build_train_loader(cls, cfg: DictConfig, tokenizer: Any = None) -> tuple[Any, Any, Any]:
        """The train loader, and the validation and test loaders that its builder may have split off."""
        built = loaders.build_loader(
            cfg, cfg.dataloader.get("train"), "dataloader.train", tokenizer, training=True
        )
        return built if isinstance(built, tuple) else (built, None, None)

    @classmethod
    def build_test_loader(cls, cfg: DictConfig, tokenizer: Any = None) -> list[Any]:
        return [
            loaders.build_loader(cfg, node, key, tokenizer, training=False)
            for key, node in loaders.test_nodes(cfg)
        ]

    @classmethod
    def build_evaluator(cls, cfg: DictConfig) -> Any:
        return instantiate(cfg.train.evaluation.evaluator)

    @classmethod
    def auto_scale_hyperparams(cls, cfg: DictConfig, data_loader: Any) -> None:
        dataset = getattr(data_loader, "dataset", None)
        resolve_length(cfg, len(dataset) if hasattr(dataset, "__len__") else None)  # type: ignore[arg-type]

    @classmethod
    def test(
        cls, cfg: DictConfig, test_loaders: Sequence[Any], model: Any, evaluator: Any = None
    ) -> dict[str, Any]:
        """Each test set's results by its name; with one test set, its results alone."""
        batch_size, results = cfg.train.test_micro_batch_size * parallel.get_data_parallel_size(), {}
        for name, loader in loaders.named(test_loaders).items():
            results[name] = inference_on_dataset(
                model,
                loader,
                batch_size,
                cfg.train.evaluation.eval_iter,
                cls.get_batch,
                cfg.train.input_placement_device,
                cls.build_evaluator(cfg) if evaluator is None else evaluator,
            )
            logger.info("Evaluation results for %s:", name)
            print_csv_format(results[name])
        return next(iter(results.values())) if len(results) == 1 else results
