"""One worker's whole run: write replies, train on them, and if it is the first worker, export and time the head.

The time is split between writing and training. If the disk's share fills before the writing time is up, the run goes in
rounds, and each round's replies replace those of the last.
"""

import gc
import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from statistics import fmean

import torch

from ..parallel.mesh import Mesh
from ..parallel.topology import usable_cores
from ..serve_app.text.tokenizer import Tokenizer
from ..workers.checkpoint.checkpoint import Checkpoint
from .acceptance import HeadAcceptance
from .config import MAX_PROMPT_TOKENS, TrainingConfig
from .export import export_head
from .prompts import Prompts
from .questions import Questions
from .recipe import block_recipe_for, recipe_for
from .speedup import measure_speedup
from .stopwatch import Stopwatch
from .store import SampleIntake, SampleStore
from .target_tables import load_tables
from .trainer import Trainer
from .work_folder import WorkFolder, write_json
from .writer import Writer, text_limit

logger = logging.getLogger(__name__)

_WRITING_SHARE = 0.55
_TIMING_SHARE = 0.03
_MOST_TIMING_SECONDS = 60
_SAVING_SECONDS = 30  # between saves, and the lines of progress that come with them
_SAVING_SHARE = 0.04  # of the training time, for checkpoints and evaluations


class Worker:
    """`is_interrupted` is asked between steps. Once it says so, the worker saves and raises KeyboardInterrupt."""

    def __init__(
        self, config: TrainingConfig, prompts: Prompts | None, mesh: Mesh, is_interrupted: Callable[[], bool] = bool
    ) -> None:
        watch = Stopwatch()
        self._team = mesh.dp
        self._device = mesh.device
        self._is_interrupted = is_interrupted
        self._threads = config.engine.cpu_threads or max(1, usable_cores() // mesh.ranks_on_node)
        engine_threads = max(1, self._threads // config.engine.tensor_parallel_size)
        self._config = replace(config, engine=replace(config.engine, cpu_threads=engine_threads))
        self._target = Checkpoint(config.engine)
        self._folder = WorkFolder(config.work_dir)
        rank = self._team.rank
        workers = self._team.size
        model = self._target.model_config

        self._longest = text_limit(config, self._target)
        tokenizer = Tokenizer(self._target.tokenizer_folder, self._target.max_model_len, config.chat_template)
        longest_prompt = min(MAX_PROMPT_TOKENS, self._longest - min(config.max_tokens, self._longest // 4))
        self._questions = Questions(prompts, tokenizer, longest_prompt, rank, workers)
        self._ledger = self._folder.read_ledger(rank)
        self._store = SampleStore(self._folder.of_worker(rank), int(config.max_disk_gb * 1e9 / workers))
        self._recipe = (block_recipe_for if config.method == "dflash" else recipe_for)(model, mesh.device)
        self._tables = load_tables(self._target, mesh.device)
        draft_tokens = config.draft_vocab_size or self._recipe.draft_tokens
        self._trainer = Trainer(self._recipe, self._tables, self._store, self._team, draft_tokens)
        if self._folder.checkpoint.exists():
            self._trainer.load(self._folder.checkpoint)
        self._writer: Writer | None = None
        self._ledger.loading_seconds += watch.lap()

    def run(self) -> None:
        """Leaves the head in the output folder, and its figures in the work folder."""
        if self._ledger.writing_seconds:
            self._say(f"resuming with {len(self._store)} replies, after step {self._trainer.steps}")
        torch.set_num_threads(self._threads)
        try:
            while True:
                self._write()
                written = self._agree_on_writing()
                if written == 1:
                    self._close_writer()
                acceptance = self._train(written)
                if written == 1:
                    break
                self._ledger.round_bytes = 0
        finally:
            self._close_writer()
        if self._team.rank == 0:
            self._finish(acceptance)

    @property
    def _timing_seconds(self) -> float:
        return min(_MOST_TIMING_SECONDS, _TIMING_SHARE * 60 * self._config.minutes)

    @property
    def _working_seconds(self) -> float:
        """For the timing, an engine starts again and measures its costs. At worst, half the time is left."""
        whole = 60 * self._config.minutes
        ledger = self._ledger
        return max(whole / 2, whole - ledger.loading_seconds - 2 * ledger.engine_start_seconds - self._timing_seconds)

    @property
    def _written(self) -> float:
        return min(1, self._ledger.writing_seconds / (_WRITING_SHARE * self._working_seconds))

    def _write(self) -> None:
        ledger = self._ledger
        store = self._store
        while not (len(store) and store.has_held_out) or (self._written < 1 and not self._round_is_full):
            writer = self._writer = self._writer or self._start_writer()
            intake = SampleIntake(store)
            watch = Stopwatch()
            tokens = writer.tokens_written
            for held_out in [] if store.has_held_out else self._questions.held_out():
                writer.ask(held_out, held_out=True)
            while not self._is_interrupted() and self._must_go_on(writer, intake):
                while writer.has_room:
                    if question := self._questions.number(ledger.requests):
                        writer.ask(question)
                    ledger.requests += 1
                ledger.round_bytes += intake.take(writer.step(), held_out_is_whole=not writer.writes_held_out)
                ledger.writing_seconds += watch.lap()
                if watch.every(_SAVING_SECONDS):
                    self._save_replies(intake, (writer.tokens_written - tokens) / watch.total)
            ledger.round_bytes += intake.take(writer.cut_short(), held_out_is_whole=not self._is_interrupted())
            self._save_replies(intake, (writer.tokens_written - tokens) / max(1e-9, watch.total))
            if self._is_interrupted():
                raise KeyboardInterrupt

    @property
    def _round_is_full(self) -> bool:
        return self._ledger.round_bytes >= self._store.max_bytes

    def _must_go_on(self, writer: Writer, intake: SampleIntake) -> bool:
        """However short the time, training needs a reply, and another that is held out."""
        return (self._written < 1 and not self._round_is_full) or len(intake.kinds | writer.kinds_begun) < 2

    def _start_writer(self) -> Writer:
        self._say("loading the model")
        watch = Stopwatch()
        writer = Writer(self._config, self._questions, self._recipe.shape.taps, self._device)
        self._ledger.engine_start_seconds = watch.lap()
        self._ledger.loading_seconds += watch.total
        return writer

    def _save_replies(self, intake: SampleIntake, pace: float) -> None:
        intake.flush()
        self._folder.write_ledger(self._team.rank, self._ledger)
        self._say(f"writing {self._written:4.0%}: {len(self._store)} replies, {pace:.0f} tokens/s")

    def _close_writer(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
            gc.collect()
            torch.cuda.empty_cache()

    def _agree_on_writing(self) -> float:
        """A worker that has waited for another has spent that time too."""
        ledger = self._ledger
        everyone = self._team.all_gather_object(
            (ledger.loading_seconds, ledger.engine_start_seconds, ledger.writing_seconds), "time"
        )
        ledger.loading_seconds, ledger.engine_start_seconds, ledger.writing_seconds = map(max, *everyone, everyone[0])
        self._folder.write_ledger(self._team.rank, ledger)
        return self._written

    def _train(self, until: float) -> HeadAcceptance:
        """Up to that share of the training time. The first worker's clock decides for all."""
        trainer = self._trainer
        budget = (1 - _WRITING_SHARE) * self._working_seconds
        watch = Stopwatch()
        losses = list[float]()
        period = float(_SAVING_SECONDS)
        trainer.start_round()
        while True:
            clock = (trainer.seconds + watch.lap(), watch.every(period), self._is_interrupted())
            trainer.seconds, is_due, is_interrupted = self._team.all_gather_object(clock, "the clock")[0]
            progress = min(1, trainer.seconds / budget)
            if is_interrupted:
                self._save_head()
                raise KeyboardInterrupt
            if progress >= until and trainer.steps:
                acceptance = self._review(progress, losses)
                trainer.seconds += watch.lap()
                return acceptance
            losses.append(trainer.step(progress))
            if is_due:
                reviewing = Stopwatch()
                self._review(progress, losses)
                losses = []
                period = max(_SAVING_SECONDS, reviewing.lap() / _SAVING_SHARE)

    def _review(self, progress: float, losses: list[float]) -> HeadAcceptance:
        self._save_head()
        acceptance = self._trainer.evaluate()
        loss = f", loss {fmean(losses):.3f}" if losses else ""
        self._say(f"training {progress:4.0%}: step {self._trainer.steps}{loss}, {acceptance}")
        return acceptance

    def _save_head(self) -> None:
        if self._team.rank == 0:
            self._trainer.save(self._folder.checkpoint)

    def _finish(self, acceptance: HeadAcceptance) -> None:
        config = self._config
        trainer = self._trainer
        export_head(trainer.head, self._tables.output, trainer.vocabulary, self._target, config.output)
        self._say(f"wrote {config.output}; timing it")
        del self._trainer, self._tables, trainer
        gc.collect()
        torch.cuda.empty_cache()
        prompts = [sample.tokens[: sample.prompt_length].tolist() for sample in self._store.held_out()]
        speedup = measure_speedup(config, prompts, self._longest, self._timing_seconds, self._is_interrupted)
        write_json(self._folder.result, asdict(acceptance) | {"speedup": asdict(speedup)})

    def _say(self, line: str) -> None:
        if self._team.rank == 0:
            logger.info(line)
