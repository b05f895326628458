"""Machine translation."""

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from kerasperf import models
from kerasperf.data import text
from kerasperf.data.tables import Hints
from kerasperf.data.text.batches import batch_rows, count_tokens
from kerasperf.data.text.lines import read_lines
from kerasperf.data.text.pairs import read_pairs
from kerasperf.distribute import job
from kerasperf.models import registry
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.files import written_whole
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import Location
from kerasperf.runtime.text_files import STANDARD_INPUT
from kerasperf.tasks import translation_text
from kerasperf.tasks.own.building import USUAL_VOCABULARY
from kerasperf.tasks.own.probing import trained_weights
from kerasperf.tasks.settings import TaskSettings
from kerasperf.tasks.task import Task, TrainingData

if TYPE_CHECKING:  # it needs TensorFlow
    from kerasperf.exports.pipeline import Pipeline

STORED = "vocabulary.model"
SYNTHETIC_LENGTH = 32
SEARCH_BATCH = 128
_USUAL = {"vocabulary_size": USUAL_VOCABULARY}


class Translation(Task[TaskSettings]):
    """Trains on two files of parallel text, and scores SacreBLEU."""

    objects = "tokens"
    data_flags = "--train_source and --train_target"
    evaluation_settings = ("beam_size", "length_penalty", "bleu_tokenizer")
    quality = ("bleu", "max")

    def __init__(self, config: TaskSettings) -> None:
        super().__init__(config)
        if config.pretrained is not None:
            raise InputError(f"{config.model} has no published weights. Leave out --pretrained.")
        for split in ("train", "eval"):
            source, target = (getattr(config, f"{split}_{side}") for side in ("source", "target"))
            if source is None and target is not None:
                raise InputError(f"--{split}_target needs --{split}_source.")
        if config.sequence_length is not None and config.train_source is not None:
            raise InputError(
                "--sequence_length is for synthetic data. With --train_source, leave it out; "
                "--max_length limits real sentences."
            )
        self._defaults = _USUAL if self.own else registry.entry(config.model).defaults
        self._vocabulary_size = config.vocabulary_size or self._defaults["vocabulary_size"]
        self._vocabulary: text.Vocabulary | None = None
        self._corpus: text.ParallelCorpus | None = None
        self._of_model: dict[str, str] = {}
        self._evaluation_pairs: list[tuple[str, str]] = []
        self._search: tuple[Any, translation_text.Search] | None = None

    @property
    def has_real_data(self) -> bool:
        return self.config.train_source is not None

    def training_data(self, first_step: int = 0) -> TrainingData:
        config = self.config
        if config.vocabulary is not None:
            self._use(text.Vocabulary.load(config.vocabulary))
        of_model = self._look_at_own()
        if config.train_source is None:
            length = config.sequence_length or SYNTHETIC_LENGTH
            rows = batch_rows(length, config.batch_tokens, config.batch_size)
            dataset = text.synthetic_text(rows, length, self._vocabulary_size, seed=config.seed)
            return TrainingData(dataset, None, count_tokens)
        if self.has_evaluation_data:  # a fault in it should not wait for the end of training
            self._read_evaluation_pairs()
        self._corpus = text.ParallelCorpus(
            config.train_source,
            config.train_target,
            columns=config.columns,
            encoding=config.encoding,
            vocabulary=self._vocabulary,
            vocabulary_size=self._vocabulary_size,
            max_length=config.max_length,
            cache_dir=config.cache_dir,
        )
        self._use(self._corpus.vocabulary)
        identity = {"text": self._corpus.fingerprint(), **of_model}
        job.require_same("data", identity)
        batches = text.TextBatches(
            self._corpus,
            batch_tokens=config.batch_tokens,
            batch_size=config.batch_size,
            packing=config.packing,
            seed=config.seed,
            accumulation_steps=config.accumulation_steps,
        )
        dataset = batches.dataset(first_step)
        former = {"text and vocabulary": self._corpus.digest}  # of the files' bytes
        return TrainingData(dataset, batches.steps_per_epoch, count_tokens, identity, former)

    def create_model(self) -> Any:
        config = self.config
        size, given = self._vocabulary_size, config.dropout
        if self.own:
            model = self.own.create_as(models.TranslationModel, vocabulary_size=size)
        else:
            rates = {
                name: given for name in self._defaults if "dropout" in name and given is not None
            }
            model = models.create(
                config.model, vocabulary_size=size, sharing=config.sharing, **rates
            )
        if model.vocabulary_size != size:
            raise InputError(
                f"{config.model} is made for {model.vocabulary_size} pieces, but the vocabulary "
                f"has {size}. Give a --vocabulary of that size, or a function that takes "
                "`vocabulary_size`."
            )
        if config.packing and not model.takes_packed_rows:
            raise InputError(f"{config.model} takes one pair in a row. Leave out --packing.")
        return model

    def loss(self) -> Any:
        return models.TokenCrossentropy(self.config.label_smoothing)

    def examples(self) -> dict[str, int]:
        if self._corpus is None:
            return {"used": 0, "skipped": 0}
        return {"used": len(self._corpus), "skipped": self._corpus.empty + self._corpus.too_long}

    def save(self, folder: Location) -> None:
        assert self._vocabulary is not None  # only a run on real data is saved
        with written_whole(folder / STORED) as partial:
            self._vocabulary.save(partial)

    def restore(self, folder: Location | None) -> None:
        if folder is None:
            raise InputError("Give --results_dir: the folder of a trained model.")
        self._note_run(folder)
        self._use(text.Vocabulary.load(folder / STORED))

    def evaluation_identity(self) -> str | None:
        return hashlib.sha256(json.dumps(self._read_evaluation_pairs()).encode()).hexdigest()

    def labels(self) -> list[str]:
        pieces = self._vocabulary.spell(range(self._vocabulary_size)) if self._vocabulary else []
        return [piece or f"\0{number}" for number, piece in enumerate(pieces)]  # such as EOS

    @property
    def has_evaluation_data(self) -> bool:
        return self.config.eval_source is not None

    def evaluate(self, model: Any) -> dict[str, Any]:
        sources, references = zip(*self._read_evaluation_pairs(), strict=True)
        own = list(self._translate(model, sources[job.rank() :: job.size()]))
        hypotheses = [""] * len(sources)
        for rank, part in enumerate(job.engine().gather_objects(own, "translations")):
            hypotheses[rank :: job.size()] = part
        score, signature = translation_text.bleu(hypotheses, references, self.config.bleu_tokenizer)
        return {"bleu": score, "bleu_signature": signature, "eval_examples": len(sources)}

    def predict(self, model: Any, source: str | None) -> Iterator[str]:
        source = source or STANDARD_INPUT
        if source == STANDARD_INPUT and sys.stdin.isatty():
            notice("type a sentence on each line, then Ctrl-D to translate them.")
        return self._translate(model, read_lines(source, self.config.encoding))

    def _look_at_own(self) -> dict[str, str]:
        """Takes the vocabulary, or its size, from the user's model. Returns its identity."""
        if self.own is None:
            return {}
        if self._vocabulary is None and (run := self.own.run_beside(STORED)):
            self._use(text.Vocabulary.load(run / STORED))
        model = self.own.create_as(models.TranslationModel, vocabulary_size=self._vocabulary_size)
        if self._vocabulary is None and self.config.vocabulary_size is None:
            self._vocabulary_size = model.vocabulary_size
        if self.has_real_data:
            self.own.check_storable(model)
            if self._vocabulary is None and trained_weights(model):
                raise InputError(
                    f"{self.own.name} is trained, and a new vocabulary would give its ids other "
                    "meanings. Give the --vocabulary that it was trained with."
                )
        self._of_model = self._of_model or self.own.identity(model)
        return self._of_model

    def pipeline(self, model: Any, *, portable: bool) -> "Pipeline":
        from kerasperf.exports.translation import pipeline

        config = self.config
        search = models.BeamSearch(model, config.beam_size, config.length_penalty)
        return pipeline(model, search, self._vocabulary_of(model), config.max_length)

    def _use(self, vocabulary: text.Vocabulary) -> None:
        self._vocabulary, self._vocabulary_size = vocabulary, vocabulary.size

    def _read_evaluation_pairs(self) -> list[tuple[str, str]]:
        source, target = self.config.eval_source, self.config.eval_target
        if source is None:
            raise InputError("Give --eval_source and --eval_target: the text to evaluate on.")
        if not self._evaluation_pairs:
            translation_text.sacrebleu()
            hints = Hints.of(self.config.encoding, self.config.columns)
            self._evaluation_pairs = list(read_pairs(source, target, hints, held_out=True))
            if not any(map(all, self._evaluation_pairs)):
                raise InputError(f"{source} and {target or source} have no line with text in both.")
            job.require_same("evaluation data", {"pairs": len(self._evaluation_pairs)})
        return self._evaluation_pairs

    def _vocabulary_of(self, model: Any) -> text.Vocabulary:
        config = self.config
        if self._vocabulary is None or self._vocabulary.size != model.vocabulary_size:
            raise InputError(
                f"{config.results_dir}: {STORED} has {self._vocabulary_size} pieces, but the model "
                f"was trained with {model.vocabulary_size}."
            )
        return self._vocabulary

    def _translate(self, model: Any, lines: Iterable[str]) -> Iterator[str]:
        config, vocabulary = self.config, self._vocabulary_of(model)
        if self._search is None or self._search[0] is not model:  # kept, to be traced only once
            self._search = model, models.BeamSearch(model, config.beam_size, config.length_penalty)
        return translation_text.translate(
            lines,
            vocabulary,
            self._search[1],
            max_length=config.max_length,
            batch_size=config.batch_size or SEARCH_BATCH,
        )
